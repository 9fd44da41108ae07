"""Answers the routes that generate nothing."""

import time
from collections.abc import Callable
from contextlib import suppress
from datetime import UTC, datetime

from pydantic import Field

from .fields import Fields, read_fields
from .planner import Planner
from .protocols import Protocol
from .protocols.base import Json
from .request import ChatRequest


class _Tokenize(Fields):
    content: str = ""
    add_special: bool = False
    parse_special: bool = True
    with_pieces: bool = False


class _Detokenize(Fields):
    tokens: list[int] = Field([])


class Queries:
    def __init__(self, planner: Planner, parallel: int) -> None:
        self._planner, self._engine, self._parallel = planner, planner.engine, parallel
        self._started = int(time.time())

    def models(self) -> Json:
        data = [*map(self.model, self._planner.presets)]
        return {"object": "list", "data": data, "has_more": False}

    def model(self, name: str) -> Json:
        """With the fields of both OpenAI's and Anthropic's model objects."""
        preset = self._planner.preset(name)
        return {
            "id": preset.name,
            "object": "model",
            "created": self._started,
            "owned_by": "mlx_mtp",
            "type": "model",
            "display_name": preset.name,
            "created_at": datetime.fromtimestamp(self._started, UTC).isoformat(),
            "meta": {"n_ctx": self._engine.context_size(preset)},
        }

    def props(self) -> Json:
        """The part of llama.cpp's answer that has a meaning here, for the first model name."""
        preset, tokenizer = self._planner.preset(None), self._engine.tokenizer
        defaults = {"temp": 0, "top_k": 0, "top_p": 1, "min_p": 0, "max_tokens": -1}
        params = {name: preset.options.get(name, usual) for name, usual in defaults.items()}
        params |= {"temperature": params.pop("temp"), "n_predict": params["max_tokens"]}
        settings = {"n_ctx": self._engine.context_size(preset), "params": params}
        return {
            "default_generation_settings": settings,
            "total_slots": self._parallel,
            "model_alias": preset.name,
            "model_path": tokenizer.name_or_path,
            "modalities": {"vision": self._engine.sees_images, "audio": False},
            "chat_template": tokenizer.chat_template or "",
            "bos_token": tokenizer.bos_token or "",
            "eos_token": tokenizer.eos_token or "",
        }

    def count_tokens(self, parse: Callable[[bytes], Protocol], body: bytes) -> Json:
        request = parse(body).request
        assert isinstance(request, ChatRequest)
        count = len(self._planner.prompt(request).ids)
        return {"object": "response.input_tokens", "input_tokens": count}

    def tokenize(self, body: bytes) -> Json:
        fields, template = read_fields(_Tokenize, body), self._engine.template
        if fields.parse_special:
            ids = (template.raw if fields.add_special else template.encode)(fields.content)
        else:
            ids = (template.raw("") if fields.add_special else []) + template.literal(
                fields.content
            )
        return {"tokens": [*map(self._with_piece, ids)] if fields.with_pieces else ids}

    def detokenize(self, body: bytes) -> Json:
        ids = self._planner.check_ids("tokens", read_fields(_Detokenize, body).tokens)
        return {"content": self._engine.tokenizer.decode(ids)}

    def _with_piece(self, token: int) -> Json:
        """A piece that is part of a character comes as its bytes."""
        data = self._planner.vocabulary.table.decode_bytes([token])
        with suppress(UnicodeDecodeError):
            return {"id": token, "piece": data.decode()}
        return {"id": token, "piece": list(data)}
