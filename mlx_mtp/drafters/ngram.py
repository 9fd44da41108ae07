"""Drafts by copying what followed the same tokens earlier in the prompt or the output."""

from bisect import bisect_right
from collections import deque
from collections.abc import Sequence
from itertools import count

import mlx.core as mx

from ..sampling import Pick
from .base import Drafter

MAX_DEPTH = 15
KEY_SIZES = (12, 6, 3, 2)

# Matches are grouped by length. Each group starts at a guess of how often a match goes on for one
# more token, and learns from every token: the check needs no pass of the model.
LENGTH_STEPS = (3, 4, 6, 9, 14, 24)
FIRST_ODDS = (0.25, 0.35, 0.45, 0.55, 0.7, 0.8, 0.9)
LEARNING_RATE = 1 / 24


class NgramDrafter(Drafter):
    """Each token costs a few dictionary operations, however long the context is."""

    name = "ngram"

    def __init__(self, prompt: list[int], shortest_match: int = KEY_SIZES[-1]) -> None:
        self._shortest = shortest_match
        self._tokens = list(prompt)
        self._ends: dict[int, int] = {}  # an n-gram's hash, and where it last ended
        self._unread: deque[Pick] = deque()
        self._odds = list(FIRST_ODDS)
        self._source = self._matched = 0  # the last `_matched` tokens also end at `_source`
        for size in KEY_SIZES:  # with no Python per token: a long prompt may come in every turn
            grams = zip(*(prompt[start:-1] for start in range(size)), strict=False)
            self._ends.update(zip(map(hash, grams), count(size)))
        self._look_up()

    def read(self, hidden: mx.array | None, picks: Sequence[Pick]) -> None:
        self._unread += picks

    def odds(self) -> Sequence[float]:
        while self._unread and self._unread[0].known_id is not None:
            self._append(self._unread.popleft().id)
        if self._matched < self._shortest:
            return ()
        lengths = range(self._matched, self._matched + MAX_DEPTH)
        return [self._odds[bisect_right(LENGTH_STEPS, length)] for length in lengths]

    def propose(self, depth: int) -> mx.array:
        run = self._tokens[self._source : self._source + depth]
        return mx.array((run * depth)[:depth], mx.uint32)  # a run that reaches the end repeats

    def _append(self, token: int) -> None:
        if self._matched:
            right = self._tokens[self._source] == token
            group = bisect_right(LENGTH_STEPS, self._matched)
            self._odds[group] += (right - self._odds[group]) * LEARNING_RATE
            self._source, self._matched = (self._source + 1, self._matched + 1) if right else (0, 0)
        self._tokens.append(token)
        self._look_up()

    def _look_up(self) -> None:
        """Index the newest n-grams, and move to an earlier match if it is a longer one."""
        end = len(self._tokens)
        for size, key in self._keys(end):
            if size > self._matched and key in self._ends:
                self._source, self._matched = self._ends[key], size
                self._extend_back(end)
            self._ends[key] = end

    def _extend_back(self, end: int) -> None:
        tokens, limit = self._tokens, min(self._source, LENGTH_STEPS[-1])
        while (n := self._matched) < limit and tokens[self._source - n - 1] == tokens[end - n - 1]:
            self._matched += 1

    def _keys(self, end: int) -> list[tuple[int, int]]:
        return [(n, hash(tuple(self._tokens[end - n : end]))) for n in KEY_SIZES if n <= end]
