"""Writes llguidance's Lark grammars for tool calls in a model's own style."""

import json
import re
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

from llguidance import LLMatcher, regex_to_lark

from ..chat import Tool, ToolStyle
from ..chat.tool_parsers import QUOTE
from ..errors import MTPError
from ..grammar.json_schema import FORMATS
from ..grammar.lark import Grammar, unenforceable
from ..grammar.schema import (
    Schema,
    alternatives,
    member,
    patterns_of,
    properties,
    required,
    takes_others,
)

MAX_ARGUMENTS = 256  # of one tool
_GEMMA_DEPTH = 6  # deeper values are written as JSON, which its parser reads too

# White space between calls is bounded, or a weak model could fill its reply with it.
_SPACE = r"/[ \n\t]{1,8}/?"
_ANY = "/(?s:.*)/"
_NARROWING = {"enum", "minLength", "maxLength", "pattern", "format"}  # of a string
_WORDS = {"null": [None], "boolean": [True, False]}
# The keywords that only llguidance's JSON can enforce.
_JSON_ONLY = {
    "string": set(),
    "array": {"prefixItems", "additionalItems", "enum"},
    "object": {"patternProperties", "minProperties", "maxProperties", "enum"},
}

Member = Callable[[str, Any], str]  # from a key's grammar and a value's schema


