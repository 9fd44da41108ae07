"""Drafts the tokens that a grammar leaves no choice about, such as the keys of strict JSON."""

from collections.abc import Sequence
from typing import Protocol, runtime_checkable

import mlx.core as mx

from ..estimates import DraftCost
from .base import Drafter, DraftRequest
from .draft import Draft


@runtime_checkable
class Forcing(Protocol):
    """A logits processor that knows when it will allow only one continuation."""

    def __call__(self, history: mx.array, logits: mx.array) -> mx.array: ...

    def follow(self, position: int, token: int) -> None: ...

    def forced_tokens(self) -> list[int]: ...


class ForcedDrafter(Drafter):
    """Its state is the tokens that are forced now."""

    name = "grammar"
    cost = DraftCost()

    def __init__(self, processor: Forcing) -> None:
        self._processor = processor

    def chances(self, request: DraftRequest) -> Sequence[float]:
        # This waits for the last token, which the processor would do before the next one anyway.
        self._processor.follow(len(request.tokens) - 1, request.tokens[-1])
        request.state[self.name] = forced = self._processor.forced_tokens()
        return [1.0] * len(forced)

    def propose(self, requests: Sequence[DraftRequest], depths: Sequence[int]) -> list[Draft]:
        pairs = zip(requests, depths, strict=True)
        return [Draft.of([request.state[self.name][:depth]]) for request, depth in pairs]
