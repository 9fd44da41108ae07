"""A model's caches, with the last pass provisional until it is known how much of it to commit."""

from collections.abc import Iterator
from copy import deepcopy
from itertools import pairwise
from typing import Any, Protocol

import mlx.core as mx
from mlx.utils import tree_map
from mlx_lm.models.cache import (
    ArraysCache,
    CacheList,
    ChunkedKVCache,
    KVCache,
    QuantizedKVCache,
    RotatingKVCache,
)

from ..kernels import TailCache
from .copies import arrays_of, detached, is_trimmable
from .delta import DeltaCache
from .replay import Replay
from .window import WindowCache

_STAND_INS = DeltaCache, WindowCache


class _Rollback(Protocol):
    def begin(self, tokens: int, provisional: bool) -> None: ...

    def commit(self, count: int) -> None:
        """End the pass, if one is open. A count of 0 also undoes one that an error cut short."""


class _Trim:
    """For caches that append: entries past the offset are never read."""

    def __init__(self, cache: Any) -> None:
        self.cache, self.start = cache, cache.offset

    def begin(self, tokens: int, provisional: bool) -> None:
        self.start = self.cache.offset

    def commit(self, count: int) -> None:
        self.cache.trim(max(0, self.cache.offset - self.start - count))
        self.start = self.cache.offset


class _Window:
    """For mlx-lm's own sliding window, in models that may look inside it and so get no stand-in.

    One token goes in place. Several give it new buffers in time order, which `WindowCache` avoids.
    """

    def __init__(self, cache: RotatingKVCache) -> None:
        self.cache = cache
        self.begin(0, False)

    def begin(self, tokens: int, provisional: bool) -> None:
        self.start = self.cache.offset
        self.before = self.cache.state if tokens > 1 else None

    def commit(self, count: int) -> None:
        cache, extra = self.cache, self.cache.offset - self.start - count
        if self.before and count == 0:
            cache.state = self.before
        elif extra > 0:
            cache.trim(extra)
            if self.before:
                cache.keys, cache.values = cache.keys[:, :, :-extra], cache.values[:, :, :-extra]
        self.begin(0, False)


class _Snapshot:
    """For any other cache: a whole pass can be undone, but no part of one."""

    def __init__(self, cache: Any) -> None:
        self.cache = cache
        self.begin(0, False)

    def begin(self, tokens: int, provisional: bool) -> None:
        fields = vars(self.cache).items()
        self.before = {name: list(v) if isinstance(v, list) else v for name, v in fields}

    def commit(self, count: int) -> None:
        if count == 0:
            vars(self.cache).update(self.before)
        self.begin(0, False)


def leaves(caches: Any) -> Iterator[Any]:
    for cache in caches:
        yield from leaves(cache.caches) if isinstance(cache, CacheList) else [cache]


def _stock(cache: Any) -> Any:
    return cache.settle() if isinstance(cache, _STAND_INS) else cache


def _state_copy(cache: Any) -> Any:
    own = deepcopy(_stock(cache))
    if isinstance(_rollback(cache), _Window):  # which still holds all the tokens of its last pass
        return WindowCache(own).settle()
    return own


def _refilled(cache: Any, kv: Iterator[Any], states: Iterator[Any]) -> Any:
    if isinstance(cache, CacheList):
        return CacheList(*(_refilled(part, kv, states) for part in cache.caches))
    stock = next(kv if is_trimmable(cache) else states)
    return cache.over(stock) if isinstance(cache, _STAND_INS) else stock


def _rollback(cache: Any, replays: bool = False) -> _Rollback:
    if isinstance(cache, DeltaCache):
        return cache
    if replays and type(cache) is ArraysCache:
        return Replay(cache)
    if type(cache) in (KVCache, QuantizedKVCache, ChunkedKVCache, WindowCache, TailCache):
        return _Trim(cache)
    # Over several tokens mlx-lm's mask hides the first ones, which `max_kv_size` keeps.
    return _Window(cache) if type(cache) is RotatingKVCache and not cache.keep else _Snapshot(cache)


