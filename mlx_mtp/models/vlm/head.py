"""Runs one of mlx-vlm's MTP heads as ours run: on one `KVCache`, which can be trimmed anywhere."""

from copy import copy
from typing import Any

import mlx.core as mx
import mlx.nn as nn
from mlx_lm.models.cache import KVCache, create_attention_mask

from ...checkpoints import StoredHead
from ...errors import first_line
from ...kernels import TailCache
from ..fitting import Tensors, fill


class VlmHead(nn.Module):
    def __init__(self, stock: nn.Module) -> None:
        super().__init__()
        self.layers = [stock]

    def layer_cache(self, rows: "Rows") -> Any:
        """What mlx-vlm's layer takes for its cache."""
        return rows

    def mixed(self, states: mx.array) -> mx.array:
        """From its states, which have the model's streams, the input of the output matrix."""
        return states

    def __call__(self, embeddings: mx.array, states: mx.array, cache: KVCache) -> mx.array:
        stock, rows = copy(self.layers[0]), Rows(cache)
        stock._next_position = rows.offset
        tokens = mx.zeros(embeddings.shape[:2], mx.uint32)  # no head routes by them
        _, states = stock._forward_hidden(embeddings, states, tokens, [self.layer_cache(rows)])
        rows.store()
        return states.flatten(2)


class Rows:
    """For one pass, all of a layer's caches. What it keeps of a token lies side by side in a row.

    A layer asks for its arrays in the same order in every pass, and that gives each its columns.
    """

    def __init__(self, cache: KVCache) -> None:
        parts = [cache.prefix, cache] if isinstance(cache, TailCache) else [cache]
        self._old = [part.keys_and_values()[0][:, 0] for part in parts if part.offset]
        self._cache, self._new = cache, list[mx.array]()
        self.offset = sum(part.offset for part in parts)

    def extended(self, new: mx.array) -> mx.array:
        """`[1, heads, tokens, size]`: these new entries, after the earlier ones of their kind."""
        _, heads, tokens, size = new.shape
        start = sum(part.shape[2] for part in self._new)
        self._new.append(new.swapaxes(1, 2).reshape(1, tokens, heads * size))
        old = (rows[..., start : start + heads * size].astype(new.dtype) for rows in self._old)
        old = (rows.reshape(1, rows.shape[1], heads, size).swapaxes(1, 2) for rows in old)
        return mx.concatenate([*old, new], axis=2)

    def keep_last(self, count: int) -> None:
        """For a layer that sees only so many tokens before each."""
        self._old = [rows[:, -count:] for rows in self._old]

    def store(self) -> None:
        rows = mx.concatenate(self._new, axis=2)[:, None]
        self._cache.update_and_fetch(rows, rows[..., :1])

    # The methods of mlx-vlm's caches

    def make_mask(self, tokens: int, **options: Any) -> Any:
        return create_attention_mask(tokens, sum(rows.shape[1] for rows in self._old), **options)

    def update_and_fetch(self, keys: mx.array, values: mx.array) -> tuple[mx.array, mx.array]:
        return self.extended(keys), self.extended(values)

    def update_indexer(self, keys: mx.array, positions: mx.array) -> tuple[mx.array, mx.array]:
        keys = self.extended(keys[:, None])[:, 0]
        return keys, mx.arange(keys.shape[1])[None]


def filled(stock: nn.Module, tensors: Tensors, stored: StoredHead) -> nn.Module:
    """One of mlx-vlm's drafters, with all of these tensors."""
    try:
        tensors = stock.sanitize(tensors)
    except (LookupError, ValueError) as error:
        raise stored.misfit(f"its tensors cannot be arranged: {first_line(error)}") from None
    fill(stock, tensors, stored, {})
    return stock
