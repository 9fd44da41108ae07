"""Copies of mlx-lm's caches that outlive a request, and a drafter's cache that goes with them."""

from collections.abc import Mapping
from copy import copy
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import mlx.core as mx
from mlx.utils import tree_flatten, tree_map
from mlx_lm.models.cache import KVCache, QuantizedKVCache


def is_trimmable(cache: Any) -> bool:
    """Whether it holds keys and values for every token, so that any earlier state is a slice."""
    return type(cache) in (KVCache, QuantizedKVCache)


def first_tokens(cache: Any, count: int) -> Any:
    """A view of a trimmable cache. It has no spare room, so whatever is added goes to a copy."""
    view = copy(cache)
    view.offset = max(0, min(count, cache.offset))
    if not cache.empty():
        parts = cache.keys, cache.values
        view.keys, view.values = tree_map(lambda part: part[..., : view.offset, :], parts)
    return view


def detached(cache: Any) -> Any:
    """A trimmable cache that keeps no larger buffer alive. Only a view is really copied."""
    own = copy(cache)
    if not cache.empty():
        own.keys, own.values = tree_map(mx.contiguous, (cache.keys, cache.values))
    return own


def arrays_in(tree: Any) -> list[mx.array]:
    leaves: Any = tree_flatten(tree)
    return [leaf for _, leaf in leaves if isinstance(leaf, mx.array)]


def arrays_of(caches: list[Any]) -> list[mx.array]:
    return arrays_in([cache.state for cache in caches])


@dataclass(frozen=True)
class DrafterCache:
    """What a drafter has read of a text. Whatever it lacks only lowers the acceptance."""

    owner: object  # which drafter's weights filled it
    length: int  # the position that follows its last entry
    kv: list[Any]  # trimmable caches, which may begin later than the text does
    states: list[Any]  # any others, which hold only at `length`

    @property
    def arrays(self) -> list[mx.array]:
        return arrays_of([*self.kv, *self.states])

    def until(self, length: int) -> "DrafterCache | None":
        """A view that ends at `length` or before it, or None if there can be none."""
        beyond = max(0, self.length - length)
        if beyond and self.states:
            return None
        kv = [first_tokens(cache, cache.offset - beyond) for cache in self.kv]
        return replace(self, length=self.length - beyond, kv=kv)

    def detached(self) -> "DrafterCache":
        return replace(self, kv=[*map(detached, self.kv)])


class CacheNote(NamedTuple):
    """What is known of a caller's `prompt_cache`, and has no place in mlx-lm's list."""

    weights: object  # that filled it
    length: int  # then; the caller may have trimmed it since
    hidden: dict[int, mx.array]  # of its last token
    drafters: Mapping[str, DrafterCache]
