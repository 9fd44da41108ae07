"""How a model writes tool calls, and a way to ask for them where its template has none."""

import json
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

from mlx_lm.tool_parsers import json_tools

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
