"""How a model writes tool calls, and a way to ask for them where its template has none."""

import json
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

from mlx_lm.tool_parsers import json_tools

Tool = dict[str, Any]  # OpenAI's: {"type": "function", "function": {"name", "parameters", ...}}


class Call(NamedTuple):
    name: str
    arguments: str  # a JSON object


class ToolStyle(NamedTuple):
    start: str = json_tools.tool_call_start
    end: str = json_tools.tool_call_end  # if empty, calls run to the end of the reply
    parser: Callable[..., Any] = json_tools.parse_tool_call

    @property
    def name(self) -> str:
        return self.parser.__module__.rpartition(".")[2]

    def parse(self, text: str, tools: Sequence[Tool]) -> list[Call]:
        """The calls between a start and an end, or none if the text is not well formed."""
        try:
            found = self.parser(text.strip(), [_for_parser(tool["function"]) for tool in tools])
            return [_call(**call) for call in (found if isinstance(found, list) else [found])]
        except Exception:  # on a model's slip, the parsers may raise anything
            return []


def _call(name: Any, arguments: Any = None, **_: Any) -> Call:
    arguments = json.loads(arguments) if isinstance(arguments, str) else arguments or {}
    if not (isinstance(name, str) and isinstance(arguments, dict)):
        raise ValueError("not a call")
    return Call(name, json.dumps(arguments, ensure_ascii=False, allow_nan=False))


def _for_parser(function: dict[str, Any]) -> Tool:
    """The parsers learn what a bare value is from its `type`, and look no further."""
    root = function.get("parameters") or {}
    properties = {key: plain_schema(s, root) for key, s in root.get("properties", {}).items()}
    return {"function": {"name": function["name"], "parameters": {"properties": properties}}}


def plain_schema(schema: Any, root: dict[str, Any]) -> dict[str, Any]:
    """`schema` with its `type` at the top, if it has one beside null."""
    for _ in range(8):  # references may run in a circle
        if not isinstance(schema, dict):
            return {}
        kinds, options = schema.get("type"), schema.get("anyOf")
        if isinstance(kinds, list) and len(kinds := [k for k in kinds if k != "null"]) == 1:
            return schema | {"type": kinds[0]}
        if isinstance(options, list) and len(rest := [o for o in options if o != _NULL]) == 1:
            schema = rest[0]
        elif str(schema.get("$ref")).startswith("#/"):
            path, schema = schema["$ref"].split("/")[1:], root
            for key in path:
                schema = schema.get(key) if isinstance(schema, dict) else None
        else:
            break
    return schema if isinstance(schema, dict) else {}


_NULL = {"type": "null"}
_OFFER = (
    "You can call these functions:\n{tools}\n\nTo call one, write\n"
    '<tool_call>\n{{"name": NAME, "arguments": {{...}}}}\n</tool_call>\n'
    "and its result will come in the next message."
)


def spelt_out(messages: list[dict[str, Any]], tools: Sequence[Tool]) -> list[dict[str, Any]]:
    """The tools, calls and results as plain text, in the default `ToolStyle`."""
    plain: list[dict[str, Any]] = []
    for before, message in zip([{}, *messages], messages, strict=False):
        calls = [_json(call["function"]) for call in message.get("tool_calls", ())]
        texts = [message["content"], *(f"<tool_call>\n{call}\n</tool_call>" for call in calls)]
        turn = {key: value for key, value in message.items() if not key.startswith("tool_call")}
        turn["content"] = "\n".join(filter(None, texts))
        if message["role"] == "tool":
            earlier = plain.pop()["content"] + "\n" if before.get("role") == "tool" else ""
            result = f"<tool_response>\n{message['content']}\n</tool_response>"
            turn = {"role": "user", "content": earlier + result}
        plain.append(turn)
    if not tools:
        return plain
    offer = _OFFER.format(tools="\n".join(_json(tool["function"]) for tool in tools))
    return [{"role": "system", "content": offer}, *plain]


def _json(value: Any) -> str:
    return json.dumps(value, ensure_ascii=False)
