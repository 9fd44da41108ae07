"""Qwen's and GLM's styles: each argument between tags, a string as it is and all else as JSON.

    <tool_call>\\n<function=NAME>\\n<parameter=KEY>\\nVALUE\\n</parameter>\\n</function>\\n</tool_call>
    <tool_call>NAME<arg_key>KEY</arg_key><arg_value>VALUE</arg_value></tool_call>

Only the tool's schema can tell the string `7` from the number.
"""

import ast
import json
from abc import abstractmethod
from collections.abc import Callable, Collection
from contextlib import suppress
from typing import Any, ClassVar

from ...grammar.schema import (
    Schema,
    admits,
    alternatives,
    inside,
    is_free_text,
    properties,
    takes_key,
)
from ..scanner import CUT, END, Match, Pattern, Waiting, pattern
from .base import MAX_KEY, declared_spelling, from_json, to_json
from .json_style import JSON_STRING, JsonParser

_PYTHON_WORDS = {"True": True, "False": False, "None": None}
_IN_JSON_STRING = pattern(rf"""\s*[\[{{](?:[^"']|{JSON_STRING})*+"[^\n]*\Z""")
_NOT_A_STRING = pattern(
    r'(?:\[[-\d"\[\]{tfn]|\{["}]).*|-?\d[-+.\deE]*|true|false|null|True|False|None'
)


class TaggedParser(JsonParser):
    """These models sometimes fall back on JSON calls, which older ones of their families wrote."""

    follower: ClassVar[Pattern]  # the next argument's opening tags, or the end of the call

    @abstractmethod
    def read_argument(
        self, opening: Match, declared: Collection[str], begin: Callable[[str], "_Value"]
    ) -> Waiting[None]:
        """Reads the key, passes it to `begin`, and writes the value's text to what that returns."""

    def read(self) -> Waiting[bool]:
        if not (header := (yield from self.scanner.accept(pattern(self.header)))):
            return (yield from super().read())
        root = self.schemas.get(header["name"], {})
        objects = [each for each in alternatives(root, root) if each["type"] == "object"]
        declared = {key for each in objects for key in properties(each)}
        seen: set[str] = set()

        def begin(key: str) -> _Value:
            key = declared_spelling(key, declared)
            self.write_key(key, seen)
            return _Value(self, inside(objects, key, root), objects)

        self.start(header["name"])
        self.write("{")
        while (following := (yield from self.expect(self.follower)))["last"] is None:
            yield from self.read_argument(following, declared, begin)
        self.end()
        return True


class QwenParser(TaggedParser):
    _LAST = (
        r"(?P<last>(?:\s*</function>)?\s*</tool_call>(?P<rest>)"
        rf"|\s*</function>(?P<rest>)\s*(?:{END}|<tool_call>|<function=))"
    )
    follower = pattern(
        rf"\s*<parameter=(?P<key>[^>]{{0,{MAX_KEY}}})>(?P<rest>)"
        rf"(?P<line>[^\n{END}{CUT}]{{0,{MAX_KEY}}}+).|{_LAST}"
    )
    levels = (
        pattern(r"(?P<open><parameter=[^\n]*>(?=\n))|\n</parameter>"),
        pattern(r"(?P<open><function=[^\n>]*>\s*<parameter=)|</parameter>\s*</function>"),
    )

    @property
    def openers(self) -> tuple[str, ...]:
        return self.style.start, "<function="

    @property
    def header(self) -> str:
        # Without its opening tag, a call must be laid out as the template does it.
        tagged = rf"<tool_call>\s*<function=(?P<name>{self.any_name})>(?P<rest>)"
        bare = rf"<function=(?P<name>{self.offered})>(?P<rest>)\n"
        return rf"(?:{tagged}|{bare})\s*(?:<parameter=|</function>|</tool_call>)"

    def read_argument(
        self, opening: Match, declared: Collection[str], begin: Callable[[str], "_Value"]
    ) -> Waiting[None]:
        scanner, key, line = self.scanner, _whole_key(opening, declared), opening["line"]
        if key != opening["key"]:
            line = scanner.take(len(line))[:0]
        if not line and scanner.text.startswith("\n", scanner.position):
            scanner.take(1)
        value, start = begin(key), scanner.position

        def plausible(closer: str, following: Match) -> bool:
            """Models sometimes leave out the line break before the closing tag."""
            laid_out = bool(line) or closer.startswith("\n") or scanner.position == start
            if following["last"] is not None:
                return True
            key = _whole_key(following, declared)
            return (laid_out or key in declared) and value.may_precede(key)

        closers = "\n</parameter>", "</parameter>"
        yield from self.read_string(closers, self.follower, value.write, plausible)
        value.close()


