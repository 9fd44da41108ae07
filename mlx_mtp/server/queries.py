"""Answers the routes that generate nothing."""

import time
from collections.abc import Callable
from contextlib import suppress
from datetime import UTC, datetime

from pydantic import Field

from .fields import Fields, read_fields
from .planner import Planner
from .pool import ModelPool
from .protocols import Protocol
from .protocols.base import Json
from .request import ChatRequest


class _Tokenize(Fields):
    model: str | None = None
    content: str = ""
    add_special: bool = False
    parse_special: bool = True
    with_pieces: bool = False


class _Detokenize(Fields):
    model: str | None = None
    tokens: list[int] = Field([], max_length=2**20)


# The name of the model that a body asks about, and what answers once that model is loaded.
Query = tuple[str | None, Callable[[Planner], Json]]


class Catalog:
    """These answer a GET, which any web page can cause, so none of them loads a model."""

    def __init__(self, pool: ModelPool) -> None:
        self._pool, self._started = pool, int(time.time())

    def models(self) -> Json:
        return {"object": "list", "data": [*map(self.model, self._pool.names)], "has_more": False}

    def model(self, name: str) -> Json:
        """With the fields of both OpenAI's and Anthropic's model objects."""
        model, preset = self._pool.find(name)
        loaded = model.loaded
        return {
            "id": preset.name,
            "object": "model",
            "created": self._started,
            "owned_by": "mlx_mtp",
            "type": "model",
            "display_name": preset.name,
            "created_at": datetime.fromtimestamp(self._started, UTC).isoformat(),
            "status": {"value": self._pool.state(model)},
            "meta": {
                "n_ctx": loaded.engine.context_size(preset) if loaded else preset.context_size
            },
        }

    def props(self, name: str | None) -> Json:
        """The part of llama.cpp's answer that has a meaning here, as far as it is known."""
        model, preset = self._pool.find(name)
        size, own = preset.context_size, Json(model_path=model.source.path)
        if loaded := model.loaded:
            preset, tokenizer = loaded.planner.preset(preset.name), loaded.engine.tokenizer
            size = loaded.engine.context_size(preset)
            own = {
                "model_path": tokenizer.name_or_path,
                "modalities": {"vision": loaded.engine.sees_images, "audio": False},
                "chat_template": tokenizer.get_chat_template() if tokenizer.chat_template else "",
                "bos_token": tokenizer.bos_token or "",
                "eos_token": tokenizer.eos_token or "",
            }
        defaults = {"temp": 0, "top_k": 0, "top_p": 1, "min_p": 0, "max_tokens": -1}
        params = {key: preset.options.get(key, usual) for key, usual in defaults.items()}
        params |= {"temperature": params.pop("temp"), "n_predict": params["max_tokens"]}
        return own | {
            "default_generation_settings": {"n_ctx": size, "params": params},
            "total_slots": self._pool.parallel,
            "model_alias": preset.name,
        }


def count_tokens(parse: Callable[[bytes], Protocol], body: bytes) -> Query:
    request = parse(body).request
    assert isinstance(request, ChatRequest)

    def answer(planner: Planner) -> Json:
        return {"object": "response.input_tokens", "input_tokens": len(planner.prompt(request).ids)}

    return request.parameters.model, answer


def tokenize(body: bytes) -> Query:
    fields = read_fields(_Tokenize, body)

    def answer(planner: Planner) -> Json:
        template = planner.engine.template
        if fields.parse_special:
            ids = (template.raw if fields.add_special else template.encode)(fields.content)
        else:
            opening = template.raw("") if fields.add_special else []
            ids = opening + template.literal(fields.content)
        return {"tokens": [_with_piece(planner, t) for t in ids] if fields.with_pieces else ids}

    return fields.model, answer


def detokenize(body: bytes) -> Query:
    fields = read_fields(_Detokenize, body)

    def answer(planner: Planner) -> Json:
        ids = planner.check_ids("tokens", fields.tokens)
        return {"content": planner.engine.tokenizer.decode(ids)}

    return fields.model, answer


def _with_piece(planner: Planner, token: int) -> Json:
    """A piece that is part of a character comes as its bytes."""
    data = planner.vocabulary.table.decode_bytes([token])
    with suppress(UnicodeDecodeError):
        return {"id": token, "piece": data.decode()}
    return {"id": token, "piece": list(data)}
