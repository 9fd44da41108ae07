"""Drafts with Gemma 4's assistant."""

from collections.abc import Sequence
from typing import Self

import mlx.core as mx

from ..cache import Caches, DrafterCache
from ..models import FINAL, Assistant, DraftOutput, Hidden, Target, weight_of
from ..sampling import Sampler, Token
from .base import MtpDrafter


class AssistantDrafter(MtpDrafter):
    """It attends over the model's own caches, so it has no history but a count of positions."""

    def __init__(
        self, target: Target, sampler: Sampler, caches: Caches, prompt: Sequence[int]
    ) -> None:
        super().__init__(target, sampler, caches, prompt)
        assert isinstance(target.attachment.head, Assistant)
        self._assistant, self._caches, self._position = target.attachment.head, caches, 0

    def restore(self, cache: DrafterCache | None, position: int) -> None:
        self._position = position

    def prefill(self, hidden: Hidden, following: list[int]) -> None:
        self._position += len(following)

    def update(self, hidden: Hidden, tokens: Sequence[Token]) -> None:
        self._position += len(tokens)
        self._states, self._tokens = hidden[FINAL], tokens

    @classmethod
    def propose(cls, drafters: Sequence[Self], depths: Sequence[int]) -> list[mx.array]:
        return [drafter._draft(depth) for drafter, depth in zip(drafters, depths, strict=True)]

    def _draft(self, depth: int) -> mx.array:
        # The caches may still hold the pass's rejected drafts, which the position leaves out.
        shared = self._assistant.shared_kv(self._caches, self._position)
        token, state = self._tokens[-1].array, self._states[:, len(self._tokens) - 1, None]
        drafts: list[mx.array] = []
        for _ in range(depth):
            embedding = self._target.embed(token)
            scored, state = self._assistant(embedding, state, shared, self._position - 1)
            token = self._draft_token(scored, drafts)
            drafts.append(token)
        return mx.concatenate(drafts)

    def _draft_token(self, scored: mx.array, drafts: list[mx.array]) -> mx.array:
        ids = self._assistant.candidates(scored)
        if output := _output(self._assistant, ids):
            logits = self._target.kernels.matmul(scored, output.weight)
            return self._sampler.draft_token_from(logits, ids, drafts)
        table = self._assistant.output_layer
        logits = table.as_linear(scored) if ids is None else scored @ table(ids).T
        return self._sampler.draft_token_from(logits, ids, drafts)


def _output(assistant: Assistant, ids: mx.array | None) -> DraftOutput | None:
    """What to score, or None if the output layer is in a format that the kernels lack."""
    weight = weight_of(assistant.output_layer)
    return DraftOutput(weight if ids is None else weight.rows(ids), ids) if weight else None
