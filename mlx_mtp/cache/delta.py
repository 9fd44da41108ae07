"""A gated-delta layer's cache that can take rows back."""

from typing import NamedTuple

import mlx.core as mx
from mlx_lm.models.cache import ArraysCache

from ..kernels import DeltaRows, Kernels


class _Held(NamedTuple):
    window: mx.array | None  # the convolution's last inputs
    state: mx.array | None
    past: DeltaRows | None = None  # rows that `state` has not taken in
    kept: int = 0  # how many of them it will


class DeltaCache:
    """Stands in for mlx-lm's `ArraysCache` during a generation, by deferred commit.

    A recurrent state cannot be trimmed. So a pass with drafts leaves the state as it was and
    holds on to its rows, and the next pass applies the kept ones before its own.
    """

    def __init__(self, stock: ArraysCache, kernels: Kernels) -> None:
        self._stock, self._kernels = stock, kernels
        self._before = self._now = _Held(*stock.cache)
        self._rows, self._provisional = 0, False

    def over(self, stock: ArraysCache) -> "DeltaCache":
        return DeltaCache(stock, self._kernels)

    def begin(self, rows: int, provisional: bool) -> None:
        self._before, self._rows, self._provisional = self._now, rows, provisional

    def extend_window(self, inputs: mx.array, history: int) -> mx.array:
        """The convolution's inputs: `history` earlier rows, then the new ones."""
        window = self._before.window
        if window is None:
            window = mx.zeros((1, history, inputs.shape[-1]), inputs.dtype)
        self._history, self._inputs = history, mx.concatenate([window, inputs], axis=1)
        return self._inputs

    def run(self, queries: mx.array, rows: DeltaRows) -> mx.array:
        _, state, past, kept = self._before
        if state is None:
            state = mx.zeros((1, *rows.values.shape[2:], rows.keys.shape[-1]))
        commit = not self._provisional
        out, state = self._kernels.gated_delta(state, past, kept, queries, rows, commit)
        if commit:
            # A copy, since a slice would keep a whole prefill chunk alive.
            self._now = _Held(mx.contiguous(self._inputs[:, self._rows :]), state)
        else:
            self._now = _Held(self._inputs, state, rows)
        del self._inputs
        return out

    def commit(self, count: int) -> None:
        """End the pass with its first `count` rows."""
        window, state, past, _ = self._now
        if count == 0:
            self._now = self._before
        elif self._provisional and window is not None:
            self._now = _Held(window[:, count : count + self._history], state, past, count)
        self._before, self._provisional = self._now, False

    @property
    def state(self) -> tuple[mx.array | None, ...]:
        """What to evaluate after a prefill chunk, as with mlx-lm's caches."""
        return self._now[:2]

    def settle(self) -> ArraysCache:
        """The stock cache, brought up to the last row kept."""
        window, state, past, kept = self._now
        if past is not None and state is not None and window is not None:
            rows = past.first(kept)
            _, state = self._kernels.gated_delta(state, None, 0, rows.keys, rows, commit=True)
            window = mx.contiguous(window)
        self._stock.cache = [window, state]
        return self._stock
