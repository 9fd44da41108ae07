"""A model's caches, from which the rows of the last pass can be taken back."""

from collections.abc import Iterator, Sequence
from copy import deepcopy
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

from ..kernels import TailCache, Tree
from .copies import arrays_in, arrays_of, detached, is_trimmable
from .delta import DeltaCache
from .replay import Replay
from .vlm import RollbackVlmCache
from .window import WindowCache

_STAND_INS = DeltaCache, WindowCache


class _Rollback(Protocol):
    """Takes rows of the last pass out of one cache."""

    def begin(self, tokens: int, drafts: Tree | None) -> None: ...

    def keep(self, count: int) -> None:
        """Keep the first rows. A later call may keep fewer. 0 undoes even an unfinished pass."""


class _Trim:
    """For caches that append: entries past the offset are never read."""

    def __init__(self, cache: Any) -> None:
        self.cache, self.start = cache, cache.offset

    def begin(self, tokens: int, drafts: Tree | None) -> None:
        self.start = self.cache.offset

    def keep(self, count: int) -> None:
        self.cache.trim(max(0, self.cache.offset - self.start - count))

    def move_to_front(self, path: Sequence[int]) -> Any:
        """Make these the pass's first rows. Returns their copies, which are yet to be computed."""
        kv = self.cache.entries if type(self.cache) is WindowCache else self.cache
        first = kv.offset - (self.cache.offset - self.start)
        buffers, rows = arrays_in((kv.keys, kv.values)), mx.array([first + row for row in path])
        copies = [mx.take(buffer, rows, axis=2) for buffer in buffers]
        for buffer, copy in zip(buffers, copies, strict=True):
            buffer[:, :, first : first + len(path)] = copy
        return copies


class _Window:
    """For mlx-lm's own sliding window, in models that may look inside it and so get no stand-in.

    One token goes in place. Several give it new buffers in time order, which `WindowCache` avoids.
    """

    def __init__(self, cache: RotatingKVCache) -> None:
        self.cache = cache
        self.begin(0, None)

    def begin(self, tokens: int, drafts: Tree | None) -> None:
        self.start = self.cache.offset
        self.before = self.cache.state if tokens > 1 else None

    def keep(self, count: int) -> None:
        cache, extra = self.cache, self.cache.offset - self.start - count
        if self.before and count == 0:
            cache.state = self.before
        elif extra > 0:
            cache.trim(extra)
            if self.before:
                cache.keys, cache.values = cache.keys[:, :, :-extra], cache.values[:, :, :-extra]


class _Snapshot:
    """For any other cache: a whole pass can be undone, but no part of one."""

    def __init__(self, cache: Any) -> None:
        self.cache = cache
        self.begin(0, None)

    def begin(self, tokens: int, drafts: Tree | None) -> None:
        fields = vars(self.cache).items()
        self.before = {name: list(v) if isinstance(v, list) else v for name, v in fields}

    def keep(self, count: int) -> None:
        if count == 0:
            vars(self.cache).update(self.before)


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
    if isinstance(cache, DeltaCache | RollbackVlmCache):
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
    length: int  # the tokens held. Recurrent layers do not say how many they came with.
    _before_pass: dict[int, Any]  # copies, by layer

    def __init__(self, stock: list[Any], layers: list[Any], replays: bool = False) -> None:
        """`replays` says that the model's recurrent layers note their calls for a `Replay`."""
        self._stock, self._replays = stock, replays
        self._use(layers, max((getattr(c, "offset", 0) for c in leaves(layers)), default=0))

    @property
    def without_rollback(self) -> str | None:
        """The kind of cache, if any, that cannot take back part of a pass."""
        stuck = (type(r.cache).__name__ for r in self._rollbacks if isinstance(r, _Snapshot))
        return next(stuck, None)

    @property
    def takes_trees(self) -> bool:
        kinds = KVCache, QuantizedKVCache, WindowCache, DeltaCache
        return all(type(cache) in kinds for cache in leaves(self.layers))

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

    @property
    def state(self) -> list[Any]:
        """Each layer's arrays. Evaluating them runs the passes so far, but for their outputs."""
        return [cache.state for cache in self.layers]

    def begin(self, tokens: int, drafts: Tree | None = None) -> None:
        """A pass is about to be built. Only one with `drafts` can be kept in part."""
        self._pass_start, self.length = self.length, self.length + tokens
        for rollback in self._rollbacks:
            rollback.begin(tokens, drafts)

    def keep(self, path: Sequence[int]) -> None:
        """Roll back all of the last pass but these rows, which become its first ones."""
        if path and path[-1] >= len(path):
            # A buffer that is still being read cannot be written in place, so read it right away.
            mx.async_eval([rollback.move_to_front(path) for rollback in self._rollbacks])
        for rollback in self._rollbacks:
            rollback.keep(len(path))
        self.length = self._pass_start + len(path)

    def cut(self, length: int) -> None:
        """Go back to so many tokens. Only trimmable caches go back beyond the last pass."""
        if length == self.length:
            return
        self.keep(range(max(0, length - self._pass_start)))
        layers = [self._before_pass.get(index, cache) for index, cache in enumerate(self.layers)]
        for cache in leaves(layers) if length < self.length else ():
            cache.trim(self.length - length)
        self._use(layers, length)

    # A cache that a pass has written to depends on that pass, even after a rollback. So to give up
    # a long pass halfway, the layers that it has not reached need copies from before it.

    def copy_before_pass(self) -> None:
        self._before_pass = dict(enumerate(deepcopy(self.layers)))

    def reached(self, layer: int) -> None:
        self._before_pass.pop(layer, None)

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
        layers = [
            c.to_quantized(**packing) if hasattr(c, "to_quantized") else c for c in self.layers
        ]
        self._use(layers, self.length)

    def kv(self) -> list[Any]:
        """Copies of the trimmable caches. Like those of `states`, they share the buffers."""
        return [detached(cache) for cache in leaves(self.layers) if is_trimmable(cache)]

    def states(self) -> list[Any]:
        """Stock copies of the other caches. Call between passes."""
        return [_state_copy(c) for c in leaves(self.layers) if not is_trimmable(c)]

    def restore(self, kv: list[Any], states: list[Any], length: int) -> None:
        """Go on from copies made earlier, which stay as they are."""
        sources = iter(kv), iter(deepcopy(states))
        self._use([_refilled(cache, *sources) for cache in self.layers], length)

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

    def settle(self) -> None:
        self._use([*map(_stock, self.layers)], self.length)
        self._stock[:] = self.layers
        mx.eval(self.state)  # a lazy array could not be used from another thread

    def clear(self) -> None:
        """Let go of the layers, which stay as they are for whoever else holds them."""
        self._stock = []
        self._use([], 0)

    def _use(self, layers: list[Any], length: int) -> None:
        self.layers, self.length, self._pass_start = layers, length, length
        self._before_pass = {}
        self._rollbacks = list[Any](_rollback(cache, self._replays) for cache in leaves(layers))
