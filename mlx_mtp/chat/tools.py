"""How a model writes tool calls, and how it is told of tools where its template falls short."""

import json
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

from mlx_lm.tool_parsers import json_tools

from ..grammar.schema import MAX_STEPS, TYPES, Schema, alternatives, resolve

Tool = dict[str, Any]  # OpenAI's: {"type": "function", "function": {"name", "parameters", ...}}


class ToolStyle(NamedTuple):
    start: str = json_tools.tool_call_start
    end: str = json_tools.tool_call_end  # if empty, calls run to the end of the reply
    parser: Callable[..., Any] = json_tools.parse_tool_call
    python_words: bool = False  # whether its template writes True and None, as Qwen3.5's does

    @property
    def name(self) -> str:
        return self.parser.__module__.rpartition(".")[2]


_OFFER = (
    "You can call these functions:\n{tools}\n\nTo call one, write\n"
    '<tool_call>\n{{"name": NAME, "arguments": {{...}}}}\n</tool_call>\n'
    "and its result will come in the next message."
)
_DEFINITIONS = ("$defs", "definitions")
_NULL = {"type": "null"}
_MAX_DEPTH = 16  # references and wrappers that are followed inside one another


def in_words(tools: Sequence[Tool]) -> str:
    """For a template that shows no tools. It asks for calls in the default `ToolStyle`."""
    return _OFFER.format(tools="\n".join(_json(tool["function"]) for tool in tools))


def with_plain_schema(tool: Tool) -> Tool:
    """For a template that shows only a schema's basic keywords, as Gemma 4's does.

    References are followed, and whatever has no basic keyword goes into a description, as JSON.
    """
    function, budget = tool["function"], iter(range(MAX_STEPS))
    root = function.get("parameters", {})

    def plain(schema: Any, inside: tuple[Any, ...]) -> Schema:
        rest = dict(schema) if isinstance(schema, dict) else {} if schema else {"not": {}}
        # References may loop or multiply. Those that stay are explained by the definitions.
        while len(inside) < _MAX_DEPTH and rest.get("$ref", 0) not in inside:
            if not (inner := _unwrapped(rest, root)) or next(budget, None) is None:
                break
            inside, rest = (*inside, rest.get("$ref")), inner
        rest = {key: value for key, value in rest.items() if not _says_nothing(key, value)}
        types = {option["type"] for option in alternatives(rest, root)}
        named = " or ".join(sorted(types - {"null"})) or "null"
        shown: Schema = {"type": "any" if len(types) == len(TYPES) - 1 else named}
        if rest.get("nullable") or ("null" in types and shown["type"] not in ("any", "null")):
            shown["nullable"] = True
        if shown["type"] == "string" and rest.keys() & {"const", "enum"}:
            shown["enum"] = [rest.pop("const")] if "const" in rest else rest.pop("enum")
        if shown["type"] == "array" and isinstance(rest.get("items"), dict) and rest["items"]:
            shown["items"] = plain(rest.pop("items"), inside)
        if shown["type"] == "object" and isinstance(rest.get("properties"), dict):
            members = rest.pop("properties").items()
            shown["properties"] = {
                key: plain(_untitled(each, key), inside) for key, each in members
            }
            shown |= {"required": rest.pop("required")} if "required" in rest else {}
        about = _described(rest.pop("description", ""), rest)
        return shown | ({"description": about} if about else {})

    parameters = plain({"type": "object"} | root, ("#",))
    about = "\n".join(
        filter(None, [function.get("description"), parameters.pop("description", "")])
    )
    if "$ref" in about + _json(parameters):
        about = _described(about, {key: root[key] for key in _DEFINITIONS if key in root})
    return tool | {"function": function | {"description": about, "parameters": parameters}}


def _unwrapped(schema: Schema, root: Schema) -> Schema | None:
    """The one schema behind a reference, an `allOf` or a choice with null, merged with this."""
    if not (key := next((k for k in ("$ref", "allOf", "anyOf", "oneOf") if k in schema), None)):
        return None
    outer = {k: v for k, v in schema.items() if k != key}
    parts = [resolve(schema[key], root)] if key == "$ref" else schema[key]
    if isinstance(parts, list) and _NULL in parts:
        parts, outer["nullable"] = [part for part in parts if part != _NULL], True
    match parts:
        case [dict(inner)]:
            both = inner | outer
            if differing := {k for k in inner if inner[k] != both[k]} - {"title"}:
                if differing != {"description"}:
                    return None
                both["description"] = f"{outer['description']}\n{inner['description']}"
            return both
    return None


def _says_nothing(key: str, value: Any) -> bool:
    return key in (*_DEFINITIONS, "$schema") or (key, value) == ("additionalProperties", False)


def _untitled(schema: Any, key: str) -> Any:
    """pydantic repeats each property's name as its title."""
    if isinstance(schema, dict) and schema.get("title") == key.replace("_", " ").title():
        return {k: v for k, v in schema.items() if k != "title"}
    return schema


def _described(about: Any, keywords: Schema) -> str:
    others = {key: value for key, value in keywords.items() if key not in ("type", "nullable")}
    return f"{about or ''} {_json(others)}".lstrip() if others else str(about or "")


def _json(value: Any) -> str:
    return json.dumps(value, ensure_ascii=False)
