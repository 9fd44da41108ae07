"""The styles that mlx-lm's parsers read. A call is sent once it is whole."""

import json
from typing import Any

from ...grammar.schema import Schema, alternatives, properties
from ..scanner import Waiting
from ..tools import Tool
from .base import ToolParser, to_json


class StockParser(ToolParser):
    def read(self) -> Waiting[bool]:
        scanner, style, begin = self.scanner, self.style, self.scanner.position
        scanner.take(len(style.start))
        parts: list[str] = []
        closer = yield from scanner.until((style.end,) if style.end else (), parts.append)
        calls = self._parse("".join(parts)) if closer == style.end else []
        scanner.position = scanner.position + len(closer) if calls else begin
        for name, arguments in calls:
            self.start(name)
            self.end(arguments)
        return bool(calls)

    def _parse(self, text: str) -> list[tuple[str, str]]:
        try:
            tools = [_typed(name, schema) for name, schema in self.schemas.items()]
            found = self.style.parser(text.strip(), tools)
            return [read_call(**call) for call in (found if isinstance(found, list) else [found])]
        except Exception:  # on a model's slip, the parsers may raise anything
            return []


def read_call(name: Any, arguments: Any = None, **others: Any) -> tuple[str, str]:
    """A call's name and its arguments as JSON, from the fields of its object."""
    arguments = others.get("parameters") if arguments is None else arguments
    arguments = json.loads(arguments) if isinstance(arguments, str) else arguments or {}
    if not (isinstance(name, str) and isinstance(arguments, dict)):
        raise ValueError("not a call")
    return name, to_json(arguments)


def _typed(name: str, root: Schema) -> Tool:
    """The parsers learn what a bare value is from its `type`, and look no further."""
    typed = {}
    for key, schema in properties(root).items():
        options = [each for each in alternatives(schema, root) if each["type"] != "null"]
        types = {each["type"] for each in options}
        typed[key] = options[-1] if len(types) == 1 or types == {"integer", "number"} else {}
    return {"function": {"name": name, "parameters": {"properties": typed}}}
