"""Gemma 4's style: `<|tool_call>call:NAME{KEY:<|"|>TEXT<|"|>,KEY:[1,true]}<tool_call|>`."""

import json

from ..scanner import END, Pattern, Waiting, one_of, pattern
from ..schema import properties
from .base import MAX_KEY, IncompleteCall, ToolParser, declared_spelling
from .json_style import JSON_STRING

QUOTE = '<|"|>'
_MAX_DEPTH = 64
_Q = one_of(QUOTE)
_WORDS = {"None": "null", "True": "true", "False": "false"}  # older templates write Python's
_SCALAR = r"-?(?:0|[1-9]\d*)(?:\.\d+)?(?:[eE][-+]?\d+)?|true|false|null|None|True|False"
_VALUE = rf"\s*(?:(?P<mark>{_Q}|[{{\[])|(?P<json>{JSON_STRING}|{_SCALAR})(?P<rest>)\s*[,}}\]])"
_KEY = (
    rf"(?:\s*{_Q}(?P<quoted>.{{0,{MAX_KEY}}}?){_Q}|\s*(?P<escaped>{JSON_STRING})"
    rf"|(?P<key>(?:(?!{_Q}).){{0,{MAX_KEY}}}?)):"
)
_ITEM = {"}": _KEY + _VALUE, "]": _VALUE}
_LAST = rf"(?P<last>\s*<tool_call\|>(?P<rest>)|(?P<rest>)\s*(?:{END}|<\|tool_call>))"


def _follower(closers: str) -> Pattern:
    """What may follow a value, inside the containers that these brackets would close."""
    after = _LAST
    for closer in closers:
        after = rf"\s*(?:,?\s*\{closer}{after}|,{_ITEM[closer]})"
    return pattern(after)


class GemmaParser(ToolParser):
    levels = (pattern(r"(?P<open><\|tool_call>call:)|\}\s*<tool_call\|>"),)

    @property
    def header(self) -> str:
        return rf"<\|tool_call>\s*call:(?P<name>{self.any_name})\{{"

    def read(self) -> Waiting[bool]:
        if not (header := (yield from self.scanner.accept(pattern(self.header)))):
            return False
        self.start(header["name"])
        self._declared = _keys(self.schemas.get(header["name"]))
        self.write("{")
        yield from self._read_items("}")
        yield from self.expect(pattern(_LAST))
        self.end()
        return True

    def _read_items(self, closers: str) -> Waiting[None]:
        """Reads the innermost container, and moves past its closing bracket."""
        if len(closers) > _MAX_DEPTH:
            raise IncompleteCall
        closer, comma = closers[-1], ""
        seen: set[str] = set()
        while not (yield from self.scanner.accept(pattern(rf"\s*,?\s*\{closer}"))):
            item = yield from self.expect(pattern(rf"(?:\s*,){{{len(comma[:1])}}}{_ITEM[closer]}"))
            if closer == "]":
                self.write(comma)
            elif item["escaped"]:
                self.write_key(json.loads(item["escaped"]), seen)
            elif item["quoted"] is not None:
                self.write_key(item["quoted"], seen)
            else:
                self.write_key(declared_spelling(item["key"], self._declared), seen)
            if item["json"]:
                self.write(_WORDS.get(item["json"], item["json"]))
            elif item["mark"] == QUOTE:
                self.write('"')
                yield from self.read_string((QUOTE,), _follower(closers), self.write_escaped)
                self.write('"')
            else:
                inner = "}" if item["mark"] == "{" else "]"
                self.write(item["mark"])
                yield from self._read_items(closers + inner)
                self.write(inner)
            comma = ", "


def _keys(schema: object) -> set[str]:
    """The names of all properties, at any depth."""
    if isinstance(schema, dict):
        return {*properties(schema), *_keys([*schema.values()])}
    return {key for each in schema for key in _keys(each)} if isinstance(schema, list) else set()
