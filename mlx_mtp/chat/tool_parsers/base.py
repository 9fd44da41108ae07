"""What the parsers share, above all the rule for where an unescaped string ends.

Qwen, GLM and Gemma 4 write a string as it is, so it may hold its own closing tag. A tag ends the
string only if an argument that the tool has, or the end of the call, follows it. Even then it may
be part of a quoted example. If the string has an opening tag that is still unclosed, or if prose
follows the call, the rest of the reply decides: a later closing tag that nothing opened is the end.
"""

import json
from abc import ABC, abstractmethod
from bisect import bisect_left
from collections.abc import Callable, Collection, Sequence
from functools import cached_property
from itertools import accumulate
from typing import Any, ClassVar

from ..events import Arguments, CallEnd, CallStart, Event
from ..scanner import CUT, END, Match, Pattern, Scanner, Waiting, one_of, pattern
from ..tools import Tool, ToolStyle

MAX_KEY = 1024  # characters of an argument's name

Check = Callable[[str, str], bool]  # of a whole call, by its name and its arguments as JSON


class IncompleteCall(Exception):
    """A call has begun, and is cut short, malformed, invalid or open to two readings."""


class ToolParser(ABC):
    # Each pattern finds the opening tags, as its group `open`, and the closing tags of one level.
    # The last level is that of whole calls.
    levels: ClassVar[tuple[Pattern, ...]] = ()

    def __init__(
        self,
        scanner: Scanner,
        style: ToolStyle,
        tools: Sequence[Tool],
        emit: Callable[[Event], None],
    ) -> None:
        self.scanner, self.style, self._emit = scanner, style, emit
        self.schemas = {t["function"]["name"]: t["function"].get("parameters", {}) for t in tools}
        self.is_valid: Check = lambda name, arguments: True
        # A made-up name is still a call, which the client can correct. Prose is no such name.
        self.offered = one_of(*self.schemas)
        self.any_name = rf"(?:{self.offered}|\w[\w.:/-]{{0,{MAX_KEY}}})"

    @property
    def openers(self) -> tuple[str, ...]:
        """The markers at which a call may begin."""
        return (self.style.start,)

    @property
    def header(self) -> str:
        """A pattern for enough of a call to tell it from a mention of its marker."""
        return one_of(self.style.start)

    @abstractmethod
    def read(self) -> Waiting[bool]:
        """Reads the call at an opener. If there is none, it consumes nothing and returns False."""

    def start(self, name: str) -> None:
        self._name, self._arguments = name, list[str]()
        self._emit(CallStart(name))

    def write(self, text: str) -> None:
        self._arguments.append(text)
        self._emit(Arguments(text))

    def write_escaped(self, text: str) -> None:
        self.write(to_json(text)[1:-1])

    def write_key(self, key: str, seen: set[str]) -> None:
        if key in seen:  # either a slip, or an earlier string held what looked like this argument
            raise IncompleteCall
        self.write(f"{', ' if seen else ''}{to_json(key)}: ")
        seen.add(key)

    def end(self, text: str = "}") -> None:
        if not self.is_valid(self._name, "".join([*self._arguments, text])):
            raise IncompleteCall
        self.write(text)
        self._emit(CallEnd())

    def expect(self, wanted: Pattern) -> Waiting[Match]:
        if found := (yield from self.scanner.accept(wanted)):
            return found
        raise IncompleteCall

    def read_string(
        self,
        closers: tuple[str, ...],
        follower: Pattern,
        write: Callable[[str], object],
        plausible: Callable[[str, Match], bool] = lambda closer, following: True,
    ) -> Waiting[None]:
        """Writes a string's text, and moves past its closer.

        `follower` matches what may come next. Its group `last` is set if that ends the call.
        """
        scanner, counted = self.scanner, self.scanner.position
        unclosed = [0] * len(self.levels)  # tags that the string has opened so far
        while closer := (yield from scanner.until(closers, write)):
            following = yield from scanner.peek(follower, scanner.position + len(closer))
            if following and plausible(closer, following):
                for index, level in enumerate(self.levels):
                    # A pattern may look one character past its tag.
                    for tag in level.finditer(scanner.text, counted, scanner.position + 1):
                        unclosed[index] = max(0, unclosed[index] + (1 if tag["open"] else -1))
                counted = scanner.position
                if (yield from self._closes(following, nested=any(unclosed))):
                    scanner.take(len(closer))
                    return
            write(scanner.take(len(closer)))
        raise IncompleteCall

    def _closes(self, following: Match, nested: bool) -> Waiting[bool]:
        scanner, last = self.scanner, following["last"] is not None
        after = following.start("rest") if last else following.start()
        if not nested:
            no_prose = pattern(rf"\s*(?:{END}|{CUT}|{self.header})")
            if not last or (yield from scanner.peek(no_prose, after)):
                return True
        yield from scanner.finish()
        *inner, calls = (balance.unopened_after(after) for balance in self._balances)
        # Unless the call has ended, its own closing tag is still to come.
        if any(inner) or calls > (0 if last else 1):
            return False
        return not (nested and scanner.text.endswith(CUT))

    @cached_property
    def _balances(self) -> list["_Balance"]:
        return [_Balance(level, self.scanner.text) for level in self.levels]


class _Balance:
    """The tags of one level in a finished reply, which is read once however many there are."""

    def __init__(self, level: Pattern, text: str) -> None:
        tags = [*level.finditer(text)]
        self._starts = [tag.start() for tag in tags]
        self._depths = [0, *accumulate(1 if tag["open"] else -1 for tag in tags)]
        self._lowest = [*accumulate(reversed(self._depths), min)][::-1]

    def unopened_after(self, position: int) -> int:
        """How many closing tags follow that nothing after `position` has opened."""
        index = bisect_left(self._starts, position)
        return self._depths[index] - self._lowest[index]


def declared_spelling(key: str, declared: Collection[str]) -> str:
    """Models now and then pad a name with white space."""
    return key.strip() if key not in declared and key.strip() in declared else key


def to_json(value: Any) -> str:
    return json.dumps(value, ensure_ascii=False, allow_nan=False)


def from_json(text: str) -> Any:
    """Raises ValueError for all but standard JSON."""

    def refuse(constant: str) -> None:
        raise ValueError(f"{constant} is not JSON")

    try:
        return json.loads(text, parse_constant=refuse)
    except RecursionError:
        raise ValueError("it is nested too deeply") from None
