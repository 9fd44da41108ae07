"""What the linear kernels take, and how they are called."""

from collections.abc import Callable
from typing import Any

import mlx.core as mx

from ..cases import Case, tokens_of
from ..operands import Weight
from .grids import Settings

Program = Callable[..., list[mx.array]]  # what `mx.fast.metal_kernel` or `cuda_kernel` returns

# The formats that the kernels unpack.
FLOATS = (mx.float16, mx.bfloat16, mx.float32)
BITS = (4, 8)
GROUP_SIZES = (32, 64, 128)


def shape(x: mx.array, weight: Weight) -> tuple[Any, ...]:
    dtype, bits, group_size, sizes = weight.layout
    # The kernels trust the sizes, so a mismatch is left for stock MLX to report.
    fits = dtype is not None and dtype == x.dtype and sizes[1:] == x.shape[-1:]
    return dtype, bits, group_size, sizes[0], sizes[-1], fits


def case(x: mx.array, weight: Weight) -> Case:
    return Case("matmul", shape(x, weight), tokens_of(x))


def takes(shape: tuple[Any, ...], widths: tuple[int, ...] = BITS) -> bool:
    dtype, bits, group_size, outputs, inputs, matching = shape[:6]
    known = bits == 0 or (bits in widths and group_size in GROUP_SIZES)
    # One output could have under 8 words, which Metal would get in another address space.
    return matching and known and dtype in FLOATS and outputs > 1 and inputs % 16 == 0


def buffers(weight: Weight) -> tuple[Any, ...]:
    """A plain matrix stands in for the scales and biases, which are then never read."""
    if weight.scales is None:
        return (weight.matrix,) * 3
    return weight.matrix, weight.scales, weight.biases


def run(program: Program, settings: Settings, x: mx.array, *weights: Weight) -> mx.array:
    [y] = program(
        inputs=[x, *(buffer for weight in weights for buffer in buffers(weight))],
        output_shapes=[(*x.shape[:-1], len(weights[0].matrix))],
        output_dtypes=[x.dtype],
        **settings,
    )
    return y if weights[0].bias is None else y + weights[0].bias
