"""Lets a parser read a reply as if it were whole, while it is still being written.

A parser is a generator that yields whenever it needs more text. Each method here waits until more
text could not change its answer, so the result does not depend on how the reply is split.
"""

from collections.abc import Callable, Generator
from typing import TypeVar

import regex

Result = TypeVar("Result")
Waiting = Generator[None, None, Result]
Match = regex.Match[str]
Pattern = regex.Pattern[str]

# One of these follows a finished reply, so that patterns can name its end. They are halves of
# surrogate pairs, which decoded text never holds.
END = "\ud800"  # the model wrote its end token
CUT = "\ud801"  # the token limit was reached


def pattern(source: str) -> Pattern:
    return regex.compile(source, regex.DOTALL)


def one_of(*texts: str) -> str:
    """A pattern for any of the `texts`. With none, it matches nothing."""
    return f"(?:{'|'.join(map(regex.escape, texts)) or '(?!)'})"


class Scanner:
    def __init__(self, text: str = "") -> None:
        self.text, self.position = text, 0

    @property
    def finished(self) -> bool:
        return self.text.endswith((END, CUT))

    def take(self, count: int) -> str:
        self.position += count
        return self.text[self.position - count : self.position]

    def peek(self, wanted: Pattern, at: int | None = None) -> Waiting[Match | None]:
        """The pattern must not end in something optional, which more text could extend."""
        at = self.position if at is None else at
        while (found := wanted.match(self.text, at, partial=not self.finished)) and found.partial:
            yield
        return found

    def accept(self, wanted: Pattern) -> Waiting[Match | None]:
        """Moves past a match, or only as far as its group `rest` if it has one."""
        if found := (yield from self.peek(wanted)):
            looks_ahead = found.groupdict().get("rest") is not None
            self.position = found.start("rest") if looks_ahead else found.end()
        return found

    def until(self, markers: tuple[str, ...], write: Callable[[str], object]) -> Waiting[str]:
        """Writes the text before the first marker, and returns that marker, or "" at the end."""
        wanted = pattern(one_of(*markers, END, CUT))
        while True:
            found = wanted.search(self.text, self.position, partial=True)
            if text := self.take((found.start() if found else len(self.text)) - self.position):
                write(text)
            if found and not found.partial:
                return found[0].strip(END + CUT)
            yield

    def finish(self) -> Waiting[None]:
        while not self.finished:
            yield
