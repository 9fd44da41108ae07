"""Launches the few-row linear kernels. A launch is `(form, width, SIMD-groups)`."""

import functools
from typing import Any

import mlx.core as mx

from ..backend import Case, Launch
from ..operands import Weight
from .sources import BITS, FLOATS, GROUP_SIZES, Kernel

VECTOR, MATRIX = 0, 1

# The count of SIMD-groups is read at run time, so only a new form or width compiles again. The
# threadgroup memory of linear.h holds 8 of them in the vector form and 4 in the matrix form.
_BY_ROWS: dict[int, tuple[Launch, ...]] = {
    2: ((VECTOR, 16, 4), (VECTOR, 16, 2), (VECTOR, 32, 4)),
    3: ((VECTOR, 16, 4), (VECTOR, 16, 2), (VECTOR, 16, 8)),
    4: ((VECTOR, 16, 4), (VECTOR, 16, 2), (VECTOR, 16, 8), (VECTOR, 8, 4), (MATRIX, 32, 4)),
    8: ((MATRIX, 32, 4), (MATRIX, 32, 2), (MATRIX, 16, 4)),
    16: ((MATRIX, 16, 4), (MATRIX, 16, 2)),
}


def shape(x: mx.array, weight: Weight) -> tuple[Any, ...]:
    matrix, _, scales, biases, bits, group_size = weight
    if scales is None:
        same = matrix.dtype == x.dtype
    else:
        same = biases is not None and scales.dtype == biases.dtype == x.dtype
    # The kernels trust the sizes, so a mismatch is left for stock MLX to report.
    fits = matrix.ndim == 2 and matrix.shape[1] * 32 == x.shape[-1] * (bits or 32)
    return x.dtype, bits, group_size, matrix.shape[0], x.shape[-1], same and fits


def pair_shape(x: mx.array, gate: Weight, up: Weight) -> tuple[Any, ...]:
    first = shape(x, gate)
    fusable = first == shape(x, up) and gate.bias is None and up.bias is None
    return *first[:-1], first[-1] and fusable


def takes(shape: tuple[Any, ...]) -> bool:
    dtype, bits, group_size, outputs, inputs, matching = shape[:6]
    known = bits == 0 or (bits in BITS and group_size in GROUP_SIZES)
    # One output could have under 8 words, which MLX would put in another address space.
    return matching and known and dtype in FLOATS and outputs > 1 and inputs % 16 == 0


def launches(case: Case) -> tuple[Launch, ...]:
    return _BY_ROWS.get(case.rows, ()) if takes(case.shape) else ()


def buffers(weight: Weight) -> tuple[Any, ...]:
    """A plain matrix stands in for the scales and biases, which are then never read."""
    if weight.scales is None:
        return (weight.matrix,) * 3
    return weight.matrix, weight.scales, weight.biases


@functools.cache
def settings(case: Case, launch: Launch) -> dict[str, Any]:
    """The arguments of a launch that all calls of a case share."""
    dtype, bits, group_size, outputs = case.shape[:4]
    form, width, simds = launch
    rows = case.rows if form == VECTOR else max(case.rows, 8)
    template = {"T": dtype, "BITS": bits, "GROUP": group_size, "ROWS": rows, "WIDTH": width}
    return {
        "template": list(template.items()),
        "grid": (32 * simds, -(-outputs // width), 1),
        "threadgroup": (32 * simds, 1, 1),
    }


def run(kernel: Kernel, case: Case, launch: Launch, x: mx.array, *weights: Any) -> mx.array:
    """`weights` are the `buffers` of each matrix."""
    return kernel(
        inputs=[x, *weights],
        output_shapes=[(*x.shape[:-1], case.shape[3])],
        output_dtypes=[x.dtype],
        **settings(case, launch),
    )[0]
