"""A sliding layer's cache that can take tokens back."""

from typing import Any

import mlx.core as mx
from mlx_lm.models.cache import KVCache, RotatingKVCache

from ..kernels import WindowMask


class WindowCache:
    """Stands in for mlx-lm's `RotatingKVCache` during a generation.

    That one is a ring, which it copies whole for every pass of several tokens. This one appends in
    time order, and copies the window only when the slack behind it has run out.
    """

    def __init__(self, stock: RotatingKVCache) -> None:
        self._stock, self.max_size = stock, stock.max_size
        kv = KVCache()
        if not stock.empty():
            keys, values = map(stock._temporal_order, (stock.keys, stock.values))
            kv.state = keys, values, keys.shape[2]
        # The entries and the position of the first are one field, so no interrupt can part them.
        self._held = kv, stock.offset - kv.offset

    def over(self, stock: RotatingKVCache) -> "WindowCache":
        return WindowCache(stock)

    @property
    def entries(self) -> KVCache:
        return self._held[0]

    @property
    def first(self) -> int:
        return self._held[1]

    @property
    def offset(self) -> int:
        kv, first = self._held
        return first + kv.offset

    @property
    def state(self) -> Any:
        return self.entries.state

    def keys_and_values(self) -> tuple[mx.array, mx.array]:
        """From position `first`, which is a whole window before the last pass, or more."""
        return self.entries.keys_and_values()

    def update_and_fetch(self, keys: mx.array, values: mx.array) -> tuple[mx.array, mx.array]:
        kv = self.entries
        if kv.offset > self.max_size and kv.offset + keys.shape[2] > kv.keys.shape[2]:
            kv = KVCache.from_state((*self._window(), self.max_size))
            self._held = kv, self.offset - self.max_size
        start = max(0, kv.offset + 1 - self.max_size)
        keys, values = kv.update_and_fetch(keys, values)
        return keys[:, :, start:], values[:, :, start:]

    def make_mask(self, tokens: int, **options: Any) -> Any:
        """The ring's mask for several tokens fits this order too. One sees all it is given."""
        window = options.get("window_size") or self.max_size
        if tokens == 1 and window < (seen := min(self.offset + 1, self.max_size)):
            return mx.arange(seen) >= seen - window
        if tokens == 1:
            return None
        return WindowMask(RotatingKVCache.make_mask(self, tokens, **options), window)

    def trim(self, count: int) -> None:
        """Take back tokens of the last pass."""
        self.entries.trim(count)

    def settle(self) -> RotatingKVCache:
        """The stock cache, brought up to the last token kept."""
        if self.offset:
            keys, values = map(mx.contiguous, self._window())
            self._stock.state = keys, values, self.offset, 0, self.max_size, keys.shape[2]
        return self._stock

    def _window(self) -> list[mx.array]:
        return [part[:, :, -self.max_size :] for part in self.keys_and_values()]
