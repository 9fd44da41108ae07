"""What the linear kernels take, and how they are called."""

from collections.abc import Callable
from typing import Any

import mlx.core as mx

from ..operands import Weight
from .grids import Settings

Kernel = Callable[..., list[mx.array]]

# The formats that the kernels unpack.
FLOATS = (mx.float16, mx.bfloat16, mx.float32)
BITS = (4, 8)
GROUP_SIZES = (32, 64, 128)


def shape(x: mx.array, weight: Weight) -> tuple[Any, ...]:
    dtype, bits, group_size, sizes = weight.layout
    # The kernels trust the sizes, so a mismatch is left for stock MLX to report.
    fits = dtype is not None and dtype == x.dtype and sizes[1:] == x.shape[-1:]
    return dtype, bits, group_size, sizes[0], sizes[-1], fits


def pair_shape(x: mx.array, gate: Weight, up: Weight) -> tuple[Any, ...]:
    first = shape(x, gate)
    fusable = gate.layout == up.layout and gate.bias is None and up.bias is None
    return *first[:-1], first[-1] and fusable


def takes(shape: tuple[Any, ...]) -> bool:
    dtype, bits, group_size, outputs, inputs, matching = shape[:6]
    known = bits == 0 or (bits in BITS and group_size in GROUP_SIZES)
    # One output could have under 8 words, which Metal would get in another address space.
    return matching and known and dtype in FLOATS and outputs > 1 and inputs % 16 == 0


def buffers(weight: Weight) -> tuple[Any, ...]:
    """A plain matrix stands in for the scales and biases, which are then never read."""
    if weight.scales is None:
        return (weight.matrix,) * 3
    return weight.matrix, weight.scales, weight.biases


def run(kernel: Kernel, settings: Settings, x: mx.array, *weights: Any) -> mx.array:
    """`weights` are the `buffers` of each matrix."""
    return kernel(
        inputs=[x, *weights],
        output_shapes=[(*x.shape[:-1], weights[0].shape[0])],
        output_dtypes=[x.dtype],
        **settings,
    )[0]
