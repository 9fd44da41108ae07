"""Makes one of mlx-vlm's language models look like one of mlx-lm's."""

from contextlib import AbstractContextManager
from copy import copy
from functools import cache
from typing import Any, ClassVar

import mlx.core as mx
import mlx.nn as nn

from ...cache.vlm import can_roll_back, new_caches
from ...checkpoints import StoredHead
from ..config import Config


class Caching:
    """A model's kinds of cache."""

    def __init__(self, layout: list[Any]) -> None:
        self.layout, self.rolls_back = layout, can_roll_back(layout)

    def new(self) -> list[Any]:
        return new_caches(self.layout, self.rolls_back)

    def opened(self, caches: list[Any] | None, tokens: mx.array) -> AbstractContextManager[Any]:
        *kv, rest = caches or self.new()
        return rest.opened(self.layout, kv, tokens.shape[1])


class VlmModel(nn.Module):
    """Any family. It shows only its logits, so it takes n-gram drafts and draft models."""

    # Keys of the text's config that mlx-vlm reads as transformers does only with these values.
    required: ClassVar[Config] = {}

    def __init__(self, text: nn.Module) -> None:
        from mlx_vlm.models.cache import make_prompt_cache

        super().__init__()
        self.args: Any = getattr(text, "args", None) or getattr(text, "config", None)
        self.caching = Caching(make_prompt_cache(text))
        self.text = text

    @staticmethod
    def restated(config: Config) -> Config:
        """The text's config, as mlx-vlm must be given it."""
        return config

    @property
    def layers(self) -> list[nn.Module]:
        return self.text.layers

    def make_cache(self) -> list[Any]:
        return self.caching.new()

    def __call__(self, inputs: mx.array, cache: list[Any] | None = None) -> mx.array:
        text = copy(self.text)
        # Models with Qwen's positions for images remember those of the last prompt that they saw.
        if hasattr(text, "_rope_deltas"):
            text._position_ids, text._rope_deltas = None, mx.zeros((1, 1), mx.int32)
        with self.caching.opened(cache, inputs) as caches:
            logits = text(inputs, cache=caches).logits
        if cache and cache[-1].offset == inputs.shape[1]:
            # A first pass may never be run, and another thread could not use what it has memoised.
            mx.eval(text.state)
        return logits


class StreamModel(VlmModel):
    """A family whose layers pass on several residual streams, and whose own head can draft.

    Its decoder, `model`, returns the states that the head reads.
    """

    required: ClassVar[Config] = {"hidden_act": "silu"}
    sink_options: ClassVar[dict[str, Any]] = {}  # what makes mlx-vlm's decoder show those states

    def __init__(self, text: nn.Module) -> None:
        super().__init__(text)
        self.model = self.pop("text").model
        self.model.__class__ = _decoder(self.model.__class__)
        self.model.sink_options = self.sink_options
        self.model.caching, self.model.width = self.caching, self.args.hidden_size
        if "lm_head" in text:
            self.lm_head = text.lm_head

    @property
    def layers(self) -> list[nn.Module]:
        return self.model.layers

    def mixed(self, states: mx.array) -> mx.array:
        """From the decoder's states, the input of the output matrix."""
        return states

    def new_head(self, stored: StoredHead, dtype: mx.Dtype) -> nn.Module:
        raise NotImplementedError

    def __call__(self, inputs: mx.array, cache: list[Any] | None = None) -> mx.array:
        output = self.get("lm_head") or self.model.embed_tokens.as_linear
        return output(self.mixed(self.model(inputs, cache=cache)))


@cache
def _decoder(stock: Any) -> type:
    class Decoder(stock):
        def __call__(self, inputs: mx.array, cache: list[Any] | None = None) -> mx.array:
            sink: list[mx.array] = []
            with self.caching.opened(cache, inputs) as caches:
                super().__call__(inputs, cache=caches, hidden_sink=sink, **self.sink_options)
            return sink[-1].flatten(2)  # [1, tokens, streams * width]

        def tapped_state(self, streams: mx.array) -> mx.array:
            """What a block drafter reads of a layer: the mean of its streams."""
            return streams.reshape(*streams.shape[:2], -1, self.width).mean(axis=2)

    return Decoder
