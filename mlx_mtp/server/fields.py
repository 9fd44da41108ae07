"""The fields of a request. Those that are not named here are ignored."""

import math
from typing import Annotated, Any, Literal, TypeVar

from pydantic import (
    AfterValidator,
    AliasChoices,
    BaseModel,
    BeforeValidator,
    Field,
    ValidationError,
    model_validator,
)

from ..presets.unsupported import SAMPLERS_OFF, is_usual_order
from .failures import Failure, bad_field
from .guard import parse_json

MAX_STOPS, MAX_STOP_LENGTH, MAX_TOP_LOGPROBS, MAX_TOOLS = 64, 1024, 20, 1024
MAX_BIASES = 2**18

_EMPTY: tuple[Any, ...] = ("", [], {})
# What would change the answer and cannot be honoured, with the values that change nothing.
_UNSUPPORTED: dict[str, tuple[Any, ...]] = {
    # OpenAI's
    **dict.fromkeys(("n", "best_of"), (1,)),
    **dict.fromkeys(("audio", "web_search_options"), ()),
    "echo": (False,),
    "suffix": ("",),
    "functions": ([],),
    "function_call": ("auto", "none"),
    "modalities": (["text"],),
    "verbosity": ("medium",),
    # llama.cpp's
    **{name.replace("-", "_"): off for name, off in SAMPLERS_OFF.items()},
    **dict.fromkeys(("n_cmpl", "typ_p", "tfs_z"), (1,)),
    "n_indent": (0,),
    "t_max_predict_ms": (-1, 0),
    "min_keep": (0, 1),
    "grammar": ("",),
    "lora": ([],),
    # vLLM's, SGLang's, mlx-lm's, Ollama's and OpenRouter's
    **dict.fromkeys(("guided_choice", "guided_regex", "guided_grammar", "regex", "ebnf"), _EMPTY),
    **dict.fromkeys(("structured_outputs", "structural_tag", "format", "options"), _EMPTY),
    **dict.fromkeys(("bad_words", "allowed_token_ids", "stop_token_ids", "stop_regex"), _EMPTY),
    **dict.fromkeys(("logits_processors", "custom_logit_processor", "prompt_embeds"), _EMPTY),
    **dict.fromkeys(
        ("adapters", "lora_path", "chat_template", "documents", "role_mapping"), _EMPTY
    ),
    **dict.fromkeys(("min_tokens", "min_new_tokens", "no_repeat_ngram_size", "top_a"), (0,)),
    **dict.fromkeys(("use_beam_search", "include_stop_str_in_output", "no_stop_trim"), (False,)),
    **dict.fromkeys(("truncate_prompt_tokens", "max_new_tokens", "thinking_budget"), ()),
}


def _at_most(high: float) -> AfterValidator:
    """For a value that means the same however far it is beyond `high`."""
    return AfterValidator(lambda value: min(value, high))


def _usual_order(samplers: str | list[str]) -> str | list[str]:
    if not is_usual_order(samplers):
        raise ValueError("the samplers cannot be reordered or dropped; leave it out")
    return samplers


def _parsed(given: Any) -> Any:
    return parse_json(given.encode()) if isinstance(given, str) else given


def _as_stops(given: Any) -> Any:
    given = [given] if isinstance(given, str) else given
    return [stop for stop in given if stop not in (None, "")] if isinstance(given, list) else given


def _as_pairs(given: Any) -> Any:
    """OpenAI's mapping, in llama.cpp's form. A token is an id, or text to be tokenised."""
    if not isinstance(given, dict):
        return given
    return [(int(key) if key.isdecimal() else key, bias) for key, bias in given.items()]


Count = Annotated[int, Field(ge=-1), _at_most(2**31 - 1)]
Window = Annotated[Count, Field(ge=0)]
Share = Annotated[float, Field(ge=0, le=1)]
Top = Annotated[int, Field(ge=0, le=MAX_TOP_LOGPROBS)]
Penalty = Annotated[float, Field(ge=-1e4, le=1e4)]
Stop = Annotated[str, Field(max_length=MAX_STOP_LENGTH)]
_false_bans = BeforeValidator(lambda bias: -math.inf if bias is False else bias)
Bias = tuple[int | str, Annotated[float, _at_most(1e4), _false_bans]]


