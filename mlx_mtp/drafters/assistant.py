"""Drafts with Gemma 4's assistant."""

from collections.abc import Sequence

import mlx.core as mx

from ..cache import Caches
from ..models import Assistant, DraftOutput, Target, weight_of
from ..sampling import Pick, Sampler
from .base import MtpDrafter


class AssistantDrafter(MtpDrafter):
    """It attends over the model's own caches, so it has no history but a count of positions."""

    def __init__(
        self, target: Target, sampler: Sampler, caches: Caches, prompt: Sequence[int]
    ) -> None:
        super().__init__(target, sampler, caches, prompt)
        assert isinstance(target.attachment.head, Assistant)
        self._assistant = target.attachment.head

    @staticmethod
    def rehearse(
        target: Target, caches: Caches, hidden: mx.array
    ) -> tuple[mx.array, list[DraftOutput]]:
        assistant = target.attachment.head
        assert isinstance(assistant, Assistant)
        embedding = target.embed(mx.zeros(1, mx.uint32))
        scored, _ = assistant(embedding, hidden[:, -1:], assistant.shared_rows(caches, 1), 0)
        ids = assistant.candidates(scored)
        # Any rows will do, and the chosen ones could not be had without running the model.
        ids = None if ids is None else mx.arange(len(ids), dtype=mx.uint32)
        output = _output(assistant, ids)
        return scored, [output] if output else []

    def prefill(self, hidden: mx.array | None, following: list[int]) -> None:
        self._caches.head.length += len(following)

    def read(self, hidden: mx.array | None, picks: Sequence[Pick]) -> None:
        assert hidden is not None
        self._caches.head.length += len(picks)
        self._hidden, self._picks = hidden, picks

    def propose(self, depth: int) -> mx.array:
        # The caches still hold the pass's rejected rows, which `length` leaves out.
        length = self._caches.head.length
        shared = self._assistant.shared_rows(self._caches, length)
        token, state = self._picks[-1].token, self._hidden[:, len(self._picks) - 1, None]
        drafts: list[mx.array] = []
        for _ in range(depth):
            embedding = self._target.embed(token)
            scored, state = self._assistant(embedding, state, shared, length - 1)
            token = self._guess(scored, drafts)
            drafts.append(token)
        return mx.concatenate(drafts)

    def _guess(self, scored: mx.array, drafts: list[mx.array]) -> mx.array:
        ids = self._assistant.candidates(scored)
        if output := _output(self._assistant, ids):
            return self._sampler.guess(scored, *output, drafts)
        table = self._assistant.output_layer
        logits = table.as_linear(scored) if ids is None else scored @ table(ids).T
        return self._sampler.guess_from(logits, ids, drafts)


def _output(assistant: Assistant, ids: mx.array | None) -> DraftOutput | None:
    """The rows to score, or None if the output layer is in a format that the kernels lack."""
    weight = weight_of(assistant.output_layer)
    return DraftOutput(weight if ids is None else weight.rows(ids), ids) if weight else None
