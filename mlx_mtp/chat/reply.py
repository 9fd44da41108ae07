"""Splits a reply into reasoning, content and tool calls. Where it is cut makes no difference."""

from collections.abc import Iterator, Sequence
from typing import Any, Literal, NamedTuple

from ..engine.text import start_of_partial
from .tools import Call, Tool, ToolStyle


class Piece(NamedTuple):
    kind: Literal["reasoning_content", "content", "call"]  # the first two are a message's fields
    text: str = ""
    call: Call | None = None


class Reply:
    """White space beside a marker belongs to the template, so it is dropped with the marker."""

    def __init__(
        self,
        tokenizer: Any,
        thinking: bool,
        style: ToolStyle | None = None,
        tools: Sequence[Tool] = (),
        call_ends_reasoning: bool = True,
    ) -> None:
        self._style, self._tools = style or ToolStyle(), tools
        self._opener = tokenizer.think_start
        calls = {self._style.start: "call"} if tools else {}
        self._exits: dict[str, dict[str, str]] = {
            # Models do now and then call a tool without closing their reasoning.
            "reasoning_content": {tokenizer.think_end: "content"}
            | (calls if call_ends_reasoning else {}),
            "content": calls,
        }
        self.part: Any = "reasoning_content" if thinking else "start" if self._opener else "content"
        self._held, self._after_marker = "", thinking
        self._searched = 0  # how much of a call is known not to hold its end

    def add(self, text: str, last: bool = False) -> list[Piece]:
        self._held += text
        return [*self._split(), *(self._rest() if last else ())]

    def _rest(self) -> list[Piece]:
        held, self._held = self._held, ""
        if self.part == "call":
            return self._calls(held, "")
        if self.part == "reasoning_content":
            return [Piece("reasoning_content", held.rstrip())] if held.strip() else []
        return [Piece("content", held)] if held else []

    def _split(self) -> Iterator[Piece]:
        part = None
        while part != self.part:
            part = self.part
            if part == "start":
                self._start()
            else:
                yield from self._call() if part == "call" else self._prose()

    def _start(self) -> None:
        text = self._held.lstrip()
        if text.startswith(self._opener):
            self._enter("reasoning_content", text.removeprefix(self._opener))
        elif not self._opener.startswith(text):
            self.part = "content"

    def _prose(self) -> Iterator[Piece]:
        text, exits = (
            self._held.lstrip() if self._after_marker else self._held,
            self._exits[self.part],
        )
        found = min(((text.find(mark), mark) for mark in exits if mark in text), default=None)
        end = found[0] if found else start_of_partial(text, list(exits))
        if ready := text[:end].rstrip() if exits else text:
            self._after_marker = False
            yield Piece(self.part, ready)
        self._held = text[len(ready) :]
        if found:
            self._enter(exits[found[1]], text[end + len(found[1]) :])

    def _call(self) -> Iterator[Piece]:
        closer = self._style.end
        end = self._held.find(closer, self._searched) if closer else -1
        self._searched = max(0, len(self._held) - len(closer))
        if end >= 0:
            yield from self._calls(self._held[:end], closer)
            self._enter("content", self._held[end + len(closer) :])

    def _calls(self, text: str, closer: str) -> list[Piece]:
        """What does not parse is content, so that nothing the model wrote is lost."""
        calls = [Piece("call", call=call) for call in self._style.parse(text, self._tools)]
        whole = closer == self._style.end
        return calls if calls and whole else [Piece("content", self._style.start + text + closer)]

    def _enter(self, part: str, text: str) -> None:
        self.part, self._held, self._after_marker, self._searched = part, text, True, 0
