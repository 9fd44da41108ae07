"""The fields of a request. Those that are not named here are ignored."""

import math
from typing import Annotated, Any, Literal, TypeVar

from pydantic import (
    AfterValidator,
    BaseModel,
    BeforeValidator,
    Field,
    ValidationError,
    model_validator,
)

from .failures import Failure, bad_field
from .guard import parse_json

MAX_STOPS, MAX_STOP_LENGTH, MAX_TOP_LOGPROBS, MAX_TOOLS = 64, 1024, 20, 1024
MAX_BIASES = 2**18

# What would change the answer and cannot be honoured, with the values that change nothing.
_UNSUPPORTED: dict[str, tuple[Any, ...]] = {
    **dict.fromkeys(("n", "n_cmpl", "best_of", "typical_p", "typ_p"), (1,)),
    **dict.fromkeys(("echo", "mirostat", "dry_multiplier", "dynatemp_range", "n_indent"), (0,)),
    **dict.fromkeys(("top_n_sigma", "t_max_predict_ms"), (-1, 0)),
    **dict.fromkeys(("suffix", "grammar"), ("",)),
    **dict.fromkeys(("functions", "lora"), ([],)),
    **dict.fromkeys(("audio", "web_search_options"), ()),
    "adaptive_target": (-1,),
    "function_call": ("auto", "none"),
    "min_keep": (0, 1),
    "modalities": (["text"],),
}


def _clamped(low: float, high: float) -> AfterValidator:
    """As llama.cpp does with sampling's settings."""
    return AfterValidator(lambda value: min(max(value, low), high))


def _as_stops(given: Any) -> Any:
    given = [given] if isinstance(given, str) else given
    return [stop for stop in given if stop not in (None, "")] if isinstance(given, list) else given


def _as_pairs(given: Any) -> Any:
    """OpenAI's mapping, in llama.cpp's form. A token is an id, or text to be tokenised."""
    if not isinstance(given, dict):
        return given
    return [(int(key) if key.isdecimal() else key, bias) for key, bias in given.items()]


Count = Annotated[int, Field(ge=-1), _clamped(-1, 2**31 - 1)]
Share = Annotated[float, _clamped(0, 1)]
Top = Annotated[int, Field(ge=0, le=MAX_TOP_LOGPROBS)]
Penalty = Annotated[float, Field(ge=-1e4, le=1e4)]
Stop = Annotated[str, Field(max_length=MAX_STOP_LENGTH)]
_false_bans = BeforeValidator(lambda bias: -math.inf if bias is False else bias)
Bias = tuple[int | str, Annotated[float, _clamped(-math.inf, 1e4), _false_bans]]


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
    temperature: Annotated[float, _clamped(0, 1e4)] | None = None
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
    logit_bias: Annotated[list[Bias], Field(max_length=MAX_BIASES), BeforeValidator(_as_pairs)] = []
    ignore_eos: bool = False
    cache_prompt: bool = True
    response_format: ResponseFormat = ResponseFormat(schema=None)
    json_schema: dict[str, Any] | None = None


class TextFields(Common):
    prompt: Any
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
