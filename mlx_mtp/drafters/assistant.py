"""Drafts with Gemma 4's assistant."""

from collections.abc import Sequence

import mlx.core as mx

from ..estimates import DraftCost
from ..models import FINAL, Assistant, DraftOutput, Hidden, weight_of
from .base import Drafter, DraftRequest
from .draft import Draft


class AssistantDrafter(Drafter):
    """It attends over the model's own caches, so its state is only the model's last states."""

    name = "mtp"
    layers = (FINAL,)
    cost = DraftCost(per_token=0.06)

    def __init__(self, assistant: Assistant) -> None:
        self._assistant = assistant

    @property
    def owner(self) -> object:
        return self._assistant

    def update(self, request: DraftRequest, hidden: Hidden) -> None:
        request.state[self.name] = hidden[FINAL]

    def propose(self, requests: Sequence[DraftRequest], depths: Sequence[int]) -> list[Draft]:
        return [*map(self._draft, requests, depths)]

    def _draft(self, request: DraftRequest, depth: int) -> Draft:
        length = request.caches.length
        shared = self._assistant.shared_kv(request.caches, length)
        token, state = mx.array(request.tokens[-1:], mx.uint32), request.state[self.name][:, -1:]
        drafts: list[mx.array] = []
        # In every step the query stays at the last position that the model has read.
        for _ in range(depth):
            scored, state = self._assistant(request.target.embed(token), state, shared, length - 1)
            ids = self._assistant.candidates(scored)
            if output := _output(self._assistant, ids):
                logits = request.target.kernels.matmul(scored, output.weight)
            else:
                table = self._assistant.output_layer
                logits = table.as_linear(scored) if ids is None else scored @ table(ids).T
            drafts.append(token := request.sampler.draft_token_from(logits, ids, drafts))
        return Draft.chain(mx.concatenate(drafts))


def _output(assistant: Assistant, ids: mx.array | None) -> DraftOutput | None:
    """What to score, or None if the output layer is in a format that the kernels lack."""
    weight = weight_of(assistant.output_layer)
    return DraftOutput(weight if ids is None else weight.rows(ids), ids) if weight else None
