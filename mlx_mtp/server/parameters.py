"""What a request's fields ask of a generation."""

import math
from collections.abc import Sequence
from typing import Any

from ..cache import PrefixCache
from ..chat import Engine
from ..grammar.schema import Schema
from ..options import penalty_window
from ..presets import Preset
from .failures import bad_field
from .fields import Parameters, ResponseFormat

_WITHOUT: dict[str, dict[str, Any]] = {
    "penalties": penalty_window(0),
    **{name: {name: 0} for name in ("top_k", "top_p", "min_p")},
    "xtc": {"xtc_probability": 0},
    "temperature": {"temp": 1},
}


def request_keywords(
    engine: Engine, fields: Parameters, preset: Preset, banned: Sequence[int] = ()
) -> dict[str, Any]:
    """The keywords of `stream_generate` that the request sets."""
    banned = [*banned, *(engine.tokenizer.eos_token_ids if fields.ignore_eos else ())]
    biases = preset.options.get("logit_bias", {}) | _biases(engine, fields)
    given = fields.generation | {
        "stop": fields.stop or None,
        "logit_bias": biases | dict.fromkeys(banned, -math.inf) or None,
        "prefix_cache": None if fields.cache_prompt else PrefixCache(0),
    }
    given |= {} if fields.repeat_last_n is None else penalty_window(fields.repeat_last_n)
    given |= _unlisted_samplers(fields)
    return {name: value for name, value in given.items() if value is not None}


def request_schema(fields: Parameters, own: Schema | None = None) -> Schema | None:
    """`own` is the schema in the protocol's own field, if that is not `response_format`."""
    given = own, format_schema(fields.response_format), fields.json_schema, fields.guided_json
    schemas = [each for each in given if each]
    if any(each != schemas[0] for each in schemas):
        raise bad_field("response_format", "the request has two different schemas; send one")
    if not schemas and fields.response_format.type == "json_schema" and given[1:] == (None,) * 3:
        raise bad_field("response_format", "its schema is missing; put it in json_schema.schema")
    return schemas[0] if schemas else {} if {} in given else None


def format_schema(wanted: ResponseFormat) -> Schema | None:
    """An empty schema stands for any object."""
    schema = None if wanted.type == "text" else (wanted.json_schema or wanted).given
    return {} if schema is None and wanted.type == "json_object" else schema


def _biases(engine: Engine, fields: Parameters) -> dict[int, float]:
    def ids(token: int | str) -> list[int]:
        return [token] if isinstance(token, int) else engine.template.encode(token)

    return {each: bias for token, bias in fields.logit_bias for each in ids(token)}


def _unlisted_samplers(fields: Parameters) -> dict[str, Any]:
    """Those that `samplers` leaves out are off."""
    listed = _WITHOUT if fields.samplers is None else fields.samplers
    off = {k: v for name, own in _WITHOUT.items() if name not in listed for k, v in own.items()}
    # llama.cpp's drops every token below 20%, which seldom leaves any but the best.
    return off | ({"temp": 0} if "infill" in listed else {})
