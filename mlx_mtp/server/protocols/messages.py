"""Anthropic's Messages: `POST /v1/messages` and `/v1/messages/count_tokens`."""

import json
from contextlib import suppress
from typing import Annotated, Any, ClassVar, Literal

from pydantic import BeforeValidator, Field
from pydantic_core import from_json

from ...chat import Arguments, CallEnd, CallStart, Event, Reasoning, Text, Tool
from ..failures import Failure, bad_field
from ..fields import (
    MAX_MESSAGES,
    ChatParameters,
    Fields,
    JsonSchema,
    Thinking,
    ToolSchema,
    Unsupported,
    read_fields,
)
from ..output import Ending, Output
from ..parameters import request_schema
from ..planner import Plan
from ..request import (
    ChatRequest,
    Conversation,
    Part,
    ToolChoice,
    Unreadable,
    function_tool,
    image_at,
    image_in,
)
from .base import Json, Protocol, log_left_out, new_id, pack_reasoning, unpack_reasoning

_STOP_REASONS = {"stop": "end_turn", "length": "max_tokens", "tool_calls": "tool_use"}
_ERRORS = {
    401: "authentication_error",
    403: "permission_error",
    404: "not_found_error",
    413: "request_too_large",
    429: "rate_limit_error",
    500: "api_error",
    503: "overloaded_error",
}


def _as_blocks(content: Any) -> Any:
    if isinstance(content, str):
        return [{"type": "text", "text": content}]
    return [content] if isinstance(content, dict) else content


Blocks = Annotated[list["_Block"], BeforeValidator(_as_blocks)]


class _Block(Fields):
    """Any kind of content block, or the source of a document or an image."""

    type: str
    text: str = ""
    thinking: str = ""
    signature: str = ""
    id: str | None = None
    name: str = ""
    input: Any = None
    tool_use_id: str | None = None
    is_error: bool = False
    content: Blocks = Field([])
    source: "_Block | str" = ""
    title: str = ""
    context: str = ""
    data: str = ""
    url: str = ""
    tool_name: str = ""

    @property
    def parts(self) -> list[Part]:
        source = self.source
        heading: list[Part] = [text for text in (self.title, self.context) if text]
        if self.type == "text" or self.text:
            return [self.text]
        if self.type == "tool_reference":
            return [self.tool_name]
        if self.type == "image" and isinstance(source, _Block):
            inline = source.type == "base64"
            return [image_in(source.data, "image") if inline else image_at(source.url, "image")]
        if self.type == "search_result" and isinstance(source, str):
            return [*heading, source, *_parts(self.content)]
        if (
            self.type == "document"
            and isinstance(source, _Block)
            and source.type in ("text", "content")
        ):
            return [*heading, *(_parts(source.content) or [source.data])]
        return [Unreadable(self.type)]


def _parts(blocks: list[_Block]) -> list[Part]:
    return [part for block in blocks for part in block.parts]


class _Message(Fields):
    role: Literal["user", "assistant", "system"]
    content: Blocks = Field([])

    def add_to(self, conversation: Conversation) -> None:
        if self.role == "assistant":
            conversation.add_to_reply("content", "")
            for block in self.content:  # those of hosted tools are left out, as the tools are
                if block.type == "text":
                    conversation.add_to_reply("content", block.text)
                elif block.type == "compaction":  # it stands for all that came before
                    conversation.add_to_reply("content", "".join(b.text for b in block.content))
                elif block.type == "thinking":
                    reasoning = block.thinking or unpack_reasoning(block.signature)
                    conversation.add_to_reply("reasoning_content", reasoning)
                elif block.type == "tool_use":
                    conversation.add_call(block.id, block.name, block.input)
            return
        others = [block for block in self.content if block.type != "tool_result"]
        for block in self.content:
            if block.type == "tool_result":
                parts = ["The call failed."] * block.is_error + _parts(block.content)
                conversation.add("tool", parts, tool_call_id=block.tool_use_id)
        if others or not self.content:
            conversation.add(self.role, _parts(others))


class _Tool(Fields):
    type: str = "custom"  # any other has a schema that only Anthropic's models know
    name: str = ""  # a hosted toolset has none
    description: str = ""
    input_schema: ToolSchema
    input_examples: list[Any] = Field([])
    strict: bool | None = None

    @property
    def tool(self) -> Tool:
        if not self.name:
            raise bad_field("tools", "one has no name; give it one")
        examples = (f"\nExample: {json.dumps(e, ensure_ascii=False)}" for e in self.input_examples)
        description = self.description + "".join(examples)
        return function_tool(self.name, description, self.input_schema, self.strict)


class _ToolChoice(Fields):
    type: Literal["auto", "any", "tool", "none"] = "auto"
    name: str = ""
    disable_parallel_tool_use: bool | None = None

    @property
    def choice(self) -> ToolChoice:
        if self.type == "tool":
            return ToolChoice([self.name], required=True, parallel=False)
        single = self.disable_parallel_tool_use
        names: list[str] | None = [] if self.type == "none" else None
        return ToolChoice(names, self.type == "any", None if single is None else not single)


class _OutputConfig(Fields):
    effort: str | None = None
    format: JsonSchema | None = None


