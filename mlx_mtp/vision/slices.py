"""Runs a tower a few rows at a time, which bounds its memory and lets it be stopped."""

from collections.abc import Callable
from concurrent.futures import CancelledError
from contextvars import ContextVar
from threading import Event

import mlx.core as mx
import mlx.nn as nn

stop_signal: ContextVar[Event | None] = ContextVar("stop_signal", default=None)


def slice_rows(cost: int) -> int:
    """For rows of so many multiplications each, as many as take a fraction of a second."""
    return max(1, min(2048, (2**28 if mx.default_device() == mx.cpu else 2**36) // cost))


def in_slices(compute: Callable[[mx.array], mx.array], x: mx.array, cost: int) -> mx.array:
    """`compute(x)`, if that treats each row of `[..., rows, width]` alone."""
    parts, rows = list[mx.array](), slice_rows(cost)
    for start in range(0, x.shape[-2], rows):
        if (signal := stop_signal.get()) and signal.is_set():
            raise CancelledError
        parts.append(compute(x[..., start : start + rows, :]))
        mx.eval(parts[-1])
    return mx.concatenate(parts, axis=-2)


class SlicedLinear(nn.Linear):
    def __call__(self, x: mx.array) -> mx.array:
        return in_slices(super().__call__, x, self.weight.size)
