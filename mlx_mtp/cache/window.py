"""A sliding layer's cache that can take rows back."""

from typing import Any

import mlx.core as mx
from mlx_lm.models.cache import KVCache, RotatingKVCache


class WindowCache:
    """Stands in for mlx-lm's `RotatingKVCache` during a generation.

    That one is a ring, which it copies whole for every pass of several rows. This one appends in
    time order, and copies the window only when the slack behind it has run out.
    """

    def __init__(self, stock: RotatingKVCache) -> None:
        self._stock, self.max_size = stock, stock.max_size
        rows = KVCache()
        if not stock.empty():
            keys, values = map(stock._temporal_order, (stock.keys, stock.values))
            rows.state = keys, values, keys.shape[2]
        # The rows, and the position of their first: one field, so an interrupt cannot part them.
        self._held = rows, stock.offset - rows.offset

    def over(self, stock: RotatingKVCache) -> "WindowCache":
        return WindowCache(stock)

    @property
    def first(self) -> int:
        return self._held[1]

    @property
    def offset(self) -> int:
        rows, first = self._held
        return first + rows.offset

    @property
    def state(self) -> Any:
        return self._held[0].state

    def keys_and_values(self) -> tuple[mx.array, mx.array]:
        """From position `first`, which is a whole window before the last pass, or more."""
        return self._held[0].keys_and_values()

    def update_and_fetch(self, keys: mx.array, values: mx.array) -> tuple[mx.array, mx.array]:
        rows = self._held[0]
        if rows.offset > self.max_size and rows.offset + keys.shape[2] > rows.keys.shape[2]:
            rows = KVCache.from_state((*self._window(), self.max_size))
            self._held = rows, self.offset - self.max_size
        start = max(0, rows.offset + 1 - self.max_size)
        keys, values = rows.update_and_fetch(keys, values)
        return keys[:, :, start:], values[:, :, start:]

    def make_mask(self, rows: int, **options: Any) -> Any:
        """The ring's mask for several rows is for this order too. One row sees all it is given."""
        window = options.get("window_size") or self.max_size
        if rows == 1 and window < (seen := min(self.offset + 1, self.max_size)):
            return mx.arange(seen) >= seen - window
        return None if rows == 1 else RotatingKVCache.make_mask(self, rows, **options)

    def trim(self, count: int) -> None:
        """Take back rows of the last pass."""
        self._held[0].trim(count)

    def to_quantized(self, **packing: int) -> Any:
        """Refused, as mlx-lm refuses it."""
        return self._stock.to_quantized(**packing)

    def settle(self) -> RotatingKVCache:
        """The stock cache, brought up to the last row kept."""
        if self.offset:
            keys, values = map(mx.contiguous, self._window())
            self._stock.state = keys, values, self.offset, 0, self.max_size, keys.shape[2]
        return self._stock

    def _window(self) -> list[mx.array]:
        return [part[:, :, -self.max_size :] for part in self.keys_and_values()]
