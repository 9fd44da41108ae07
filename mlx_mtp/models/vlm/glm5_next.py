"""GLM-5.3-Flash: delta-rule layers, and latent attention to the pools that an indexer picks."""

from typing import Any

import mlx.core as mx
import mlx.nn as nn

from ...checkpoints import StoredHead
from ..layouts import arranged
from .adapter import StreamModel
from .head import Rows, VlmHead, filled


class Glm5Next(StreamModel):
    required = StreamModel.required | {"index_kpool_always_select_tail": True}

    def __init__(self, text: nn.Module) -> None:
        super().__init__(text)
        # A sparse layer's last cache has the prompt's keys and values expanded for every head. It
        # is 64 times the size of the latents, and saves only a product that the layer can repeat.
        for cache in self.caching.layout:
            if hasattr(cache, "caches"):
                cache.caches = *cache.caches[:-1], None

    def new_head(self, stored: StoredHead, dtype: mx.Dtype) -> nn.Module:
        from mlx_vlm.speculative.drafters.glm5_next_mtp import Model, ModelConfig, split

        tensors = arranged(stored, self.args, dtype)
        if not any(name.startswith("mtp_block.") for name in tensors):  # as published
            named = {f"layers.0.{name}": tensor for name, tensor in tensors.items()}
            tensors = split.Glm5NextMTPSplitter().rename(named, {"num_hidden_layers": 0})
        return _Head(filled(Model(ModelConfig(text_config=self.args)), tensors, stored))


class _Head(VlmHead):
    def layer_cache(self, rows: Rows) -> list[Any]:
        return [rows, rows, _Pools(rows, self.layers[0].args.index_kpool), None]


class _Pools:
    """In place of the indexer's pools it keeps their inputs, so every pass pools all of them."""

    offset = 0

    def __init__(self, rows: Rows, ratio: int) -> None:
        self._rows, self._ratio = rows, ratio

    def accumulate_windows(self, keys: mx.array, gates: mx.array, offset: int) -> tuple[Any, ...]:
        keys, gates = self._rows.update_and_fetch(keys[:, None], gates[:, None])
        end = keys.shape[2] // self._ratio * self._ratio
        return keys[:, 0, :end], gates[:, 0, :end], 0

    def update_and_fetch(self, pools: mx.array) -> mx.array:
        return pools
