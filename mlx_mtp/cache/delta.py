"""A gated-delta layer's cache that can take tokens back."""

from collections.abc import Sequence
from itertools import accumulate
from typing import Any, NamedTuple

import mlx.core as mx
from mlx_lm.models.cache import ArraysCache

from ..kernels import DeltaInputs, DeltaSpan, DeltaWeights, Kernels, PackedCache, Tree

Start = tuple[mx.array, mx.array, DeltaInputs | None, int]  # state, window, past and accepted


Stack = tuple[mx.array, mx.array, DeltaInputs]  # the states, windows and inputs of a whole batch


class _Snapshot(NamedTuple):
    window: mx.array | None  # the convolution's last inputs
    state: mx.array | None
    past: DeltaInputs | None = None  # tokens that those two have not taken in
    accepted: int = 0  # how many of them they will
    place: tuple[Stack, int, int] | None = None  # what these are views of, the slot and first token


class DeltaCache:
    """Stands in for mlx-lm's `ArraysCache` during a generation, by deferred commit.

    A recurrent state cannot be trimmed. So a pass with drafts leaves the state as it was and
    holds on to its inputs, and the next pass applies the accepted ones before its own.
    """

    def __init__(self, stock: ArraysCache, kernels: Kernels) -> None:
        self._stock, self._kernels = stock, kernels
        self._before = self._now = _Snapshot(*stock.cache)
        self._drafts: Tree | None = None

    def over(self, stock: ArraysCache) -> "DeltaCache":
        return DeltaCache(stock, self._kernels)

    def begin(self, tokens: int, drafts: Tree | None) -> None:
        self._before, self._drafts = self._now, drafts

    @staticmethod
    def run_packed(packed: PackedCache, inputs: DeltaInputs, weights: DeltaWeights) -> mx.array:
        """`run` for each request. Where a backend can, the states stay stacked, for one launch."""
        caches: Sequence[DeltaCache] = packed.caches
        kernels, parts = caches[0]._kernels, [DeltaInputs(*p) for *p, _ in packed.split(*inputs)]
        together = len(caches) > 1 and kernels.is_on("gated_delta_batch", max(packed.lengths))
        if not together or any(cache._tree for cache in caches):
            outputs = [cache.run(part, weights) for cache, part in zip(caches, parts, strict=True)]
            return mx.concatenate(outputs, axis=1)
        held = [cache.read(weights, inputs.qkv)[0] for cache in caches]
        places = [place for cache in caches if (place := cache._before.place)]
        if len(places) < len(caches) or any(place[0] is not places[0][0] for place in places):
            places = _stacked(held, inputs)  # a request has joined
        starts = [0, *accumulate(packed.lengths)]
        spans = [
            DeltaSpan(*places[at][1:], held[at][3], starts[at], packed.lengths[at], not own._drafts)
            for at, own in enumerate(caches)
        ]
        out, states, windows = kernels.gated_delta_batch(*places[0][0], spans, inputs, weights)
        stack, views = (
            (states, windows, inputs),
            (mx.split(x, len(caches)) for x in (states, windows)),
        )
        for slot, (cache, state, window) in enumerate(zip(caches, *views, strict=True)):
            cache.write(state, window, parts[slot], (stack, slot, starts[slot]))
        return out

    @property
    def _tree(self) -> Tree | None:
        return self._drafts if self._drafts and not self._drafts.is_chain else None

    def run(self, inputs: DeltaInputs, weights: DeltaWeights) -> mx.array:
        """The layer between its projections."""
        held, commit = self.read(weights, inputs.qkv)
        out, state, window = self._kernels.gated_delta_layer(
            *held, inputs, weights, commit, self._tree
        )
        self.write(state, window, inputs)
        return out

    def read(self, weights: DeltaWeights, like: mx.array) -> tuple[Start, bool]:
        """What `gated_delta_layer` starts from in this pass, and whether it is to commit."""
        window, state, past, accepted, _ = self._before
        if window is None or state is None:
            channels, taps, _ = weights.conv.shape
            window = mx.zeros((1, taps - 1, channels), like.dtype)
            state = mx.zeros((1, len(weights.a_log), len(weights.norm.gain), weights.key_size))
        self._weights = weights
        return (state, window, past, accepted), self._drafts is None

    def write(
        self, state: mx.array, window: mx.array, inputs: DeltaInputs, place: Any = None
    ) -> None:
        """Take what `gated_delta_layer` made of these `inputs`."""
        self._now = _Snapshot(window, state, inputs if self._drafts else None, 0, place)

    def move_to_front(self, path: Sequence[int]) -> None:
        """The inputs keep their shape, so that the next pass needs no trace of its own."""
        assert self._now.past and self._drafts
        rows = [*path, *[0] * (len(self._drafts) - len(path))]
        self._now = self._now._replace(past=self._now.past.rows(rows))

    def keep(self, count: int) -> None:
        if count == 0:
            self._now = self._before
        elif self._drafts:
            self._now = self._now._replace(accepted=count)

    @property
    def state(self) -> tuple[mx.array | None, ...]:
        """What to evaluate after a prefill chunk, as with mlx-lm's caches."""
        return self._now[:2]

    def settle(self) -> ArraysCache:
        """The stock cache, brought up to the last token accepted."""
        window, state, past, accepted, place = self._now
        if past and accepted and state is not None and window is not None:
            _, state, window = self._kernels.gated_delta_layer(
                state, window, None, 0, past.first(accepted), self._weights, True
            )
        elif place:  # copies, or the cache would keep the whole batch's states alive
            state, window = mx.contiguous(state), mx.contiguous(window)  # type: ignore[arg-type]
        self._stock.cache = [window, state]
        return self._stock


def _stacked(held: Sequence[Start], like: DeltaInputs) -> list[tuple[Stack, int, int]]:
    """Each request's place in a new stack."""
    states, windows, pasts, counts = map(list, zip(*held, strict=True))
    kept = [past.first(count) for past, count in zip(pasts, counts, strict=True) if count] or [like]
    past = DeltaInputs(*(mx.concatenate(list(part), axis=1) for part in zip(*kept, strict=True)))
    stack = mx.concatenate(states), mx.concatenate(windows), past
    return [(stack, slot, sum(counts[:slot])) for slot in range(len(held))]