class MessagesFields(ChatParameters):
    messages: Annotated[list[_Message], Field(max_length=MAX_MESSAGES)]
    system: Blocks = Field([])
    tools: list[_Tool] = Field([])
    tool_choice: _ToolChoice = _ToolChoice()
    output_config: _OutputConfig = _OutputConfig()
    output_format: JsonSchema | None = None  # where the beta had it

    unsupported: ClassVar[Unsupported] = ChatParameters.unsupported | {
        "mcp_servers": ([],),
        "container": (),
    }


class Messages(Protocol):
    def __init__(self, body: bytes) -> None:
        fields, conversation = read_fields(MessagesFields, body), Conversation("messages")
        if not fields.messages:
            raise bad_field("messages", "there is none; send at least one")
        for block in fields.system:
            conversation.add("system", block.parts)
        for message in fields.messages:
            message.add_to(conversation)
        log_left_out([tool.type for tool in fields.tools if tool.type != "custom"])
        output = fields.output_config.format or fields.output_format
        request = ChatRequest(
            fields,
            conversation.messages(),
            [tool.tool for tool in fields.tools if tool.type == "custom"],
            fields.tool_choice.choice,
            request_schema(fields, (output.given or {}) if output else None),
            Thinking(effort=fields.output_config.effort).template_kwargs | fields.template_kwargs,
            fields.thinking_budget,
            # In this protocol, a model thinks only when it is asked to.
            template_defaults={"enable_thinking": False},
        )
        super().__init__(request)
        self._hides_thinking = fields.reasoning.display == "omitted"
        self._blocks: list[Json] = []
        self._open: Json | None = None
        self._written = ""  # the text, the reasoning or the arguments of the open block

    @staticmethod
    def error_body(failure: Failure) -> Json:
        # Anthropic's clients know these words, and answer them by compacting the conversation.
        words = "prompt is too long: " if failure.code == "context_length_exceeded" else ""
        kind = _ERRORS.get(failure.status, "invalid_request_error")
        return {"type": "error", "error": {"type": kind, "message": f"{words}{failure}"}}

    def keep_alive(self) -> None:
        self.send({"type": "ping"})

    def begin(self, plans: list[Plan]) -> None:
        self._message = {
            "id": new_id("msg_"),
            "type": "message",
            "role": "assistant",
            "model": plans[0].model,
            "content": self._blocks,
            "stop_reason": None,
            "stop_sequence": None,
            "usage": {"input_tokens": len(plans[0].prompt.ids), "output_tokens": 0},
        }
        self.send({"type": "message_start", "message": self._message})

    def add(self, output: Output) -> None:
        for event in output.events:
            self._add_event(event)
        if output.ending:
            self._close()
            self._end(output.ending)

    def whole(self) -> Json:
        return self._message

    def _add_event(self, event: Event) -> None:
        match event:
            case Reasoning(text):
                self._continue({"type": "thinking", "thinking": "", "signature": ""}, text)
                if not self._hides_thinking:
                    self._delta("thinking_delta", thinking=text)
            case Text(text):
                self._continue({"type": "text", "text": ""}, text)
                self._delta("text_delta", text=text)
            case CallStart(name):
                self._continue(
                    {"type": "tool_use", "id": new_id("toolu_"), "name": name, "input": {}}, ""
                )
            case Arguments(text):
                self._written += text
                self._delta("input_json_delta", partial_json=text)
            case CallEnd():
                self._close()

    def _continue(self, block: Json, text: str) -> None:
        """Adds text to the open block, or to this one if that is of another kind."""
        if not self._open or self._open["type"] != block["type"]:
            self._close()
            self.send(
                {"type": "content_block_start", "index": len(self._blocks), "content_block": block}
            )
            self._open = block
        self._written += text

    def _delta(self, kind: str, **fields: str) -> None:
        delta = {"type": kind} | fields
        self.send({"type": "content_block_delta", "index": len(self._blocks), "delta": delta})

    def _close(self) -> None:
        if not (block := self._open):
            return
        if block["type"] == "text":
            block["text"] = self._written
        elif block["type"] == "thinking":
            shown, hidden = ("", self._written) if self._hides_thinking else (self._written, "")
            block |= {"thinking": shown, "signature": pack_reasoning(hidden)}
            self._delta("signature_delta", signature=block["signature"])
        else:
            with suppress(ValueError):  # of an incomplete call, what a client's accumulator keeps
                block["input"] = from_json(self._written, allow_partial=True)
        self.send({"type": "content_block_stop", "index": len(self._blocks)})
        self._blocks.append(block)
        self._open, self._written = None, ""

    def _end(self, ending: Ending) -> None:
        stopped = ending.reason == "stop" and ending.stop is not None
        delta = {
            "stop_reason": "stop_sequence" if stopped else _STOP_REASONS[ending.reason],
            "stop_sequence": ending.stop if stopped else None,
        }
        usage = {
            "input_tokens": ending.prompt_tokens - ending.cached_tokens,
            "cache_read_input_tokens": ending.cached_tokens,
            "cache_creation_input_tokens": 0,
            "output_tokens": ending.output_tokens,
        }
        self._message |= delta | {"usage": usage}
        self.send({"type": "message_delta", "delta": delta, "usage": usage})
        self.send({"type": "message_stop"})
