"""Drafts by copying what followed the same tokens earlier in the prompt or the output."""

from bisect import bisect_right
from collections import deque
from collections.abc import Sequence
from functools import cached_property
from typing import Self

import mlx.core as mx

from ..cache import DrafterCache
from ..models import Hidden
from ..sampling import Token
from .base import Drafter
from .matching import Matcher

MAX_DEPTH = 15
SHORTEST_MATCH = 2

# Matches are grouped by length. Each group starts at a guess of how often a match goes on for one
# more token, and learns from every token: the check needs no pass of the model.
LENGTH_STEPS = (3, 4, 6, 9, 14, 24)
FIRST_ACCEPTANCE = (0.25, 0.35, 0.45, 0.55, 0.7, 0.8, 0.9)
LEARNING_RATE = 1 / 24


class NgramDrafter(Drafter):
    name = "ngram"

    def __init__(self, prompt: list[int], shortest_match: int = SHORTEST_MATCH) -> None:
        self._prompt, self._shortest = prompt, shortest_match
        self._unread: deque[Token] = deque()
        self._acceptance = list(FIRST_ACCEPTANCE)

    @cached_property
    def _matcher(self) -> Matcher:
        """Its index is many times the prompt's size, so a request that only waits has none."""
        return Matcher(self._prompt, SHORTEST_MATCH)

    def restore(self, cache: DrafterCache | None, position: int) -> None:
        _ = self._matcher  # now, and not in a cycle that is timed

    def update(self, hidden: Hidden, tokens: Sequence[Token]) -> None:
        self._unread += tokens

    def acceptance(self) -> Sequence[float]:
        while self._unread and self._unread[0].known_id is not None:
            self._append(self._unread.popleft().id)
        matched = self._matcher.length
        if matched < self._shortest:
            return ()
        lengths = range(matched, matched + MAX_DEPTH)
        return [self._acceptance[bisect_right(LENGTH_STEPS, length)] for length in lengths]

    @classmethod
    def propose(cls, drafters: Sequence[Self], depths: Sequence[int]) -> list[mx.array]:
        return [
            mx.array(drafter._matcher.following(depth), mx.uint32)
            for drafter, depth in zip(drafters, depths, strict=True)
        ]

    def _append(self, token: int) -> None:
        if matched := self._matcher.length:
            right = self._matcher.following(1) == [token]
            group = bisect_right(LENGTH_STEPS, matched)
            self._acceptance[group] += (right - self._acceptance[group]) * LEARNING_RATE
        self._matcher.append(token)
