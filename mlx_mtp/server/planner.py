"""Turns a request into a generation, or refuses it. None of this waits for the model."""

import math
from dataclasses import dataclass
from typing import Any

from ..conversation import Engine, Prompt, Reply, Tool
from ..decode import PrefixCache
from ..presets import Preset
from .chat_fields import ChatFields
from .constraint import Constraint, Vocabulary
from .failures import Failure, bad_field
from .fields import Common, TextFields, read_fields
from .grammar import STYLES, Grammar

_SAME = ("top_p", "top_k", "min_p", "xtc_probability", "xtc_threshold")
_PENALTIES = ("repetition", "presence", "frequency")


@dataclass
class Plan:
    fields: Common
    model: str
    prompt: Prompt
    keywords: dict[str, Any]
    top_logprobs: int | None
    reply: Reply | None = None  # None for a plain completion
    one_call: bool = False


class Planner:
    """`presets` are the model names. The first answers a request that names none."""

    def __init__(self, engine: Engine, presets: dict[str, Preset]) -> None:
        self.engine, self.presets, self.vocabulary = engine, presets, Vocabulary(engine)

    def preset(self, name: str | None) -> Preset:
        # With one there is nothing to mistake, and clients of llama-server send any name.
        if not name or len(self.presets) == 1:
            return next(iter(self.presets.values()))
        if name not in self.presets:
            message = f"there is no model {name[:100]!r}; use one of {', '.join(self.presets)}"
            raise Failure(404, message, "model_not_found", "model")
        return self.presets[name]

    def text(self, body: bytes) -> Plan:
        fields = read_fields(TextFields, body)
        preset, prompt = self.preset(fields.model), Prompt(self._ids(fields.prompt))
        keywords = self.engine.admit(prompt, preset, self._asked(fields, preset, []))
        keywords["keep_leading_space"] = True
        if (schema := _schema(fields)) is not None:
            keywords |= self._constrained(None, schema, [], False, False)
        return Plan(fields, preset.name, prompt, keywords, fields.logprobs)

    def chat(self, body: bytes) -> Plan:
        fields, engine = read_fields(ChatFields, body), self.engine
        preset, style = self.preset(fields.model), engine.template.tool_style
        offered = [tool.model_dump(exclude_none=True) for tool in fields.tools]
        tools, forced = _chosen(offered, fields.tool_choice)
        kwargs = preset.template_kwargs | fields.template_kwargs
        prompt = engine.template.chat([turn.message for turn in fields.messages], offered, kwargs)
        # Tools that may not be called stay in the prompt, which keeps its prefix.
        opener = engine.template.encode(style.start, special=False) if offered and not tools else []
        asked = self._asked(fields, preset, opener if len(opener) == 1 else [])
        keywords, schema = engine.admit(prompt, preset, asked), _schema(fields)
        # A model that was not trained on its style of call tends to repeat one for ever.
        usual, wish = engine.template.takes_tools, fields.parallel_tool_calls
        parallel = (usual if wish is None else wish) and isinstance(fields.tool_choice, str)
        strict = style.name in STYLES and any(tool["function"].get("strict") for tool in tools)
        if bound := forced or strict or schema is not None:
            thinks = prompt.thinking or (False if kwargs.get("enable_thinking", True) else None)
            keywords |= self._constrained(thinks, schema, tools, forced, parallel)
        keywords["keep_leading_space"] = fields.messages[-1].role == "assistant"
        reply = Reply(engine.tokenizer, prompt.thinking, style, tools, not bound)
        top = fields.top_logprobs if fields.logprobs else None
        return Plan(fields, preset.name, prompt, keywords, top, reply, one_call=not parallel)

    def _constrained(self, prompt_thinks: bool | None, *wanted: Any) -> dict[str, Any]:
        lark = Grammar(self.vocabulary.special, self.engine.template.tool_style).lark(*wanted)
        return {"logits_processors": [Constraint(self.vocabulary, lark, prompt_thinks)]}

    def _ids(self, prompt: Any) -> list[int]:
        match prompt:
            case [str() | list() as only]:
                prompt = only
        if isinstance(prompt, str):
            bos = self.engine.tokenizer.bos_token
            return self.engine.template.encode(prompt, special=not (bos and prompt.startswith(bos)))
        size = self.engine.vocab_size
        if isinstance(prompt, list) and all(type(t) is int and 0 <= t < size for t in prompt):
            return prompt
        raise bad_field("prompt", f"send one text, or one list of token ids below {size}")

    def _asked(self, fields: Common, preset: Preset, banned: list[int]) -> dict[str, Any]:
        """The keywords of `stream_generate` that the request sets."""
        limits = fields.max_completion_tokens, fields.max_tokens, fields.n_predict
        banned = [*banned, *(self.engine.tokenizer.eos_token_ids if fields.ignore_eos else ())]
        biases = preset.options.get("logit_bias", {}) | fields.logit_bias
        asked = {name: getattr(fields, name) for name in _SAME} | {
            "max_tokens": next((limit for limit in limits if limit is not None), None),
            "temp": fields.temperature,
            "seed": None if fields.seed == -1 else fields.seed,
            "stop": list(filter(None, fields.stop)) or None,
            "logit_bias": biases | dict.fromkeys(banned, -math.inf) or None,
            "prefix_cache": None if fields.cache_prompt else PrefixCache(0),
        }
        return {k: v for k, v in (asked | _penalties(fields)).items() if v is not None}


def _penalties(fields: Common) -> dict[str, Any]:
    if fields.repeat_last_n == 0:  # off, in llama.cpp
        return {f"{kind}_penalty": 0 for kind in _PENALTIES}
    given = {f"{kind}_penalty": getattr(fields, f"{kind}_penalty") for kind in _PENALTIES}
    repeat = fields.repeat_penalty or fields.repetition_penalty
    given["repetition_penalty"] = 0 if repeat == 1 else repeat  # 1 would cost time for nothing
    if fields.repeat_last_n:  # its -1 is the whole text, as mlx-lm's 0 is
        given |= {f"{kind}_context_size": max(0, fields.repeat_last_n) for kind in _PENALTIES}
    return given


def _schema(fields: Common) -> dict[str, Any] | None:
    wanted = fields.response_format
    if wanted.type == "text":
        return fields.json_schema
    schema = (wanted.json_schema or wanted).given
    if schema is None and wanted.type == "json_schema":
        raise bad_field("response_format", "its schema is missing; put it in json_schema.schema")
    return {"type": "object"} if schema is None else schema


def _chosen(tools: list[Tool], choice: Any) -> tuple[list[Tool], bool]:
    """The tools that may be called, and whether one must be."""
    if choice in ("auto", "none"):
        return tools if choice == "auto" else [], False
    if choice != "required":
        tools = [tool for tool in tools if tool["function"]["name"] == choice["function"]["name"]]
    if not tools:
        raise bad_field("tool_choice", "it asks for a tool that is not offered; add it to tools")
    return tools, True
