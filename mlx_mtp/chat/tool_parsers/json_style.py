"""`<tool_call>{"name": NAME, "arguments": {...}}</tool_call>`, as Qwen3 and Hermes write calls."""

import json
from collections.abc import Callable

from ..scanner import END, Waiting, pattern
from .base import IncompleteCall, ToolParser, from_json, to_json
from .stock import read_call

JSON_STRING = r'"(?:[^"\\\x00-\x1f]|\\["\\/bfnrt]|\\u[0-9a-fA-F]{4})*+"'
_OPENING = pattern(r"<tool_call>\s*(?P<rest>)\{")
_HEADER = pattern(
    rf'<tool_call>\s*\{{\s*"name"\s*:\s*(?P<name>{JSON_STRING})\s*,\s*"arguments"\s*:\s*(?P<rest>)\{{'
)
_CLOSING = rf"(?:\s*</tool_call>(?P<rest>)|(?P<rest>)\s*(?:{END}|<tool_call>))"
_AFTER_OBJECT, _AFTER_ARGUMENTS = pattern(_CLOSING), pattern(rf"(?:\s*\}})?{_CLOSING}")
_ESCAPE = pattern(r"\\[^\ud800\ud801]")
_CONTROL = pattern(r"[\x00-\x1f]")


class JsonParser(ToolParser):
    def read(self) -> Waiting[bool]:
        if not (header := (yield from self.scanner.accept(_HEADER))):
            return (yield from self._read_whole())
        self.start(json.loads(header["name"]))
        parts: list[str] = []

        def write(text: str) -> None:
            parts.append(text)
            self.write(text)

        yield from self._read_object(write)
        try:
            from_json("".join(parts) + "}")
        except ValueError:
            raise IncompleteCall from None
        yield from self.expect(_AFTER_ARGUMENTS)
        self.end()
        return True

    def _read_whole(self) -> Waiting[bool]:
        """A call whose fields come in another order or form."""
        scanner, begin = self.scanner, self.scanner.position
        parts: list[str] = []
        try:
            yield from self.expect(_OPENING)
            yield from self._read_object(parts.append)
            name, arguments = read_call(**from_json("".join(parts) + "}"))
            yield from self.expect(_AFTER_OBJECT)
        except (IncompleteCall, TypeError, ValueError):
            scanner.position = begin
            return False
        self.start(name)
        self.end(arguments)
        return True

    def _read_object(self, write: Callable[[str], object]) -> Waiting[None]:
        """Writes all but the last brace, so that an unchecked object is never valid JSON."""
        scanner, depth = self.scanner, 0
        # The closing tag ends an object whose braces do not add up.
        while (mark := (yield from scanner.until(("{", "}", '"', "<"), write))) not in ("", "<"):
            scanner.take(1)
            if not (depth := depth + (mark == "{") - (mark == "}")):
                return
            write(mark)
            if mark == '"':
                yield from self._read_quoted(write)
        raise IncompleteCall

    def _read_quoted(self, write: Callable[[str], object]) -> Waiting[None]:
        def escaped(text: str) -> None:
            """Models often leave a line break in a string as it is."""
            write(_CONTROL.sub(lambda control: to_json(control[0])[1:-1], text))

        while (mark := (yield from self.scanner.until(('"', "\\"), escaped))) == "\\":
            write((yield from self.expect(_ESCAPE))[0])
        if not mark:
            raise IncompleteCall
        write(self.scanner.take(1))