class CallGrammar(Grammar):
    """`special` gives the id of a marker that is one special token, which no text can match."""

    def __init__(
        self, special: Callable[[str], int | None], style: ToolStyle, thinks: bool = False
    ) -> None:
        super().__init__(thinks)
        self._special, self._style = special, style
        self._gemma_values: dict[tuple[str, int], str] = {}
        self.enforced: set[str] = set()  # the tools whose calls are held to their whole schema

    def lark(
        self, schema: Schema | None, tools: Sequence[Tool], forced: bool, parallel: bool
    ) -> str:
        """Calls of the `tools`, or unless those are `forced`, an answer: JSON, or else any text."""
        answers = [] if schema is None or forced else [self._answer(schema)]
        if tools:
            if (style := self._style.name) not in STYLES:
                cure = 'use tool_choice "auto"'
                raise MTPError(f"calls in the {style} style cannot be enforced; {cure}")
            start, end = self._style.start, self._style.end
            calls = [self._call(tool["function"], forced) for tool in tools]
            body = self._rule(f"({' | '.join(calls)}) {self._text(end)}")
            more = f"({_SPACE} {self._text(start)} {body})*" if parallel else ""
            if forced or schema is not None:
                answers.append(f"{_SPACE} {self._text(start)} {body} {more}")
            else:
                text = self._without(_escaped(start))
                answers += [text, f"{self._closed(text, start)} {body} {more}"]
        return self._whole(" | ".join(answers))

    def _call(self, function: dict[str, Any], forced: bool) -> str:
        """As much of the schema as compiles. Agents offer many tools, and one must not fail all."""
        name, root = function["name"], function["parameters"]
        only_keys = {
            "properties": dict.fromkeys(properties(root), True),
            "required": required(root),
        }
        attempts = [(root, False)] * bool(function.get("strict"))
        for schema, lenient in [*attempts, (root, True), (only_keys, True), ({}, True)]:
            try:
                alone = CallGrammar(self._special, self._style)
                lark = alone._whole(alone._body(name, schema, lenient))
                if error := LLMatcher.validate_grammar(LLMatcher.grammar_from_lark(lark)):
                    raise unenforceable(error)
            except MTPError as error:
                if forced and not lenient:
                    raise MTPError(f"in the strict tool {name!r:.100}, {error}") from None
            else:
                break
        self.enforced |= set() if lenient else {name}
        return self._body(name, schema, lenient)

    def _body(self, name: str, schema: Schema, lenient: bool) -> str:
        self._enter(schema, lenient)
        self._gemma_values = {}
        return self._rule(STYLES[self._style.name](self, name))

    def _as_json(self, name: str) -> str:
        opening = self._text(f'{{"name": {json.dumps(name, ensure_ascii=False)}, "arguments": ')
        arguments = self._json(self._root, ["object"])
        return f'{_SPACE} {opening} {arguments} "}}" {_SPACE}'

    def _as_qwen(self, name: str) -> str:
        def parameter(key: str, schema: Any) -> str:
            opening = self._rule(f'"<parameter=" {key} ">\\n"', "TEXT")
            value = self._bare(schema, "</parameter>", "\n")
            return f'{opening} {value} "\\n"'

        opening, closing = self._text(f"\n<function={name}>\n"), self._text("</function>\n")
        return f"{opening} {self._arguments(parameter)} {closing}"

    def _as_glm(self, name: str) -> str:
        def argument(key: str, schema: Any) -> str:
            named = f"{self._text('<arg_key>')} {key} {self._text('</arg_key>')}"
            value = f"{self._text('<arg_value>')} {self._bare(schema, '</arg_value>')}"
            return f'{named} "\\n"? {value} "\\n"?'

        return f'{_literal(name)} "\\n"? {self._arguments(argument)}'

    def _as_gemma(self, name: str) -> str:
        members = self._arguments(partial(self._gemma_member, 1), comma='","')
        return f'{_literal("call:" + name)} "{{" {members} "}}"'

    def _gemma_member(self, depth: int, key: str, schema: Any) -> str:
        opening = self._rule(f'{key} ":"', "TEXT")
        return f"{opening} {self._gemma_value(schema, depth)}"

    def _gemma_value(self, schema: Any, depth: int) -> str:
        if (known := (json.dumps(schema), depth)) in self._gemma_values:
            return self._gemma_values[known]
        ways, as_json = [], set()
        for option in alternatives(schema, self._root):
            kind = option["type"]
            is_plain = kind in _JSON_ONLY and not option.keys() & _JSON_ONLY[kind]
            if not is_plain or isinstance(option.get("items"), list) or depth > _GEMMA_DEPTH:
                as_json.add(kind)
            elif kind == "string":
                ways.append(f"{self._text(QUOTE)} {self._string([option], [], QUOTE)}")
            elif kind == "object":
                members = self._members(option, partial(self._gemma_member, depth + 1), '","')
                ways.append(f'"{{" {members} "}}"')
            else:
                item = self._gemma_value(option.get("items", True), depth + 1)
                ways.append(f'"[" {_sequence(item, *_bounds(option, "Items"))} "]"')
        ways += [self._json(schema, sorted(as_json))] if as_json or not ways else []
        return self._gemma_values.setdefault(known, self._rule(" | ".join(ways)))

    def _arguments(self, write: Member, comma: str = "") -> str:
        options = [o for o in alternatives(self._root, self._root) if o["type"] == "object"]
        unmet = {key for option in options for key in option.keys() & _JSON_ONLY["object"]}
        if unmet and not self._lenient:
            raise MTPError(f"{min(unmet)} cannot be enforced on this model; leave out strict")
        if not options:
            raise MTPError("a tool's parameters admit no object; give them the type 'object'")
        return self._rule(" | ".join(self._members(o, write, comma) for o in options))

    def _members(self, schema: Schema, write: Member, comma: str) -> str:
        """An object's members in their order, of which only the required must come."""
        keys = [*dict.fromkeys([*properties(schema), *required(schema)])]
        if len(keys) > MAX_ARGUMENTS:
            raise MTPError(f"an object has over {MAX_ARGUMENTS} properties; split the tool")
        first = rest = '""'
        # A model would take other keys for a way to write the declared ones in another order.
        if (others := takes_others(schema)) is not False:
            name = r'/[^\s<>{}\[\],:"]([^\n<>{}\[\],:"]{0,126}[^\s<>{}\[\],:"])?/'
            name += f" & ~({' | '.join(map(_literal, keys))})" if keys else ""
            other = self._rule(write(self._rule(name, "TEXT"), others))
            rest = self._rule(f"({comma} {other})*")
            first = self._rule(f"({other} {rest})?")
        # Gemma's template sorts the keys, so that is the order that the model has learnt.
        for key in reversed(sorted(keys, key=str.lower) if comma else keys):
            if member(schema, key) is False:
                continue
            one, needed = (
                self._rule(write(_literal(key), member(schema, key))),
                key in required(schema),
            )
            first = self._rule(f"{one} {rest}" + ("" if needed else f" | {first}"))
            rest = self._rule(f"({comma} {one}){'' if needed else '?'} {rest}")
        return first

    def _bare(self, schema: Any, closer: str, gap: str = "") -> str:
        """A value and its `closer`. A string has no quotes, and anything else is JSON."""
        options = alternatives(schema, self._root)
        strings = [option for option in options if option["type"] == "string"]
        ending = f"{self._text(gap)} {self._text(closer)}"
        if not strings:
            return f"{self._json(schema)} {ending}"
        # The lexer cannot go back to a word once it has begun to read on as for a string.
        words = [
            json.dumps(w)
            for o in options
            if o["type"] in _WORDS
            for w in o.get("enum", _WORDS[o["type"]])
        ]
        ways = [self._string(strings, words, closer, gap)]
        others = sorted({option["type"] for option in options} - {"string", *_WORDS})
        if others and all(option.keys() & _NARROWING for option in strings):
            ways.append(f"{self._json(schema, others)} {ending}")
        return self._rule(" | ".join(ways))

    def _string(self, options: list[Schema], words: list[str], closer: str, gap: str = "") -> str:
        """Text without quotes, and its `closer`."""
        texts = [*map(_literal, words)]
        for option in options:
            low, high = _bounds(option, "Length")
            rules = [f"/(?s:.{{{low},{'' if high is None else high}}})/"]
            rules += map(_matching, patterns_of(option))
            rules += [_matching(f"^({FORMATS[option['format']]})$")] if "format" in option else []
            rules += [f"({' | '.join(map(_literal, option['enum']))})"] if "enum" in option else []
            texts.append(" & ".join(rules))
        # It may mention its closer, but not where the parser or the lexer would take it for one.
        banned = rf"{_escaped(closer)}\s*[<,}}\]]"
        banned += f"|{_escaped(gap + closer)}" if self._special(closer) is None else ""
        return self._closed(self._without(banned, f"({' | '.join(texts)})"), closer, gap)

    def _closed(self, text: str, closer: str, gap: str = "") -> str:
        if self._special(closer) is not None:
            return f"{text} {self._text(gap)} {self._text(closer)}"
        # One terminal, since the lexer would not give back the closer's first characters.
        return self._rule(f"{text} {_literal(gap + closer)}", "TEXT")

    def _without(self, banned: str, text: str = _ANY) -> str:
        return self._rule(f"{text} & ~/(?s:.*)({banned})(?s:.*)/", "TEXT")

    def _text(self, text: str) -> str:
        token = self._special(text) if text.startswith("<") else None
        return _literal(text) if token is None else f"<[{token}]>"


