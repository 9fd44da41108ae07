"""Drafts the tokens that a grammar leaves no choice about, such as the keys of strict JSON."""

from collections.abc import Sequence
from typing import Protocol, Self, runtime_checkable

import mlx.core as mx

from ..models import Hidden
from ..sampling import Token
from .base import Drafter


@runtime_checkable
class Forcing(Protocol):
    """A logits processor that knows when it will allow only one continuation."""

    def __call__(self, history: mx.array, logits: mx.array) -> mx.array: ...

    def follow(self, position: int, token: int) -> None: ...

    def forced_tokens(self) -> list[int]: ...


class ForcedDrafter(Drafter):
    name = "grammar"

    def __init__(self, processor: Forcing, prompt: Sequence[int]) -> None:
        self._processor, self._position = processor, len(prompt)
        self._unread: list[Token] = []
        self._forced: list[int] = []

    def update(self, hidden: Hidden, tokens: Sequence[Token]) -> None:
        self._unread += tokens

    def acceptance(self) -> Sequence[float]:
        # This waits for the last token, which the processor would do before the next one anyway.
        for position, token in enumerate(self._unread, self._position):
            self._processor.follow(position, token.id)
        self._position, self._unread = self._position + len(self._unread), []
        self._forced = self._processor.forced_tokens()
        return [1.0] * len(self._forced)

    @classmethod
    def propose(cls, drafters: Sequence[Self], depths: Sequence[int]) -> list[mx.array]:
        pairs = zip(drafters, depths, strict=True)
        return [mx.array(drafter._forced[:depth], mx.uint32) for drafter, depth in pairs]
