"""Qwen3.8-Flash-Next and Qwen4: gated-delta layers, sparse attention and an n-gram table."""

from dataclasses import asdict
from pathlib import Path
from typing import Any, ClassVar

import mlx.core as mx
import mlx.nn as nn
import numpy as np

from ...checkpoints import Folder, StoredHead, ngram_table
from ...checkpoints.header import Entry
from ...checkpoints.heads import DTYPES
from ..config import Config
from ..layouts import arranged
from .adapter import StreamModel
from .head import VlmHead, filled


class Qwen4(StreamModel):
    sink_options: ClassVar = {"capture_layer_ids": []}  # the streams, before they are mixed

    @staticmethod
    def restated(config: Config) -> Config:
        # mlx-vlm's default is a sigmoid, and transformers' is the activation.
        return config | {"output_gate_type": config.get("output_gate_type") or "silu"}

    def mixed(self, states: mx.array) -> mx.array:
        return self.model.hyper_connection_mixer(states)

    def leave_table_on_disk(self, folder: Path) -> None:
        """A token reads 16 rows of the n-gram table, which has 32 GB in 4 bits."""
        stored = ngram_table(Folder(folder))
        for index, layer in enumerate(self.layers):
            table: Any = layer.ple.ple_embedding.ngram_embedding if "ple" in layer else None
            for number, shard in enumerate(getattr(table, "shards", ())):
                if hasattr(shard, "bits"):
                    table.shards[number] = _MappedShard(shard, folder, stored[index, number])
                else:  # mlx-vlm maps these itself, and keeps them as parameters only for saving
                    del shard["weight"]

    def new_head(self, stored: StoredHead, dtype: mx.Dtype) -> nn.Module:
        from mlx_vlm.models.qwen4_moe import TextConfig
        from mlx_vlm.speculative.drafters.qwen4_exp_mtp import Model, ModelConfig

        stock = Model(ModelConfig(text_config=TextConfig.from_dict(asdict(self.args))))
        stock.layers[0].mlp = type(self.layers[-1].mlp)(self.args)  # Qwen4 may have no experts
        return _Head(filled(stock, arranged(stored, self.args, dtype), stored))


class _Head(VlmHead):
    def mixed(self, states: mx.array) -> mx.array:
        return self.layers[0].hyper_connection_mixer(states)


class _MappedShard(nn.Module):
    """Some rows of a quantised table, which are read from their file as they are looked up."""

    def __init__(self, shard: nn.Module, folder: Path, parts: dict[str, tuple[str, Entry]]) -> None:
        super().__init__()
        self._packing = {key: getattr(shard, key) for key in ("group_size", "bits", "mode")}
        self._parts = []
        for file, entry in filter(None, map(parts.get, ("weight", "scales", "biases"))):
            rows = np.memmap(folder / file, np.uint8, "r", entry.start, entry.size)
            dtype = DTYPES.get(entry.dtype, mx.uint8)
            self._parts.append((rows.reshape(entry.shape[0], -1), dtype))

    def __call__(self, indices: mx.array) -> mx.array:
        parts: Any = (
            mx.array(rows[np.asarray(indices)]).view(dtype) for rows, dtype in self._parts
        )
        return mx.dequantize(*parts, **self._packing)