class Caches:
    """`layers` goes to the model. `settle` puts stock caches back into the list that was given."""

    layers: list[Any]

    def __init__(self, stock: list[Any], layers: list[Any], replays: bool = False) -> None:
        """`replays` says that the model's recurrent layers note their calls for a `Replay`."""
        self._stock, self._replays = stock, replays
        self._use(layers)

    @property
    def length(self) -> int:
        """Tokens held, or 0 if no layer counts them."""
        return max((getattr(cache, "offset", 0) for cache in leaves(self.layers)), default=0)

    @property
    def obstacle(self) -> str | None:
        """The kind of cache, if any, that cannot take back part of a pass."""
        stuck = (type(r.cache).__name__ for r in self._rollbacks if isinstance(r, _Snapshot))
        return next(stuck, None)

    @property
    def trimmable(self) -> bool:
        return all(map(is_trimmable, leaves(self.layers)))

    @property
    def empty(self) -> bool:
        offsets = [cache.offset for cache in leaves(self.layers) if hasattr(cache, "offset")]
        return not (any(offsets) if offsets else arrays_of(self.layers))

    @property
    def quantised(self) -> bool:
        return any(isinstance(cache, QuantizedKVCache) for cache in self.layers)

    def begin(self, tokens: int, provisional: bool) -> None:
        """Call before a pass. Only a `provisional` one may later be committed in part."""
        for rollback in self._rollbacks:
            rollback.begin(tokens, provisional)

    def commit(self, count: int) -> None:
        for rollback in self._rollbacks:
            rollback.commit(count)

    def keys_and_values(self, layer: int, start: int, end: int) -> tuple[mx.array, mx.array]:
        """A layer's keys and values at these positions, whatever a pass has put after them."""
        cache = self.layers[layer]
        cache = WindowCache(cache) if type(cache) is RotatingKVCache else cache
        first = cache.first if isinstance(cache, WindowCache) else 0
        span = slice(max(0, start - first), end - first)
        keys, values = tree_map(lambda part: part[:, :, span], cache.keys_and_values())
        if isinstance(cache, QuantizedKVCache):
            packing = {"group_size": cache.group_size, "bits": cache.bits}
            return mx.dequantize(*keys, **packing), mx.dequantize(*values, **packing)
        return keys, values

    def quantise(self, bits: int, group_size: int) -> None:
        """Call between passes."""
        packing = {"group_size": group_size, "bits": bits}
        # All at once, or an interrupt could leave the prefix cache a mixture.
        self._use(
            [c.to_quantized(**packing) if hasattr(c, "to_quantized") else c for c in self.layers]
        )

    def kv(self) -> list[Any]:
        """Copies of the trimmable caches. Like those of `states`, they share the buffers."""
        return [detached(cache) for cache in leaves(self.layers) if is_trimmable(cache)]

    def states(self) -> list[Any]:
        """Stock copies of the other caches. Call between passes."""
        return [_state_copy(c) for c in leaves(self.layers) if not is_trimmable(c)]

    def restore(self, kv: list[Any], states: list[Any]) -> None:
        """Go on from copies made earlier, which stay as they are."""
        sources = iter(kv), iter(deepcopy(states))
        self._use([_refilled(cache, *sources) for cache in self.layers])

    def fork(self, tails: bool) -> "Caches":
        """Caches that go on from these and leave them as they are. Call between passes.

        With `tails`, new keys and values go to short buffers of their own, which spares a copy.
        """
        kv = (
            TailCache(cache) if tails and type(cache) is KVCache else deepcopy(cache)
            for cache in leaves(self.layers)
            if is_trimmable(cache)
        )
        states = iter(self.states())
        return Caches([], [_refilled(cache, kv, states) for cache in self.layers], self._replays)

    def evaluate(self, by_layer: bool = False) -> None:
        """Ctrl-C is heard only between evaluations, so a long pass is best run `by_layer`."""
        states = [cache.state for cache in self.layers]
        for done, following in pairwise(states if by_layer else ()):
            mx.async_eval(following)  # the device has work while the host waits
            mx.eval(done)
        mx.eval(states)

    def settle(self) -> None:
        self.layers = list(map(_stock, self.layers))
        self._stock[:] = self.layers
        self.evaluate()  # a lazy array could not be used from another thread

    def _use(self, layers: list[Any]) -> None:
        self.layers = layers
        self._rollbacks = [_rollback(cache, self._replays) for cache in leaves(layers)]
