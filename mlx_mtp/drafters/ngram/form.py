"""How a copy differs from its source: rules that each replace some bytes by others.

One may put `\\"` for `"`, and another drop the number that follows a line break.
"""

import re
from collections.abc import Callable, Iterable
from operator import ne
from typing import NamedTuple

LONGEST_LINE = 400  # bytes, within which the last line's number is looked for
MOST_RULES = 48

# A line break, as it is or escaped any number of times. An escaped one may end a real line too.
BREAK = re.compile(rb"\r?\n|(?:\\+r)?\\+n(?:[^\w\n]{0,3}\n)?")


def shared(a: bytes, b: bytes) -> int:
    """How many bytes both begin with."""
    return next(
        (n for n, pair in enumerate(zip(a, b, strict=False)) if ne(*pair)), min(len(a), len(b))
    )


class Rule(NamedTuple):
    firsts: bytes  # with which `old` can begin
    old: re.Pattern[bytes]
    new: Callable[[re.Match[bytes], bytearray], bytes]  # given the match, and the copy so far

    @property
    def of_a_word(self) -> bool:
        return self.firsts.isalnum()


class Form:
    """The first rule that matches applies. Where none does, a byte is copied as it is."""

    def __init__(self, rules: Iterable[Rule] = ()) -> None:
        self.rules = [*rules][:MOST_RULES]
        self._by_first: dict[int, list[Rule]] = {}
        self._is_first = bytearray(256)
        for rule in self.rules:
            for first in rule.firsts:
                self._by_first.setdefault(first, []).append(rule)
                self._is_first[first] = True

    def adding(self, rule: Rule) -> "Form":
        return Form([rule, *(other for other in self.rules if other.old != rule.old)])

    def rule_at(self, text: bytearray, place: int) -> tuple[Rule, re.Match[bytes]] | None:
        for rule in self._by_first.get(text[place], ()):
            if match := rule.old.match(text, place):
                return rule, match
        return None

    def rewrite(self, text: bytearray, start: int, stop: int, at: int) -> tuple[bytes, list[int]]:
        """`text[start:stop]` as it would be written after `text[:at]`.

        Also where each of those bytes comes from, and lastly where the source goes on.
        """
        written, origins = text[max(0, at - LONGEST_LINE) : at], list[int]()
        firsts, done, place = text[start:stop].translate(self._is_first), start, start
        while (place := start + firsts.find(True, place - start)) >= start:
            if found := self.rule_at(text, place):
                rule, match = found
                written += text[done:place]
                written += (new := rule.new(match, written))
                origins += [*range(done, place), *[place] * len(new)]
                done = match.end()
            place = max(place + 1, done)
        stop = max(done, start + len(firsts))
        written += text[done:stop]
        origins += range(done, stop + 1)
        return bytes(written[min(at, LONGEST_LINE) :]), origins
