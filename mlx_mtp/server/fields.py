"""The fields of a request. Those that are not named here are ignored."""

import math
import re
from codecs import BOM_UTF8
from typing import Annotated, Any, ClassVar, Literal, TypeVar

from pydantic import (
    AfterValidator,
    AliasChoices,
    BaseModel,
    BeforeValidator,
    Field,
    ValidationError,
    field_validator,
    model_validator,
)
from pydantic_core import from_json

from ..errors import MTPError
from ..options import OPTIONS, read_option
from ..presets.unsupported import SAMPLERS_OFF, USUAL_ORDER, sampler_names
from .failures import Failure, bad_field

MAX_STOPS, MAX_STOP_LENGTH, MAX_TOP_LOGPROBS, MAX_TOOLS = 64, 1024, 20, 1024
MAX_BIASES, MAX_MESSAGES, MAX_CHOICES = 2**18, 2**14, 128
MAX_FACTOR = 1e4  # of a temperature, a penalty or a bias. More might overflow the logits

_ESCAPES = re.compile(rb"(?i)\\(?:\\|ud[89ab]\w\w\\ud[c-f]\w\w|(ud[89a-f]\w\w))")

_EMPTY: tuple[Any, ...] = ("", [], {})
# What would change the answer and cannot be honoured, with the values that change nothing.
Unsupported = dict[str, tuple[Any, ...]]
_UNSUPPORTED: Unsupported = {
    # OpenAI's
    **dict.fromkeys(("n", "best_of"), (1,)),
    **dict.fromkeys(("audio", "web_search_options", "moderation"), ()),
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
    "draft_model": ("default_model",),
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


def _usual_order(samplers: str | list[str]) -> list[str]:
    names = sampler_names(samplers)
    if [name for name in names if name in USUAL_ORDER] != [n for n in USUAL_ORDER if n in names]:
        raise ValueError("the samplers cannot be reordered; leave it out")
    return names


def _parsed(given: Any) -> Any:
    return parse_json(given.encode()) if isinstance(given, str) else given


def _as_stops(given: Any) -> Any:
    given = [given] if isinstance(given, str) else given
    return [stop for stop in given if stop not in (None, "")] if isinstance(given, list) else given


def _object_schema(schema: dict[str, Any]) -> dict[str, Any]:
    # Clients in Go write an empty mapping or list as null.
    schema = {key: value for key, value in schema.items() if value is not None}
    properties, required = schema.get("properties", {}), schema.get("required", [])
    if not (isinstance(properties, dict) and isinstance(required, list)):
        raise ValueError("'properties' must be an object, and 'required' a list")
    return schema


def _as_pairs(given: Any) -> Any:
    """OpenAI's mapping, in llama.cpp's form. A token is an id, or text to be tokenised."""
    if not isinstance(given, dict):
        return given
    return [(int(key) if key.isdecimal() else key, bias) for key, bias in given.items()]


Count = Annotated[int, Field(ge=-1), _at_most(2**31 - 1)]
Top = Annotated[int, Field(ge=0, le=MAX_TOP_LOGPROBS)]
Stop = Annotated[str, Field(max_length=MAX_STOP_LENGTH)]
Stops = Annotated[list[Stop], Field(max_length=MAX_STOPS), BeforeValidator(_as_stops)]
Name = Annotated[str, Field(min_length=1)]
ToolSchema = Annotated[
    dict[str, Any],
    Field(default={"type": "object", "properties": {}}),
    AfterValidator(_object_schema),
]
_false_bans = BeforeValidator(lambda bias: -math.inf if bias is False else bias)
Bias = tuple[int | str, Annotated[float, _at_most(MAX_FACTOR), _false_bans]]


class Fields(BaseModel):
    unsupported: ClassVar[Unsupported] = {}

    @model_validator(mode="before")
    @classmethod
    def _without_nulls(cls, given: Any) -> Any:
        if not isinstance(given, dict):
            raise ValueError("it must be a JSON object")
        return cls.prepared({name: value for name, value in given.items() if value is not None})

    @classmethod
    def prepared(cls, given: dict[str, Any]) -> dict[str, Any]:
        return given


class JsonSchema(Fields):
    given: dict[str, Any] | None = Field(None, alias="schema")


class ResponseFormat(JsonSchema):
    type: Literal["text", "json_object", "json_schema"] = "text"
    json_schema: JsonSchema | None = None


class Parameters(Fields):
    """What every protocol takes, so that llama.cpp's additions work with each.

    Every declared option is a field too. Only those that have more forms here are listed.
    """

    unsupported: ClassVar[Unsupported] = _UNSUPPORTED

    model: str | None = None
    stream: bool = False
    stop: Stops = Field(
        [], validation_alias=AliasChoices(*OPTIONS["stop"].spellings(flags=False), "stop")
    )
    repeat_last_n: Count | None = None
    samplers: Annotated[str | list[str], AfterValidator(_usual_order)] | None = None
    logit_bias: Annotated[list[Bias], Field(max_length=MAX_BIASES), BeforeValidator(_as_pairs)] = []
    ignore_eos: bool = False
    cache_prompt: bool = True
    return_progress: bool = False
    timings_per_token: bool = False
    return_stats: bool = False
    response_format: ResponseFormat = ResponseFormat(schema=None)
    json_schema: dict[str, Any] | None = None
    guided_json: Annotated[dict[str, Any], BeforeValidator(_parsed)] | None = None
    generation: dict[str, Any]  # the other declared options that it sets, by our names

    @classmethod
    def prepared(cls, given: dict[str, Any]) -> dict[str, Any]:
        return given | {"generation": _read_options(given)}


# For each option that a request may set: its fields. The first that is there counts.
OPTION_FIELDS = {
    name: [*option.spellings(flags=False), name, *option.spellings(flags=False, llama=True)]
    for name, option in OPTIONS.items()
    if option.group != "cache" and name not in Parameters.model_fields
}


def _read_options(given: dict[str, Any]) -> dict[str, Any]:
    options = {}
    for name, spellings in OPTION_FIELDS.items():
        for field in reversed(spellings):
            outer, _, inner = field.partition(".")
            nested = given[outer] if inner and isinstance(given.get(outer), dict) else {}
            if (value := given.get(field, nested.get(inner))) is None:
                continue
            try:  # JSON has one type of number, so 40.0 is a whole one
                whole = isinstance(value, float) and value.is_integer()
                options[name] = value = read_option(name, field, int(value) if whole else value)
            except MTPError as error:
                raise Failure(400, str(error), param=field) from None
            if OPTIONS[name].kind.from_text is float and abs(value) > MAX_FACTOR:
                raise bad_field(field, f"it is beyond {MAX_FACTOR:g}; send a smaller number")
    return options


class TextParameters(Parameters):
    n_indent: Annotated[int, Field(ge=0), _at_most(2**16)] = 0
    t_max_predict_ms: Count = -1


class Thinking(Fields):
    """The object that OpenAI and OpenRouter call `reasoning`, and Anthropic `thinking`."""

    enabled: bool | None = None
    type: Literal["enabled", "adaptive", "between_tools", "disabled"] | None = None
    effort: str | None = None
    display: str | None = None
    budget: Count | None = Field(
        default=None, validation_alias=AliasChoices("max_tokens", "budget_tokens")
    )

    @property
    def template_kwargs(self) -> dict[str, Any]:
        if self.enabled is False or self.type == "disabled" or self.effort == "none":
            return {"enable_thinking": False}
        on = {"enable_thinking": True} if self.enabled or self.type else {}
        return on | ({"reasoning_effort": self.effort} if self.effort else {})


class ChatParameters(Parameters):
    chat_template_kwargs: dict[str, Any] = Field({})
    reasoning_effort: str | None = None
    enable_thinking: bool | None = Field(
        None, validation_alias=AliasChoices("enable_thinking", "think")
    )
    reasoning: Thinking = Field(Thinking(), validation_alias=AliasChoices("reasoning", "thinking"))
    thinking_budget_tokens: Count | None = Field(
        None,
        validation_alias=AliasChoices(
            "thinking_budget_tokens",
            "reasoning_budget_tokens",
            "thinking_token_budget",
            "thinking_budget",
        ),
    )

    @field_validator("chat_template_kwargs")
    @classmethod
    def _thinking_is_on_or_off(cls, kwargs: dict[str, Any]) -> dict[str, Any]:
        if isinstance(kwargs.get("enable_thinking"), str):  # to a template, "false" is true
            raise ValueError("enable_thinking is text; send true or false, without quotes")
        return kwargs

    @property
    def template_kwargs(self) -> dict[str, Any]:
        own = Thinking(enabled=self.enable_thinking, effort=self.reasoning_effort)
        return self.reasoning.template_kwargs | own.template_kwargs | self.chat_template_kwargs

    @property
    def thinking_budget(self) -> int | None:
        own = self.thinking_budget_tokens
        return self.reasoning.budget if own is None else own


Kind = TypeVar("Kind", bound=Fields)


def read_fields(kind: type[Kind], body: bytes) -> Kind:
    try:
        given = parse_json(body)
    except ValueError as error:
        cure = "send UTF-8 JSON, nested at most 200 deep"
        raise Failure(400, f"the body cannot be read ({error}); {cure}") from None
    fields, known = validated(kind, given), _spellings(kind)
    for name, harmless in kind.unsupported.items():
        if name not in known and given.get(name) not in (None, *harmless):
            raise bad_field(name, "this value is not supported; leave it out")
    return fields


def validated(kind: type[Kind], given: Any, *where: str) -> Kind:
    try:
        return kind.model_validate(given)
    except ValidationError as error:
        first = error.errors(include_input=False)[0]
        name = ".".join(map(str, (*where, *first["loc"])))[:200] or "body"
        raise bad_field(name, first["msg"].removeprefix("Value error, ")) from None


def _spellings(kind: type[Fields]) -> list[Any]:
    aliases = (getattr(f.validation_alias, "choices", ()) for f in kind.model_fields.values())
    return [*kind.model_fields, *(name for each in aliases for name in each)]


def parse_json(text: bytes) -> Any:
    """Raises ValueError, also for nesting beyond 200 levels."""
    text = text.removeprefix(BOM_UTF8)
    # A JavaScript client that cuts a text inside an emoji sends half of its surrogate pair, and
    # would send it again with every later turn.
    if re.search(rb"\\u[dD]", text):
        text = _ESCAPES.sub(lambda found: rb"\ufffd" if found[1] else found[0], text)
    return from_json(text, allow_inf_nan=False, cache_strings=False)
