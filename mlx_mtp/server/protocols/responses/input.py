"""Reads a request's items and tools."""

from collections.abc import Iterator
from typing import Annotated, Any, ClassVar, Literal, NamedTuple

from pydantic import BeforeValidator, Field

from ....chat import Tool
from ...failures import bad_field
from ...fields import (
    MAX_MESSAGES,
    ChatParameters,
    Fields,
    Name,
    ResponseFormat,
    Top,
    Unsupported,
    validated,
)
from ...parameters import format_schema, request_schema
from ...request import ChatRequest, Conversation, ToolChoice
from ..base import Json, log_left_out, unpack_reasoning
from ..openai_types import ContentPart, CustomTool, FunctionTool, Parts, read_parts

# Other items are the calls of hosted tools, which are left out as the tools are.
_UNSUPPORTED_ITEMS = ("compaction", "compaction_trigger", "configuration_update")


def _as_items(given: Any) -> Any:
    return [{"role": "user", "content": given}] if isinstance(given, str) else given


def _text(parts: list[ContentPart]) -> str:
    return "\n".join(part for part in read_parts(parts) if isinstance(part, str))


class _Message(Fields):
    role: Literal["user", "assistant", "system", "developer"]
    content: Parts = Field([])


class _Reasoning(Fields):
    content: Parts = Field([])
    summary: Parts = Field([])
    encrypted_content: str = ""


class _Call(Fields):
    call_id: str | None = None
    namespace: str | None = None
    name: str = ""
    arguments: Any = None
    input: str = ""
    output: Parts = Field([])


class _Namespace(Fields):
    name: Name
    description: str = ""
    tools: list[Json]


class _Text(Fields):
    format: ResponseFormat = ResponseFormat(schema=None)
    verbosity: Literal["medium"] = "medium"


class ResponsesFields(ChatParameters):
    input: Annotated[list[Json], Field(max_length=MAX_MESSAGES), BeforeValidator(_as_items)] = (
        Field([])
    )
    instructions: str | None = None
    tools: list[Json] = Field([])
    tool_choice: Any = "auto"
    parallel_tool_calls: bool | None = None
    text: _Text = _Text()
    include: list[str] = Field([])
    top_logprobs: Top | None = None
    previous_response_id: str | None = None
    store: bool = True
    metadata: Json = Field({})

    unsupported: ClassVar[Unsupported] = ChatParameters.unsupported | {
        "background": (False,),
        **dict.fromkeys(("conversation", "prompt"), ()),
    }


class Offered(NamedTuple):
    tool: Tool  # as the model sees it, with its namespace in its name
    name: str
    namespace: str | None
    custom: bool


def read_request(
    fields: ResponsesFields, items: list[Json]
) -> tuple[ChatRequest, dict[str, Offered]]:
    """Also returns the tools, by the names that the model calls them."""
    conversation, tools = Conversation("input"), [*fields.tools]
    if fields.instructions:
        conversation.add("system", [fields.instructions])
    for index, item in enumerate(items):
        if item.get("type") == "additional_tools":
            tools += validated(_Namespace, item | {"name": "added"}, f"input.{index}").tools
        else:
            _add_item(conversation, item, f"input.{index}")
    hosted: list[str] = []
    offered = [*_offered(tools, None, hosted)]
    log_left_out(hosted)
    if fields.text.format.type == "json_schema" and fields.text.format.given is None:
        raise bad_field("text.format", "its schema is missing; put it in schema")
    wants_logprobs = "message.output_text.logprobs" in fields.include or fields.top_logprobs
    request = ChatRequest(
        fields,
        conversation.messages(),
        [each.tool for each in offered],
        _tool_choice(fields.tool_choice, fields.parallel_tool_calls, offered),
        request_schema(fields, format_schema(fields.text.format)),
        fields.template_kwargs,
        fields.thinking_budget,
        (fields.top_logprobs or 0) if wants_logprobs else None,
    )
    return request, {_flat(each.namespace, each.name): each for each in offered}


def _add_item(conversation: Conversation, item: Json, where: str) -> None:
    kind = item.get("type") or "message"
    if kind == "message":
        message = validated(_Message, item, where)
        if message.role == "assistant":
            conversation.add_to_reply("content", _text(message.content))
        else:
            conversation.add(message.role, read_parts(message.content))
    elif kind == "reasoning":
        given = validated(_Reasoning, item, where)
        text = _text(given.content) or unpack_reasoning(given.encrypted_content)
        conversation.add_to_reply("reasoning_content", text or _text(given.summary))
    elif kind in ("function_call", "custom_tool_call"):
        call = validated(_Call, item, where)
        arguments = call.arguments if kind == "function_call" else {"input": call.input}
        conversation.add_call(call.call_id, _flat(call.namespace, call.name), arguments)
    elif kind in ("function_call_output", "custom_tool_call_output"):
        call = validated(_Call, item, where)
        conversation.add("tool", read_parts(call.output), tool_call_id=call.call_id)
    elif kind in _UNSUPPORTED_ITEMS:
        raise bad_field(where, f"an item of type {kind!r} is not supported; send the messages")
    else:
        log_left_out([str(kind)])


def _flat(namespace: str | None, name: str) -> str:
    return f"{namespace}__{name}" if namespace else name


def _offered(tools: list[Json], within: _Namespace | None, hosted: list[str]) -> Iterator[Offered]:
    namespace = within.name if within else None
    about = within.description if within else ""
    for index, given in enumerate(tools):
        kind, where = given.get("type", "function"), f"tools.{namespace or index}"
        if kind == "namespace" and not within:
            inner = validated(_Namespace, given, where)
            yield from _offered(inner.tools, inner, hosted)
            continue
        if kind == "custom":
            custom = validated(CustomTool, given, where)
            name, tool = custom.name, custom.as_function(_flat(namespace, custom.name))
        elif kind == "function":
            own = validated(FunctionTool, given, where)
            name, tool = own.name, own.as_function(_flat(namespace, own.name))
        else:
            hosted.append(str(kind))
            continue
        if about:  # a template has no place for it but the first of the namespace's tools
            function = tool["function"]
            function["description"], about = f"{about}\n\n{function['description']}".strip(), ""
        yield Offered(tool, name, namespace, kind == "custom")


def _tool_choice(choice: Any, parallel: bool | None, offered: list[Offered]) -> ToolChoice:
    def names(reference: Any) -> list[str]:
        match reference:
            case {"type": "namespace", "name": str(name)}:
                found = [each for each in offered if each.namespace == name]
            case {"type": "function" | "custom", "name": str(name)}:
                namespace = reference.get("namespace")
                found = [e for e in offered if e.name == name and namespace in (None, e.namespace)]
            case _:
                return []
        return [_flat(each.namespace, each.name) for each in found] or [name]

    match choice:
        case "auto" | "required":
            return ToolChoice(None, choice == "required", parallel)
        case "none":
            return ToolChoice([])
        case {"type": "allowed_tools", "mode": "auto" | "required" as mode, "tools": list(tools)}:
            return ToolChoice(
                [n for each in tools for n in names(each)], mode == "required", parallel
            )
    if not names(choice):
        cure = 'use "auto", "none", "required", allowed_tools, a function or a custom tool'
        raise bad_field("tool_choice", f"it names no tool that this server can offer; {cure}")
    return ToolChoice(names(choice), required=True, parallel=False)
