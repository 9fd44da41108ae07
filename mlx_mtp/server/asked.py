"""What a request's fields ask of a generation, where llama.cpp and mlx-lm mean them differently."""

import math
from collections.abc import Sequence
from typing import Any

from ..chat import Engine
from ..engine import PrefixCache
from ..presets import Preset
from .failures import bad_field
from .fields import Common

_RANDOM_SEEDS = (-1, 2**32 - 1)  # llama.cpp's is unsigned
_PENALTIES = ("repetition", "presence", "frequency")


def asked_keywords(
    engine: Engine, fields: Common, preset: Preset, banned: Sequence[int] = ()
) -> dict[str, Any]:
    """The keywords of `stream_generate` that the request sets."""
    limits = fields.max_completion_tokens, fields.max_tokens, fields.n_predict
    banned = [*banned, *(engine.tokenizer.eos_token_ids if fields.ignore_eos else ())]
    biases = preset.options.get("logit_bias", {}) | _biases(engine, fields)
    asked = {
        "max_tokens": next((limit for limit in limits if limit is not None), None),
        "seed": None if fields.seed in _RANDOM_SEEDS else fields.seed,
        "stop": fields.stop or None,
        "logit_bias": biases | dict.fromkeys(banned, -math.inf) or None,
        "prefix_cache": None if fields.cache_prompt else PrefixCache(0),
    }
    asked |= _filters(fields) | _penalties(fields)
    return {name: value for name, value in asked.items() if value is not None}


def asked_schema(fields: Common) -> dict[str, Any] | None:
    wanted = fields.response_format
    schema = None if wanted.type == "text" else (wanted.json_schema or wanted).given
    schema = fields.json_schema if schema is None else schema
    if schema is None and wanted.type == "json_schema":
        raise bad_field("response_format", "its schema is missing; put it in json_schema.schema")
    if schema is None and wanted.type == "text":
        return None
    return schema or {"type": "object"}


def _biases(engine: Engine, fields: Common) -> dict[int, float]:
    def ids(token: int | str) -> list[int]:
        return [token] if isinstance(token, int) else engine.template.encode(token, special=False)

    return {each: bias for token, bias in fields.logit_bias for each in ids(token)}


def _filters(fields: Common) -> dict[str, Any]:
    same = ("top_p", "top_k", "min_p", "xtc_probability", "xtc_threshold")
    given = {name: getattr(fields, name) for name in same} | {"temp": fields.temperature}
    if fields.top_p == 0:  # the likeliest token alone, where mlx-lm would filter nothing
        given["top_k"] = 1
    if (fields.xtc_threshold or 0) > 0.5:  # off, where mlx-lm would refuse
        given |= {"xtc_probability": 0, "xtc_threshold": None}
    return given


def _penalties(fields: Common) -> dict[str, Any]:
    if fields.repeat_last_n == 0:  # off, in llama.cpp
        return {f"{kind}_penalty": 0 for kind in _PENALTIES}
    given = {f"{kind}_penalty": getattr(fields, f"{kind}_penalty") for kind in _PENALTIES}
    repeat = fields.repeat_penalty or fields.repetition_penalty
    given["repetition_penalty"] = 0 if repeat == 1 else repeat  # 1 would cost time for nothing
    if fields.repeat_last_n:  # its -1 is the whole text, as mlx-lm's 0 is
        given |= {f"{kind}_context_size": max(0, fields.repeat_last_n) for kind in _PENALTIES}
    return given
