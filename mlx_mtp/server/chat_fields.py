"""The fields of a chat request, and its messages as templates take them."""

from contextlib import suppress
from typing import Annotated, Any, Literal

from pydantic import AliasChoices, BeforeValidator, Field, field_validator

from ..chat import Message
from .fields import MAX_TOOLS, Common, Fields, Thinking, Top
from .guard import parse_json


def _text(content: Any) -> Any:
    """Joins a list of parts."""
    if not isinstance(content, list):
        return content
    texts = []
    for part in content:
        kind = part.get("type") if isinstance(part, dict) else type(part).__name__
        if kind not in ("text", "refusal"):
            raise ValueError(f"a part of type {kind!r} is not supported; send only text")
        if not isinstance(part.get(kind), str):
            raise ValueError(f"a part lacks its text; put it in {kind!r}")
        texts.append(part[kind])
    return "\n".join(texts)


def _arguments(given: Any) -> Any:
    """A call that the model got wrong comes back with every later turn, so it must pass."""
    if isinstance(given, str):
        with suppress(ValueError):
            given = parse_json(given.strip().encode() or b"null")
    return given if isinstance(given, dict) else {} if given is None else {"arguments": given}


class Invocation(Fields):
    name: str = ""
    arguments: Annotated[dict[str, Any], BeforeValidator(_arguments)] = Field({})


class ToolCall(Fields):
    id: str | None = None
    type: Literal["function"] = "function"
    function: Invocation


class Turn(Fields):
    role: Literal["system", "developer", "user", "assistant", "tool"]
    content: Annotated[str, BeforeValidator(_text)] = ""
    name: str | None = None
    reasoning_content: str | None = None
    reasoning: str | None = None
    tool_calls: list[ToolCall] = Field([])
    tool_call_id: str | None = None

    @property
    def message(self) -> Message:
        message = self.model_dump(exclude_none=True)
        if not self.tool_calls:  # some templates only ask whether the key is there
            del message["tool_calls"]
        if "reasoning" in message:
            message.setdefault("reasoning_content", message.pop("reasoning"))
        return message | {"role": self.role.replace("developer", "system")}


class Function(Fields):
    name: Annotated[str, Field(min_length=1)]
    description: str = ""
    parameters: dict[str, Any] = Field({"type": "object", "properties": {}})
    strict: bool | None = None

    @field_validator("parameters")
    @classmethod
    def _describes_an_object(cls, schema: dict[str, Any]) -> dict[str, Any]:
        # Clients in Go write an empty mapping or list as null.
        schema = {key: value for key, value in schema.items() if value is not None}
        properties, required = schema.get("properties", {}), schema.get("required", [])
        if not (isinstance(properties, dict) and isinstance(required, list)):
            raise ValueError("'properties' must be an object, and 'required' a list")
        return schema


class ToolFields(Fields):
    type: Literal["function"] = "function"
    function: Function


class ChatFields(Common):
    messages: Annotated[list[Turn], Field(min_length=1)]
    tools: Annotated[list[ToolFields], Field(max_length=MAX_TOOLS)] = Field([])
    tool_choice: Any = "auto"
    parallel_tool_calls: bool | None = None
    chat_template_kwargs: dict[str, Any] = Field({})
    reasoning_effort: str | None = None
    enable_thinking: bool | None = Field(
        None, validation_alias=AliasChoices("enable_thinking", "think")
    )
    reasoning: Thinking = Field(Thinking(), validation_alias=AliasChoices("reasoning", "thinking"))
    thinking_budget_tokens: Literal[-1, 0] = Field(
        -1, validation_alias=AliasChoices("thinking_budget_tokens", "reasoning_budget_tokens")
    )
    add_generation_prompt: bool = True
    logprobs: bool = False
    top_logprobs: Top = 0

    @field_validator("tool_choice")
    @classmethod
    def _known_choice(cls, choice: Any) -> Any:
        match choice:
            case "auto" | "none" | "required" | {"type": "function", "function": {"name": str()}}:
                return choice
        named = '{"type": "function", "function": {"name": ...}}'
        raise ValueError(f'use "auto", "none", "required" or {named}')

    @field_validator("chat_template_kwargs")
    @classmethod
    def _thinking_is_on_or_off(cls, kwargs: dict[str, Any]) -> dict[str, Any]:
        if isinstance(kwargs.get("enable_thinking"), str):  # to a template, "false" is true
            raise ValueError("enable_thinking is text; send true or false, without quotes")
        return kwargs

    @property
    def begun(self) -> str | None:
        """The start of the reply, if the last message is one to continue."""
        last = self.messages[-1]
        return last.content if last.role == "assistant" and not last.tool_calls else None

    @property
    def template_kwargs(self) -> dict[str, Any]:
        enabled = self.thinking_budget_tokens != 0 and self.enable_thinking
        own = Thinking(enabled=enabled, effort=self.reasoning_effort)
        return self.reasoning.template_kwargs | own.template_kwargs | self.chat_template_kwargs
