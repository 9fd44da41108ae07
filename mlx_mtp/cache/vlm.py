"""Keeps mlx-vlm's caches in a form that can be copied, stored on disk and rolled back.

Between passes they are taken apart. Their keys and values go into mlx-lm's `KVCache`s, which the
rest of the package trims and shares. All their other attributes go into one `VlmCache`, as plain
data that is never changed in place. For each pass, mlx-vlm's objects are put together again.
"""

from collections.abc import Iterator
from contextlib import contextmanager
from copy import copy, deepcopy
from typing import Any, Self

import mlx.core as mx
from mlx.utils import tree_map
from mlx_lm.models.cache import KVCache

Fields = list[tuple[str, Any]]  # the attributes of one of mlx-vlm's caches

# mlx-vlm's classes, by name. A subclass may evict entries or hold more than it trims.
_APPENDING, _RING = ("KVCache", "QSAKVCache"), "RotatingKVCache"


class VlmCache:
    """The last of a model's caches, after its `KVCache`s. Only a whole pass can be undone."""

    def __init__(self, state: tuple[int, list[Fields]]) -> None:
        self.state = state  # the count of tokens, and the fields of each cache
        self._drafts = False
        self._last_pass: list[tuple[Fields, Any]] = []  # each cache before it, and after

    @classmethod
    def from_state(cls, state: tuple[int, list[Fields]]) -> Self:
        return cls(state)

    def __deepcopy__(self, memo: object) -> Self:
        return self.from_state(self.state)

    @property
    def offset(self) -> int:
        return self.state[0]

    def is_trimmable(self) -> bool:
        return False

    def to_quantized(self, **packing: int) -> Any:
        raise NotImplementedError("mlx-vlm's caches are not quantised here")

    def bytes_at(self, tokens: int) -> int:
        """What it would hold after so many tokens, judging by the last pass."""
        caches = (cache for _, cache in self._last_pass if hasattr(cache, "memory_profile"))
        profiles = filter(None, (cache.memory_profile(self.offset) for cache in caches))
        return sum(profile.footprint(tokens, chunk_size=1) for profile in profiles)

    @contextmanager
    def opened(self, layout: list[Any], kv: list[KVCache], tokens: int) -> Iterator[list[Any]]:
        """mlx-vlm's caches for one pass. `layout` is the model's list of empty ones."""
        drafts, self._drafts, (offset, before) = self._drafts, False, self.state
        layers = [*map(_copied, layout)]
        caches = [*_leaves(layers)]
        for cache, fields in zip(caches, before, strict=True):
            vars(cache).update(tree_map(deepcopy, dict(fields)))
            if drafts and hasattr(cache, "start_speculation"):
                cache.start_speculation(tokens)
        pairs = [*zip(filter(_appends, caches), kv, strict=True)]
        for cache, own in pairs:
            if cache.offset > own.offset:  # which has been rolled back
                cache.trim(cache.offset - own.offset)
            cache.keys, cache.values = own.keys, own.values
        yield layers
        for cache, own in pairs:
            own.keys, own.values, own.offset = cache.keys, cache.values, cache.offset
            cache.keys = cache.values = None
        self._last_pass = [*zip(before, caches, strict=True)]
        self.state = offset + tokens, [*map(_fields, caches)]


class RollbackVlmCache(VlmCache):
    """For a model that `can_roll_back`."""

    def __init__(self, state: tuple[int, list[Fields]]) -> None:
        super().__init__(state)
        self.begin(0, None)

    def begin(self, tokens: int, drafts: object) -> None:
        self._before, self._tokens, self._drafts = self.state, tokens, drafts is not None

    def keep(self, count: int) -> None:
        if count == 0:
            self.state = self._before
        elif count < self._tokens:
            kept = (_kept(*pair, self._tokens, count) for pair in self._last_pass)
            self.state = self._before[0] + count, [*map(_fields, kept)]


def can_roll_back(layout: list[Any]) -> bool:
    return all(
        _appends(cache) or type(cache).__name__ == _RING or hasattr(cache, "commit_speculation")
        for cache in _leaves(layout)
    )


def new_caches(layout: list[Any], rolls_back: bool) -> list[Any]:
    caches, kind = [*_leaves(layout)], RollbackVlmCache if rolls_back else VlmCache
    return [*(KVCache() for _ in filter(_appends, caches)), kind((0, [*map(_fields, caches)]))]


def _kept(before: Fields, after: Any, tokens: int, count: int) -> Any:
    """A copy of a cache that has only the first `count` of the last pass's tokens."""
    cache = copy(after)
    vars(cache).update({name: list(v) for name, v in vars(cache).items() if type(v) is list})
    if hasattr(cache, "commit_speculation"):  # it has recorded its state after each token
        cache.commit_speculation([count])
        if hasattr(cache, "cache"):  # a view of one state would keep all of them in memory
            cache.cache = [
                state if state is None else mx.contiguous(state) for state in cache.cache
            ]
    elif type(cache).__name__ == _RING:  # the drafts have overwritten entries that it still needs
        added = [cache._temporal_order(x)[:, :, -tokens:] for x in (cache.keys, cache.values)]
        vars(cache).update(tree_map(deepcopy, dict(before)))
        cache.update_and_fetch(*(x[:, :, :count] for x in added))
    return cache  # one that appends follows its `KVCache` when it is next opened


def _appends(cache: Any) -> bool:
    return type(cache).__name__ in _APPENDING


def _fields(cache: Any) -> Fields:
    return [(name, value) for name, value in vars(cache).items() if name != "_speculation"]


def _leaves(caches: Any) -> Iterator[Any]:
    for cache in caches:
        if cache is not None:
            yield from _leaves(cache.caches) if hasattr(cache, "caches") else [cache]


def _copied(cache: Any) -> Any:
    own = copy(cache)
    if hasattr(own, "caches"):
        own.caches = [*map(_copied, own.caches)]
    return own
