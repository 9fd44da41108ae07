"""How an MLX array lies in memory."""

import math

import mlx.core as mx
import numpy as np


def raw(x: mx.array) -> np.ndarray:
    """The array's own memory as unsigned integers, with its strides."""
    return np.asarray(x.view(getattr(mx, f"uint{8 * x.itemsize}")))


def as_bound(x: mx.array, row_contiguous: bool) -> tuple[np.ndarray, list[int]]:
    """The flat memory that a kernel is given for `x`, and the strides in elements."""
    bits = raw(x)
    if row_contiguous or x.size <= 1:
        return bits.reshape(-1), [math.prod(x.shape[axis + 1 :]) for axis in range(x.ndim)]
    strides = [stride // x.itemsize for stride in bits.strides]
    if min(strides) < 0:
        raise NotImplementedError("the emulator takes no negative strides")
    span = 1 + sum((size - 1) * stride for size, stride in zip(x.shape, strides, strict=True))
    return np.lib.stride_tricks.as_strided(bits, [span], [x.itemsize]), strides
