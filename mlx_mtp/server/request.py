"""A request in no protocol's terms. Each protocol parses into these, and the planner reads them."""

import base64
import re
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from itertools import groupby
from typing import Any, Literal

from ..chat import IMAGE_MARK, LEFT_OUT, Message, Tool
from ..grammar.schema import Schema
from .failures import bad_field
from .fields import MAX_TOOLS, Parameters, TextParameters, parse_json
from .infill import Gap

# Whether the prompt is sent back, and whether a reply follows it.
Echo = Literal["first", "only"] | None


@dataclass
class CompletionRequest:
    parameters: TextParameters
    prompts: Sequence[str | list[int] | Gap]
    add_bos: bool
    schema: Schema | None
    top_logprobs: int | None  # None asks for no log-probabilities
    choices: int  # for each prompt
    echo: Echo = None


@dataclass
class ToolChoice:
    names: list[str] | None = None  # of the tools that may be called, if not all of them
    required: bool = False
    parallel: bool | None = None  # None leaves it to the model's template


@dataclass
class ChatRequest:
    parameters: Parameters
    messages: list[Message]
    tools: list[Tool]
    tool_choice: ToolChoice
    schema: Schema | None
    template_kwargs: dict[str, Any]
    thinking_budget: int | None = None  # tokens; None is the server's default, and -1 no limit
    top_logprobs: int | None = None
    choices: int = 1
    template_defaults: dict[str, Any] = field(default_factory=dict)  # below those of the preset
    prediction: str = ""

    def __post_init__(self) -> None:
        if not self.messages:
            raise bad_field("messages", "there is none; send at least one")
        if len(self.tools) > MAX_TOOLS:
            raise bad_field("tools", f"there are over {MAX_TOOLS}; offer fewer")
        if len({tool["function"]["name"] for tool in self.tools}) < len(self.tools):
            raise bad_field("tools", "two have the same name; rename one")

    @property
    def begun(self) -> str | None:
        """The start of the reply, if the last message is one to continue."""
        last = self.messages[-1]
        return last["content"] if last["role"] == "assistant" and "tool_calls" not in last else None


def function_tool(name: str, description: str, parameters: Schema, strict: bool | None) -> Tool:
    """A tool as templates take it."""
    function = {"name": name, "description": description, "parameters": parameters}
    return {
        "type": "function",
        "function": function | ({} if strict is None else {"strict": strict}),
    }


@dataclass
class Unreadable:
    """A part of a message that is neither text nor an inline image."""

    kind: str
    cure: str = "send text or an image"


Part = str | bytes | Unreadable  # the bytes are an image file's

_DATA_URL = re.compile(r"\s*data:[^,]{0,200};base64,", re.IGNORECASE)
# Claude Code opens its system prompt with this line, and some proxies drop its line break. It
# changes with every request, so that no prefix could be reused, and it says nothing to the model.
_BILLING = re.compile(r"\A\s*x-anthropic-billing-header:(?:.*?;(?= ?[A-Z])|.*)\s*")


def image_at(url: str, kind: str) -> Part:
    """The server never fetches a URL, or opens a file, that a client names."""
    if opening := _DATA_URL.match(url):
        return image_in(url[opening.end() :], kind)
    return Unreadable(kind, "send the image itself in base64, since no URL or file is opened")


def image_in(encoded: str, kind: str) -> Part:
    """Either alphabet of base64 will do, with or without line breaks and padding."""
    try:
        return base64.b64decode(f"{encoded}==", "-_")
    except ValueError:
        return Unreadable(kind, "its base64 is damaged, so encode the image again")


class Conversation:
    """Collects messages as templates take them.

    A client sends its history again with every turn, so a flaw in it must not be refused.
    """

    def __init__(self, field_name: str) -> None:
        self._field_name = field_name
        self._messages: list[Message] = []
        self._unanswered: list[Unreadable] = []  # since the last reply

    def add(self, role: str, parts: list[Part], **others: str | None) -> None:
        if role in ("system", "developer"):
            parts = [_BILLING.sub("", part) if isinstance(part, str) else part for part in parts]
            parts = [part for part in parts if part != ""]
        if role not in ("user", "tool"):
            elsewhere = Unreadable("image", "put it in a user's message or a tool's result")
            parts = [elsewhere if isinstance(part, bytes) else part for part in parts]
        if role == "assistant":
            self._unanswered.clear()
        elif role != "tool":
            self._unanswered += [part for part in parts if isinstance(part, Unreadable)]
        message: Message = {"role": role.replace("developer", "system"), "content": _joined(parts)}
        if images := [part for part in parts if isinstance(part, bytes)]:
            message["images"] = images
        self._messages.append(message | {k: v for k, v in others.items() if v is not None})

    def add_to_reply(self, key: str, text: str) -> None:
        """Adds to the `content` or the `reasoning_content` of the assistant's open message."""
        reply = self._reply()
        reply[key] = _joined([each for each in (reply.get(key), text) if each])

    def add_call(self, call_id: str | None, name: str, arguments: Any) -> None:
        if isinstance(arguments, str):
            with suppress(ValueError):
                arguments = parse_json(arguments.strip().encode() or b"null")
        if not isinstance(arguments, dict):
            arguments = {} if arguments is None else {"arguments": arguments}
        call = {"type": "function", "function": {"name": name, "arguments": arguments}}
        # Some templates only ask whether the key is there, so it is never an empty list.
        self._reply().setdefault("tool_calls", []).append(
            ({"id": call_id} if call_id else {}) | call
        )

    def messages(self) -> list[Message]:
        if self._unanswered:
            part = self._unanswered[0]
            cause = f"a part of type {part.kind[:100]!r} cannot be read"
            raise bad_field(self._field_name, f"{cause}; {part.cure}")
        return self._messages

    def _reply(self) -> Message:
        if not self._messages or self._messages[-1]["role"] != "assistant":
            self.add("assistant", [])
        return self._messages[-1]


def _joined(parts: list[Part]) -> str:
    """Texts go on lines of their own. As in the templates, nothing parts them from an image."""
    pieces = []
    for is_image, run in groupby(parts, lambda part: isinstance(part, bytes)):
        pieces.append(("" if is_image else "\n").join(map(_as_text, run)))
    return "".join(pieces)


def _as_text(part: Part) -> str:
    if isinstance(part, Unreadable):
        return LEFT_OUT.format(part.kind)
    return part if isinstance(part, str) else IMAGE_MARK
