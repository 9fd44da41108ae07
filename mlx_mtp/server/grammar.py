"""Writes llguidance's Lark grammars for a JSON answer and for tool calls in a model's own style."""

import json
import re
from collections.abc import Callable, Sequence
from typing import Any

from ..chat import Tool, ToolStyle, plain_schema
from ..errors import MTPError

# White space is bounded, or a weak model could fill its reply with it.
_SPACE = r"/[ \n\t]{1,8}/?"
_JSON = {"whitespace_pattern": r"[ \n\t]{1,24}", "coerce_one_of": True}
_ANY = "/(?s:.*)/"


class Grammar:
    """`special` gives the id of a marker that is one special token, which no text can match."""

    def __init__(self, special: Callable[[str], int | None], style: ToolStyle) -> None:
        self._special, self._style = special, style
        self._rules: list[str] = []
        self._root: dict[str, Any] = {}  # the schema that references point into
        self._lenient = False

    def lark(
        self, schema: dict[str, Any] | None, tools: Sequence[Tool], forced: bool, parallel: bool
    ) -> str:
        """Calls of the `tools`, or unless those are `forced`, an answer: JSON, or else any text."""
        answers = [] if forced or schema is None else [f"{_SPACE} {self._json(schema)}"]
        if tools:
            start, end = self._style.start, self._style.end
            calls = [self._call(tool["function"], forced) for tool in tools]
            body = self._rule(f"({' | '.join(calls)}) {self._text(end)}")
            more = f"({_SPACE} {self._text(start)} {body})*" if parallel else ""
            if forced or schema is not None:
                answers.append(f"{_SPACE} {self._text(start)} {body} {more}")
            else:
                answers += [self._without(start), f"{self._until(start)} {body} {more}"]
        return "\n".join([f"start: {' | '.join(answers)}", *self._rules])

    def _call(self, function: dict[str, Any], forced: bool) -> str:
        # Agents offer many strict tools, and one odd keyword must not cost them every request.
        self._root, self._lenient = function["parameters"], not (forced and function.get("strict"))
        if (style := self._style.name) not in STYLES:
            raise MTPError(f'calls in the {style} style cannot be enforced; use tool_choice "auto"')
        return self._rule(STYLES[style](self, function["name"]))

    def _as_json(self, name: str) -> str:
        opening = self._text(f'{{"name": {json.dumps(name)}, "arguments": ')
        return f'{_SPACE} {opening} {self._json({"type": "object"} | self._root)} "}}" {_SPACE}'

    def _as_qwen(self, name: str) -> str:
        def parameter(key: str, schema: Any) -> str:
            opening = self._text(f"<parameter={key}>\n")
            return opening + self._bare(schema, "</parameter>", "\n") + ' "\\n"'

        opening, closing = self._text(f"\n<function={name}>\n"), self._text("</function>\n")
        return f"{opening} {self._members(self._root, parameter)} {closing}"

    def _as_glm(self, name: str) -> str:
        def argument(key: str, schema: Any) -> str:
            named = " ".join(map(self._text, ("<arg_key>", key, "</arg_key>")))
            value = f"{self._text('<arg_value>')} {self._bare(schema, '</arg_value>')}"
            return f'{named} "\\n"? {value} "\\n"?'

        return f'{self._text(name)} "\\n"? {self._members(self._root, argument)}'

    def _as_gemma(self, name: str) -> str:
        def mapping(schema: dict[str, Any], depth: int) -> str:
            def member(key: str, inner: Any) -> str:
                return f"{self._text(key + ':')} {value(inner, depth + 1)}"

            # Its template sorts the keys, so that is the order that the model has learnt.
            ordered = schema | {"properties": dict(sorted(schema.get("properties", {}).items()))}
            return '"{" ' + self._members(ordered, member, '","') + ' "}"'

        def value(schema: Any, depth: int) -> str:
            plain, quote = plain_schema(schema, self._root), '<|"|>'
            if plain.get("type") == "string":
                return f"{self._text(quote)} {self._bare(plain, quote)}"
            if depth < 4 and isinstance(plain.get("properties"), dict):
                return mapping(plain, depth)
            if depth < 4 and "items" in plain and not plain.keys() & {"minItems", "maxItems"}:
                item = self._rule(value(plain["items"], depth + 1))
                return f'"[" ({item} ("," {item})*)? "]"'
            return self._json(schema)  # which its parser reads too

        return f"{self._text('call:' + name)} {mapping(self._root, 0)}"

    def _members(
        self, schema: dict[str, Any], write: Callable[[str, Any], str], comma: str = ""
    ) -> str:
        """An object's members in their order, of which only the required must come."""
        first = rest = '""'
        for key, inner in reversed(schema.get("properties", {}).items()):
            member, needed = self._rule(write(key, inner)), key in (schema.get("required") or ())
            first = self._rule(f"{member} {rest}" + ("" if needed else f" | {first}"))
            rest = self._rule(f"({comma} {member}){'' if needed else '?'} {rest}")
        return first

    def _bare(self, schema: Any, closer: str, gap: str = "") -> str:
        """A value and its `closer`. A string has no quotes, and anything else is JSON."""
        plain = plain_schema(schema, self._root)
        words = [plain["const"]] if "const" in plain else plain.get("enum")
        if isinstance(words, list) and (words := [w for w in words if isinstance(w, str)]):
            value = f"({' | '.join(map(self._text, words))})"
        elif plain.get("type") == "string":
            if not self._lenient and (unmet := plain.keys() & {"pattern", "format"}):
                raise MTPError(f"{min(unmet)} cannot be enforced on this model; leave out strict")
            low, high = plain.get("minLength", 0), plain.get("maxLength", "")
            bounded = isinstance(low, int) and (high == "" or isinstance(high, int))
            return self._until(closer, gap, f"/(?s:.{{{low},{high}}})/" if bounded else _ANY)
        else:
            value = self._json(schema)
        return f"{value} {self._text(gap)} {self._text(closer)}"

    def _until(self, closer: str, gap: str = "", text: str = _ANY) -> str:
        text = self._without(closer, text)
        if self._special(closer) is not None:
            return f"{text} {self._text(gap)} {self._text(closer)}"
        # One terminal, since the lexer would not give back the closer's first characters.
        return self._rule(f"{text} {self._text(gap + closer)}", "TEXT")

    def _without(self, marker: str, text: str = _ANY) -> str:
        escaped = re.escape(marker).replace("/", r"\/")
        return self._rule(f"{text} & ~/(?s:.*){escaped}(?s:.*)/", "TEXT")

    def _json(self, schema: Any) -> str:
        shared = {key: self._root[key] for key in ("$defs", "definitions") if key in self._root}
        own = schema if isinstance(schema, dict) else {}
        options = {"x-guidance": _JSON | {"lenient": self._lenient}}
        return self._rule(f"%json {json.dumps(shared | own | options)}")

    def _text(self, text: str) -> str:
        token = self._special(text) if text.startswith("<") else None
        return json.dumps(text, ensure_ascii=False) if token is None else f"<[{token}]>"

    def _rule(self, body: str, kind: str = "rule") -> str:
        name = f"{kind}{len(self._rules)}"
        self._rules.append(f"{name}: {body}")
        return name


# By the name of mlx-lm's parser.
STYLES = {
    "json_tools": Grammar._as_json,
    "qwen3_coder": Grammar._as_qwen,
    "glm47": Grammar._as_glm,
    "gemma4": Grammar._as_gemma,
}
