"""Finds where the end of a text has occurred in it before."""

from collections.abc import Sequence
from itertools import count

KEY_SIZES = (12, 6, 3, 2, 1)
LONGEST_SEARCH = 24  # tokens by which a newly found match is measured


class Matcher:
    """Each token costs a few dictionary operations, however long the text is."""

    def __init__(self, text: Sequence[int], shortest: int = 1) -> None:
        self._sizes = [size for size in KEY_SIZES if size >= shortest]
        self._tokens = list(text)
        self._ends: dict[int, int] = {}  # an n-gram's hash, and where it last ended
        self.source = self.length = 0  # the last `length` tokens also end at `source`
        for size in self._sizes:  # with no Python per token: a long prompt may come in every turn
            grams = zip(*(text[start:-1] for start in range(size)), strict=False)
            self._ends.update(zip(map(hash, grams), count(size)))
        self._look_up()

    def following(self, count: int) -> list[int]:
        """What came after the match, if there is one. A run that reaches the end repeats."""
        run = self._tokens[self.source : self.source + count]
        return (run * count)[:count]

    def append(self, token: int) -> None:
        goes_on = self.length and self._tokens[self.source] == token
        self.source, self.length = (self.source + 1, self.length + 1) if goes_on else (0, 0)
        self._tokens.append(token)
        self._look_up()

    def _look_up(self) -> None:
        """Index the newest n-grams, and move to an earlier match if it is a longer one."""
        end = len(self._tokens)
        for size, key in self._keys(end):
            if size > self.length and key in self._ends:
                self.source, self.length = self._ends[key], size
                self._extend_back(end)
            self._ends[key] = end

    def _extend_back(self, end: int) -> None:
        tokens, limit = self._tokens, min(self.source, LONGEST_SEARCH)
        while (n := self.length) < limit and tokens[self.source - n - 1] == tokens[end - n - 1]:
            self.length += 1

    def _keys(self, end: int) -> list[tuple[int, int]]:
        return [(n, hash(tuple(self._tokens[end - n : end]))) for n in self._sizes if n <= end]
