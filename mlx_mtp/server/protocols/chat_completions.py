"""OpenAI's Chat Completions, with llama.cpp's additions: `POST /v1/chat/completions`."""

from collections import defaultdict
from typing import Annotated, Any, ClassVar, Literal, Self

from pydantic import Field, model_validator

from ...chat import Arguments, CallEnd, CallStart, Reasoning, Text, Tool
from ..failures import bad_field
from ..fields import MAX_MESSAGES, ChatParameters, Fields, Top, read_fields
from ..output import Output
from ..parameters import request_schema
from ..planner import Plan
from ..request import ChatRequest, Conversation, ToolChoice
from .base import Json, new_id
from .choices import Choices, ChoicesFields
from .openai_types import CustomInput, CustomTool, FunctionTool, Parts, call_text, read_parts


class _Invocation(Fields):
    name: str = ""
    arguments: Any = None
    input: str = ""


class _Call(Fields):
    id: str | None = None
    function: _Invocation = _Invocation()
    custom: _Invocation | None = None


class _Message(Fields):
    role: Literal["system", "developer", "user", "assistant", "tool", "function"]
    content: Parts = Field([])
    name: str | None = None
    reasoning_content: str | None = None
    reasoning: str | None = None
    tool_calls: list[_Call] = Field([])
    tool_call_id: str | None = None
    function_call: _Invocation | None = None  # as calls were written before `tool_calls`
    refusal: str = ""

    def add_to(self, conversation: Conversation) -> None:
        conversation.add(
            self.role.replace("function", "tool"),
            read_parts(self.content) or [self.refusal],
            name=self.name,
            reasoning_content=self.reasoning
            if self.reasoning_content is None
            else self.reasoning_content,
            tool_call_id=self.tool_call_id,
        )
        calls = self.tool_calls or ([_Call(function=old)] if (old := self.function_call) else [])
        for call in calls if self.role == "assistant" else ():
            if call.custom:
                conversation.add_call(call.id, call.custom.name, {"input": call.custom.input})
            else:
                conversation.add_call(call.id, call.function.name, call.function.arguments)


class _Tool(Fields):
    type: Literal["function", "custom"] = "function"
    function: FunctionTool | None = None
    custom: CustomTool | None = None

    @model_validator(mode="after")
    def _is_described(self) -> Self:
        if getattr(self, self.type) is None:
            raise ValueError(f"it lacks its description; put it in {self.type!r}")
        return self

    @property
    def tool(self) -> Tool:
        given = getattr(self, self.type)
        return given.as_function(given.name)


class _Prediction(Fields):
    type: Literal["content"] = "content"
    content: Parts

    @model_validator(mode="after")
    def _is_text(self) -> Self:
        if any(part.text is None for part in self.content):
            raise ValueError("a part of its content is not text; leave that out")
        return self


class ChatFields(ChatParameters, ChoicesFields):
    messages: Annotated[list[_Message], Field(max_length=MAX_MESSAGES)]
    tools: list[_Tool] = Field([])
    tool_choice: Any = "auto"
    parallel_tool_calls: bool | None = None
    add_generation_prompt: bool = True
    logprobs: bool = False
    top_logprobs: Top = 0
    prediction: _Prediction = _Prediction(content=[])


def _tool_choice(choice: Any, parallel: bool | None) -> ToolChoice:
    match choice:
        case "auto" | "required":
            return ToolChoice(None, choice == "required", parallel)
        case "none":
            return ToolChoice([])
        case {"allowed_tools": {"mode": "auto" | "required" as mode, "tools": list(tools)}}:
            return ToolChoice([*map(_name, tools)], mode == "required", parallel)
    return ToolChoice([_name(choice)], required=True, parallel=False)


def _name(reference: Any) -> str:
    match reference:
        case {"function": {"name": str(name)}} | {"custom": {"name": str(name)}}:
            return name
    named = '{"type": "function", "function": {"name": ...}}'
    raise bad_field("tool_choice", f'use "auto", "none", "required", allowed_tools or {named}')


class _Choice:
    """The message of one choice so far."""

    def __init__(self) -> None:
        self.texts: dict[str, str] = defaultdict(str)
        self.calls: list[Json] = []
        self.custom: CustomInput | None = None  # of the open call
        self.logprobs: list[Json] = []


class ChatCompletions(Choices):
    id_prefix, whole_object, chunk_object = "chatcmpl-", "chat.completion", "chat.completion.chunk"
    no_text: ClassVar[Json] = {"delta": {}}

    def __init__(self, body: bytes) -> None:
        self.fields = fields = read_fields(ChatFields, body)
        conversation = Conversation("messages")
        for message in fields.messages:
            message.add_to(conversation)
        request = ChatRequest(
            fields,
            conversation.messages(),
            [tool.tool for tool in fields.tools],
            _tool_choice(fields.tool_choice, fields.parallel_tool_calls),
            request_schema(fields),
            fields.template_kwargs,
            fields.thinking_budget,
            fields.top_logprobs if fields.logprobs else None,
            fields.n,
            prediction="".join(part.text or "" for part in fields.prediction.content),
        )
        if request.begun is None and not fields.add_generation_prompt:
            raise bad_field("add_generation_prompt", "there is no reply to continue; leave it out")
        super().__init__(request)
        self._custom = {t.custom.name for t in fields.tools if t.custom and t.type == "custom"}

    def begin(self, plans: list[Plan]) -> None:
        super().begin(plans)
        self._choices: dict[int, _Choice] = {}

    def add_to_choice(self, output: Output) -> Json | None:
        if output.choice not in self._choices:
            self.send(self.chunk(output.choice, {"delta": {"role": "assistant", "content": ""}}))
            self._choices[output.choice] = _Choice()
        choice, delta = self._choices[output.choice], Json()
        for event in output.events:
            if isinstance(event, Reasoning | Text):
                # Clients of llama.cpp read the first name for reasoning, and mlx-lm's the second.
                names = ["reasoning_content", "reasoning"]
                for key in ["content"] if isinstance(event, Text) else names:
                    delta[key] = delta.get(key, "") + event.text
                    choice.texts[key] += event.text
            else:
                self._add_to_call(choice, event, delta.setdefault("tool_calls", []))
        if not delta.get("tool_calls"):
            delta.pop("tool_calls", None)
        if not output.logprobs:
            return {"delta": delta} if delta else None
        choice.logprobs.append(output.logprobs)
        return {"delta": delta, "logprobs": {"content": [output.logprobs]}}

    def whole_choice(self, index: int) -> Json:
        choice = self._choices[index]
        message: Json = {"role": "assistant", "content": None if choice.calls else ""}
        message |= choice.texts | ({"tool_calls": choice.calls} if choice.calls else {})
        logprobs = {"content": choice.logprobs} if choice.logprobs else None
        return {"message": message, "logprobs": logprobs}

    def _add_to_call(
        self, choice: _Choice, event: CallStart | Arguments | CallEnd, deltas: list[Json]
    ) -> None:
        if isinstance(event, CallStart):
            choice.custom = CustomInput() if event.name in self._custom else None
        kind, key = ("custom", "input") if choice.custom else ("function", "arguments")
        if isinstance(event, CallStart):
            call = {"id": new_id("call_"), "type": kind}
            deltas.append({"index": len(choice.calls), kind: {"name": event.name, key: ""}} | call)
            choice.calls.append(call | {kind: {"name": event.name, key: ""}})
        elif text := call_text(event, choice.custom):
            if not deltas:
                deltas.append({"index": len(choice.calls) - 1, kind: {key: ""}})
            deltas[-1][kind][key] += text
            choice.calls[-1][kind][key] += text
