"""A gated-delta layer's cache that can take tokens back."""

from collections.abc import Sequence
from typing import NamedTuple

import mlx.core as mx
from mlx_lm.models.cache import ArraysCache

from ..kernels import DeltaInputs, DeltaWeights, Kernels, Tree

Start = tuple[mx.array, mx.array, DeltaInputs | None, int]  # state, window, past and accepted


class _Snapshot(NamedTuple):
    window: mx.array | None  # the convolution's last inputs
    state: mx.array | None
    past: DeltaInputs | None = None  # tokens that those two have not taken in
    accepted: int = 0  # how many of them they will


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

    def run(self, inputs: DeltaInputs, weights: DeltaWeights) -> mx.array:
        """The layer between its projections."""
        held, commit = self.read(weights, inputs.qkv)
        tree = self._drafts if self._drafts and not self._drafts.is_chain else None
        out, state, window = self._kernels.gated_delta_layer(*held, inputs, weights, commit, tree)
        self.write(state, window, inputs)
        return out

    def read(self, weights: DeltaWeights, like: mx.array) -> tuple[Start, bool]:
        """What `gated_delta_layer` starts from in this pass, and whether it is to commit."""
        window, state, past, accepted = self._before
        if window is None or state is None:
            channels, taps, _ = weights.conv.shape
            window = mx.zeros((1, taps - 1, channels), like.dtype)
            state = mx.zeros((1, len(weights.a_log), len(weights.norm.gain), weights.key_size))
        self._weights = weights
        return (state, window, past, accepted), self._drafts is None

    def write(self, state: mx.array, window: mx.array, inputs: DeltaInputs) -> None:
        """Take what `gated_delta_layer` made of these `inputs`."""
        self._now = _Snapshot(window, state, inputs if self._drafts else None)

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
        window, state, past, accepted = self._now
        if past and accepted and state is not None and window is not None:
            _, state, window = self._kernels.gated_delta_layer(
                state, window, None, 0, past.first(accepted), self._weights, True
            )
        self._stock.cache = [window, state]
        return self._stock
