"""Gemma 4's style: `<|tool_call>call:NAME{KEY:<|"|>TEXT<|"|>,KEY:[1,true]}<tool_call|>`."""

import json
from functools import partial

from ...grammar.schema import Schema, alternatives, inside, is_free_text, properties, takes_key
from ..scanner import END, Match, Pattern, Waiting, one_of, pattern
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
        self._root = self.schemas.get(header["name"], {})
        self.write("{")
        yield from self._read_items("}", [alternatives(self._root, self._root)])
        yield from self.expect(pattern(_LAST))
        self.end()
        return True

    def _read_items(self, closers: str, schemas: list[list[Schema]]) -> Waiting[None]:
        """Reads the innermost container, and moves past its closing bracket.

        Each container that is open has its bracket in `closers`, and its alternatives in `schemas`.
        """
        if len(closers) > _MAX_DEPTH:
            raise IncompleteCall
        closer, comma = closers[-1], ""
        seen: set[str] = set()
        while not (yield from self.scanner.accept(pattern(rf"\s*,?\s*\{closer}"))):
            item = yield from self.expect(pattern(rf"(?:\s*,){{{len(comma[:1])}}}{_ITEM[closer]}"))
            if closer == "]":
                key = None
                self.write(comma)
            else:
                key = _key(item, schemas[-1]) or ""
                self.write_key(key, seen)
            options = inside(schemas[-1], key, self._root)
            if item["json"]:
                self.write(_WORDS.get(item["json"], item["json"]))
            elif item["mark"] == QUOTE:
                self.write('"')
                plausible = partial(_ends_string, options, schemas)
                follower = _follower(closers)
                yield from self.read_string((QUOTE,), follower, self.write_escaped, plausible)
                self.write('"')
            else:
                inner = "}" if item["mark"] == "{" else "]"
                self.write(item["mark"])
                yield from self._read_items(closers + inner, [*schemas, options])
                self.write(inner)
            comma = ", "


def _key(item: Match, options: list[Schema]) -> str | None:
    """The key of an object's item, however it is quoted. An array's item has none."""
    found = item.groupdict()
    if found.get("key") is None:
        return json.loads(found["escaped"]) if found.get("escaped") else found.get("quoted")
    return declared_spelling(item["key"], {key for each in options for key in properties(each)})


def _ends_string(
    string: list[Schema], schemas: list[list[Schema]], closer: str, following: Match
) -> bool:
    """Free text that seems to be followed by a key that its object lacks is quoting it."""
    if following["last"] is not None or not is_free_text(string):
        return True
    between = following[0].removesuffix(following[0].lstrip(" \t\r\n,}]"))
    owner = schemas[-min(len(schemas), 1 + between.count("}") + between.count("]"))]
    return (key := _key(following, owner)) is None or takes_key(owner, key)
