"""Splits a reply into reasoning, text and tool calls, as it is written."""

from collections.abc import Sequence
from contextlib import suppress
from typing import Any

from ..engine import Options
from ..engine.text import start_of_partial
from .events import CallEnd, CallStart, Event, Reasoning, Text
from .scanner import CUT, END, Scanner, Waiting, one_of, pattern
from .tool_parsers import Check, IncompleteCall, make_parser
from .tools import Tool, ToolStyle

_LINE_BREAKS = pattern(r"[\r\n]*+(?P<rest>).")
_BLANK_LINES = pattern(rf"\s*(?P<rest>)[{END}{CUT}]|(?:[^\S\n]*\n)*+(?P<rest>)[^\S\n]*\S")
_SPACE = pattern(r"\s*+(?P<rest>).")


def keeps_leading_space(tokenizer: Any) -> bool:
    """False if the tokenizer puts a space before every text, which is then no part of a reply."""
    plain, spaced = (tokenizer.encode(text, add_special_tokens=False) for text in ("a", "a a"))
    return bool(tokenizer.decode(spaced[len(plain) :]).startswith(" "))


def take_stops(keywords: dict[str, Any]) -> tuple[str, ...]:
    """Takes the stop strings away from the engine, which would find them in reasoning and calls."""
    return Options(stop=keywords.pop("stop", None)).stops


class Reply:
    """Line breaks beside a marker belong to the template, so they are dropped with the marker."""

    def __init__(
        self,
        tokenizer: Any,
        thinking: bool,
        style: ToolStyle | None = None,
        tools: Sequence[Tool] = (),
        *,
        stops: Sequence[str] = (),
        parallel_calls: bool = True,
        calls_in_reasoning: bool = True,
        is_valid: Check | None = None,
    ) -> None:
        """`thinking` says that the prompt has opened the reasoning. `stops` end only the answer."""
        self._think_start, self._think_end = tokenizer.think_start, tokenizer.think_end
        self._style, self._tools, self._stops = style or ToolStyle(), tools, stops
        self._parallel_calls, self._calls_in_reasoning = parallel_calls, calls_in_reasoning
        self._scanner = Scanner()
        self._parser = make_parser(self._scanner, self._style, tools, self._emit)
        self._parser.is_valid = is_valid or self._parser.is_valid
        self._events: list[Event] = []
        self._openers = self._parser.openers if tools else ()
        self._held = ""  # white space that a marker may follow, or the start of a stop string
        self.thinking = thinking
        self.calls = 0  # those that are complete
        self.incomplete = False  # whether a call was begun and could not be completed
        self.stop: str | None = None  # the stop string that ended the reply
        self.ended = False
        self._reading = self._read()

    def add(self, text: str, finish_reason: str | None = None) -> list[Event]:
        self._scanner.text += text + {None: "", "stop": END, "length": CUT}[finish_reason]
        self.ended = next(self._reading, True) or self.stop is not None
        events, self._events = self._events, []
        return events

    def _read(self) -> Waiting[None]:
        if not self.thinking and self._think_start:
            opening = pattern(rf"\s*{one_of(self._think_start)}")
            self.thinking = bool((yield from self._scanner.accept(opening)))
        if self.thinking:
            yield from self._read_reasoning()
            self.thinking, self._held = False, ""
        yield from self._read_answer()

    def _read_reasoning(self) -> Waiting[None]:
        scanner, closer = self._scanner, self._think_end
        markers = closer, *(self._openers if self._calls_in_reasoning else ())
        yield from scanner.accept(_SPACE)
        while marker := (yield from scanner.until(markers, self._write_reasoning)):
            if marker == closer:
                scanner.take(len(closer))
                self.thinking = False
                yield from scanner.accept(_LINE_BREAKS)
                return
            if calls := (yield from self._closing_calls()):
                scanner.text = scanner.text[: scanner.position] + calls + END
                return
            self._write_reasoning(scanner.take(len(marker)))

    def _closing_calls(self) -> Waiting[str]:
        """The text from here, if it is calls that end the reply. Any other call is only a draft.

        Models now and then call a tool without closing their reasoning, or close it afterwards.
        """
        scanner, closer, header = self._scanner, self._think_end, self._parser.header
        if not (yield from scanner.peek(pattern(header))):
            return ""
        closed, answered = pattern(one_of(closer)), pattern(rf"\s*[^\s{END}]")
        searched = scanner.position
        while not (found := closed.search(scanner.text, searched)) and not scanner.finished:
            searched = max(searched, len(scanner.text) - len(closer))
            yield
        if found and (yield from scanner.peek(answered, found.end())):
            before = scanner.text[scanner.position : found.start()]
            # Either an answer follows, or an argument that is still open holds the marker.
            is_open = before.rfind(self._style.start) >= before.rfind(self._style.end)
            if not is_open or (yield from scanner.peek(pattern(rf"\s*{header}"), found.end())):
                return ""
        yield from scanner.finish()
        rest = scanner.text[scanner.position : -1].rstrip().removesuffix(closer)
        return rest if scanner.text.endswith(END) and self._is_calls(rest) else ""

    def _is_calls(self, text: str) -> bool:
        scanner = Scanner(text + END)
        events: list[Event] = []
        parser = make_parser(scanner, self._style, self._tools, events.append)

        def read() -> Waiting[None]:
            with suppress(IncompleteCall):
                while (yield from parser.read()):
                    yield from scanner.accept(_SPACE)

        next(read(), None)
        return scanner.position == len(text) and events[-1:] == [CallEnd()]

    def _read_answer(self) -> Waiting[None]:
        scanner = self._scanner
        while marker := (yield from scanner.until(self._openers, self._write_text)):
            if self.stop is not None:
                return
            try:
                called = yield from self._parser.read()
            except IncompleteCall:
                self.incomplete = True
                return
            if not called:
                self._write_text(scanner.take(len(marker)))
            elif self._parallel_calls:
                yield from scanner.accept(_BLANK_LINES)
            else:
                return
        self._flush_text(self._held)

    def _emit(self, event: Event) -> None:
        if isinstance(event, CallStart):
            self._flush_text(self._held.rstrip())
        self.calls += isinstance(event, CallEnd)
        self._events.append(event)

    def _write_reasoning(self, text: str) -> None:
        text = self._held + text
        if ready := text.rstrip():
            self._events.append(Reasoning(ready))
        self._held = text[len(ready) :]

    def _write_text(self, text: str) -> None:
        if self.stop is not None:
            return
        text = self._held + text
        # The stop string that is completed first is the one that a token at a time would find.
        ends = [
            (text.find(stop) + len(stop), -len(stop), stop) for stop in self._stops if stop in text
        ]
        if ends:
            self.stop = min(ends)[2]
            self._flush_text(text[: text.find(self.stop)])
            return
        ready = text[: start_of_partial(text, self._stops)]
        ready = ready.rstrip() if self._openers else ready
        self._flush_text(ready)
        self._held = text[len(ready) :]

    def _flush_text(self, text: str) -> None:
        self._held = ""
        if text:
            self._events.append(Text(text))