class Fields(BaseModel):
    @model_validator(mode="before")
    @classmethod
    def _without_nulls(cls, given: Any) -> Any:
        if not isinstance(given, dict):
            raise ValueError("it must be a JSON object")
        return {name: value for name, value in given.items() if value is not None}


class StreamOptions(Fields):
    include_usage: bool = False


class JsonSchema(Fields):
    given: dict[str, Any] | None = Field(None, alias="schema")


class ResponseFormat(JsonSchema):
    type: Literal["text", "json_object", "json_schema"] = "text"
    json_schema: JsonSchema | None = None


class Common(Fields):
    model: str | None = None
    stream: bool = False
    stream_options: StreamOptions = StreamOptions()
    max_tokens: Count | None = None
    max_completion_tokens: Count | None = None
    n_predict: Count | None = None
    stop: Annotated[list[Stop], Field(max_length=MAX_STOPS), BeforeValidator(_as_stops)] = []
    seed: Annotated[int, Field(ge=-(2**63), lt=2**64)] = -1
    temperature: Annotated[float, Field(ge=0, le=1e4)] | None = None
    top_p: Share | None = None
    top_k: Count | None = None
    min_p: Share | None = None
    xtc_probability: Share | None = None
    xtc_threshold: Share | None = None
    presence_penalty: Penalty | None = None
    frequency_penalty: Penalty | None = None
    repetition_penalty: Penalty | None = None
    repeat_penalty: Penalty | None = None
    repeat_last_n: Count | None = None
    repetition_context_size: Window | None = None
    presence_context_size: Window | None = None
    frequency_context_size: Window | None = None
    samplers: Annotated[str | list[str], AfterValidator(_usual_order)] | None = None
    logit_bias: Annotated[list[Bias], Field(max_length=MAX_BIASES), BeforeValidator(_as_pairs)] = []
    ignore_eos: bool = False
    cache_prompt: bool = True
    response_format: ResponseFormat = ResponseFormat(schema=None)
    json_schema: dict[str, Any] | None = None
    guided_json: Annotated[dict[str, Any], BeforeValidator(_parsed)] | None = None


class Thinking(Fields):
    """The object that OpenRouter calls `reasoning`, and that DeepSeek and GLM call `thinking`."""

    enabled: bool | None = None
    type: Literal["enabled", "adaptive", "disabled"] | None = None
    effort: str | None = None
    budget: Literal[-1] = Field(
        default=-1, validation_alias=AliasChoices("max_tokens", "budget_tokens")
    )

    @property
    def template_kwargs(self) -> dict[str, Any]:
        if self.enabled is False or self.type == "disabled" or self.effort == "none":
            return {"enable_thinking": False}
        on = {"enable_thinking": True} if self.enabled or self.type else {}
        return on | ({"reasoning_effort": self.effort} if self.effort else {})


class TextFields(Common):
    prompt: Any
    add_special_tokens: bool = True
    logprobs: Top | None = None


Kind = TypeVar("Kind", bound=Fields)


def read_fields(kind: type[Kind], body: bytes) -> Kind:
    try:
        given = parse_json(body)
    except ValueError as error:
        cure = "send UTF-8 JSON, nested at most 200 deep"
        raise Failure(400, f"the body cannot be read ({error}); {cure}") from None
    try:
        fields = kind.model_validate(given)
    except ValidationError as error:
        first = error.errors(include_input=False)[0]
        name = ".".join(map(str, first["loc"]))[:200] or "body"
        raise bad_field(name, first["msg"].removeprefix("Value error, ")) from None
    for name, harmless in _UNSUPPORTED.items():
        if given.get(name) not in (None, *harmless):
            raise bad_field(name, "this value is not supported; leave it out")
    return fields
