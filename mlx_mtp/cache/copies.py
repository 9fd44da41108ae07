"""Copies of mlx-lm's caches that outlive a generation, and the head's cache that goes with them."""

from copy import copy
from dataclasses import dataclass, field
from typing import Any

import mlx.core as mx
from mlx.utils import tree_flatten, tree_map
from mlx_lm.models.cache import KVCache, QuantizedKVCache


def is_cuttable(cache: Any) -> bool:
    """Whether it holds a row for every token, so that any earlier state is a slice of it."""
    return type(cache) in (KVCache, QuantizedKVCache)


def first_rows(cache: Any, count: int) -> Any:
    """A view of a cuttable cache. It has no spare rows, so whatever is added goes to a copy."""
    view = copy(cache)
    view.offset = max(0, min(count, cache.offset))
    if not cache.empty():
        parts = cache.keys, cache.values
        view.keys, view.values = tree_map(lambda part: part[..., : view.offset, :], parts)
    return view


def detached(cache: Any) -> Any:
    """A cuttable cache that keeps no larger buffer alive. Only a view is really copied."""
    own = copy(cache)
    if not cache.empty():
        own.keys, own.values = tree_map(mx.contiguous, (cache.keys, cache.values))
    return own


def arrays_of(caches: list[Any]) -> list[mx.array]:
    leaves: Any = tree_flatten([cache.state for cache in caches])
    return [leaf for _, leaf in leaves if isinstance(leaf, mx.array)]


@dataclass
class HeadCache:
    """What the MTP drafter has taken in. Rows that it lacks only lower its acceptance."""

    length: int = 0  # the model's positions up to its last row
    rows: KVCache = field(default_factory=KVCache)

    def at(self, length: int) -> "HeadCache":
        """A view that goes on from `length`."""
        beyond = max(0, self.length - length)
        return HeadCache(length, first_rows(self.rows, self.rows.offset - beyond))