def _whole_key(opening: Match, declared: Collection[str]) -> str:
    """A key may hold ">", and then reaches to the end of its line."""
    key, line = opening["key"], opening["line"]
    longer = f"{key}>{line[:-1]}"
    is_longer = line.endswith(">") and (longer in declared or not (key in declared or "</" in line))
    return longer if is_longer else key


class GlmParser(TaggedParser):
    follower = pattern(
        rf"\s*<arg_key>(?P<key>.{{0,{MAX_KEY}}}?)</arg_key>\s*<arg_value>"
        rf"|(?P<last>\s*</tool_call>(?P<rest>)|(?P<rest>)\s*{END})"
    )
    levels = (
        pattern(r"(?P<open></arg_key>\s*<arg_value>)|</arg_value>"),
        pattern(r"(?P<open><tool_call>[^<]*<arg_key>)|</arg_value>\s*</tool_call>"),
    )

    @property
    def header(self) -> str:
        name = rf"(?:(?P<name>{self.any_name})|\s+(?P<name>{self.offered}))"
        return rf"<tool_call>{name}(?P<rest>)\s*(?:<arg_key>|</tool_call>)"

    def read_argument(
        self, opening: Match, declared: Collection[str], begin: Callable[[str], "_Value"]
    ) -> Waiting[None]:
        value = begin(opening["key"])

        def plausible(closer: str, following: Match) -> bool:
            return following["last"] is not None or value.may_precede(following["key"])

        yield from self.read_string(("</arg_value>",), self.follower, value.write, plausible)
        value.close()


class _Value:
    """Writes a bare value as JSON. It is held back for as long as it could be other than text."""

    def __init__(self, parser: TaggedParser, options: list[Schema], call: list[Schema]) -> None:
        self._parser, self._options, self._call = parser, options, call
        self._types = {option["type"] for option in self._options}
        self._held: str | None = ""

    def may_precede(self, key: str) -> bool:
        """Whether the value can end here, before this key. If not, it is quoting the tags."""
        if "string" not in self._types and _IN_JSON_STRING.match(self._held or ""):
            return False
        return takes_key(self._call, key) or not is_free_text(self._options)

    def write(self, text: str) -> None:
        if self._held is not None:
            text = self._held = self._held + text
            if self._types != {"string"} and (
                "string" not in self._types or _NOT_A_STRING.fullmatch(text, partial=True)
            ):
                return
            self._held = None
            self._parser.write('"')
        self._parser.write_escaped(text)

    def close(self) -> None:
        self._parser.write('"' if self._held is None else self._as_json(self._held))

    def _as_json(self, text: str) -> str:
        if admits(self._options, text):
            # It is a string unless the template would write some other admitted value just so.
            with suppress(ValueError):
                python = self._parser.style.python_words and text in _PYTHON_WORDS
                value = _PYTHON_WORDS[text] if python else from_json(text)
                compact = json.dumps(value, ensure_ascii=False, separators=(",", ":"))
                if admits(self._options, value) and (python or text in (to_json(value), compact)):
                    return to_json(value)
            return to_json(text)
        with suppress(ValueError):
            from_json(text)
            return text.strip()  # as written, since a float would lose a long number's digits
        for read in (_from_loose_json, ast.literal_eval):
            with suppress(ValueError, TypeError, SyntaxError, RecursionError, MemoryError):
                if admits(self._options, value := read(text.strip())):
                    return to_json(value)
        return to_json(text)  # the client can tell the model what is wrong with it


def _from_loose_json(text: str) -> Any:
    return json.loads(text, strict=False)