def _matching(pattern: str) -> str:
    """A schema's pattern may be found anywhere in the text, where Lark's must match all of it."""
    inner = pattern.removeprefix("^")
    before = "(?s:.*)" * (inner == pattern)
    inner, anchored = re.subn(r"(?<!\\)((?:\\\\)*)\$\Z", r"\1", inner)
    return f"/{before}({regex_to_lark(inner, 'dw')}){'' if anchored else '(?s:.*)'}/"


def _literal(text: str) -> str:
    return json.dumps(text, ensure_ascii=False)


def _escaped(text: str) -> str:
    return re.escape(text).replace("/", r"\/").replace("\\\n", r"\n")


def _bounds(schema: Schema, what: str) -> tuple[int, int | None]:
    low, high = schema.get(f"min{what}"), schema.get(f"max{what}")
    return low if isinstance(low, int) else 0, high if isinstance(high, int) else None


def _sequence(item: str, low: int, high: int | None) -> str:
    if high == 0:
        return ""
    more = "" if high == 1 else f'("," {item}){{{max(0, low - 1)},{high - 1 if high else ""}}}'
    return f"({item} {more}){'' if low else '?'}"


# By the name of mlx-lm's parser.
STYLES = {
    "json_tools": CallGrammar._as_json,
    "qwen3_coder": CallGrammar._as_qwen,
    "glm47": CallGrammar._as_glm,
    "gemma4": CallGrammar._as_gemma,
}
