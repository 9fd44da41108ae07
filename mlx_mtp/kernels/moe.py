"""What the backends share for routed experts: MLX's gathered product, and a call's case."""

import functools
import math
from collections.abc import Callable

import mlx.core as mx
import numpy as np

from .cases import Case, tokens_of
from .operands import Weight


def gather_matmul(x: mx.array, weight: Weight, indices: mx.array, is_sorted: bool) -> mx.array:
    """Each `(1, inputs)` matrix of `x` times the expert that `indices` names, without its bias."""
    matrix, _, scales, biases, bits, group_size, mode = weight
    rows = None if is_sorted else _numbered(x.shape[:-2])
    if scales is not None:
        packing = True, group_size, bits, mode
        return mx.gather_qmm(
            x, matrix, scales, biases, rows, indices, *packing, sorted_indices=is_sorted
        )
    if x.dtype == mx.float32 or mx.default_device() != mx.cpu:
        return mx.gather_mm(x, matrix.swapaxes(-1, -2), rows, indices, sorted_indices=is_sorted)
    # On a CPU, MLX has this product only in float32.
    if indices.size < len(matrix):  # widen only the experts in use
        matrix, indices = matrix[indices.flatten()], mx.arange(indices.size).reshape(indices.shape)
    matrix = matrix.astype(mx.float32).swapaxes(-1, -2)
    return mx.gather_mm(x.astype(mx.float32), matrix, rows, indices).astype(x.dtype)


@functools.partial(mx.compile, shapeless=True)
def geglu(gate: mx.array, up: mx.array) -> mx.array:
    """mlx-lm's, with its tanh written as a sigmoid: MLX then fuses it into one launch."""
    return mx.sigmoid(gate * (1.5957691216 + 0.0713548163 * gate * gate)) * gate * up


def gated_experts(
    gated: Callable[[mx.array, mx.array], mx.array],
    x: mx.array,
    indices: mx.array,
    scores: mx.array,
    gate: Weight,
    up: Weight,
    down: Weight,
) -> mx.array:
    """`Kernels.experts`, with `gated(gate(x), up(x))` as each expert's hidden layer."""
    x, chosen, shares = mx.expand_dims(x, (-2, -3)), mx.stop_gradient(indices), scores
    if many := indices.size >= 64:  # then MLX reads each expert once, if they come in order
        order = mx.argsort(chosen.flatten())
        x = x.flatten(0, -3)[order // indices.shape[-1]]
        chosen, shares = chosen.flatten()[order], scores.flatten()[order]
    hidden = gated(*(gather_matmul(x, weight, chosen, many) for weight in (gate, up)))
    # The scores go in here, where there are fewer numbers to multiply.
    y = gather_matmul(hidden * shares[..., None, None].astype(x.dtype), down, chosen, many)
    y = y[mx.argsort(order)] if many else y
    return y.reshape(*indices.shape, -1).sum(axis=-2)


def experts_case(
    x: mx.array, indices: mx.array, scores: mx.array, gate: Weight, up: Weight, down: Weight
) -> Case:
    """Its shape is the type, the experts for each token, two layouts, and whether all fits."""
    (*tokens, width), chosen, stack = x.shape, indices.shape, gate.layout.shape
    fits = (
        gate.layout == up.layout
        and stack[2:] == (width,)
        and down.layout.shape == (stack[0], width, stack[1])
        and chosen == scores.shape == (*tokens, chosen[-1])
        and indices.itemsize == 4
    )
    return Case("experts", (x.dtype, chosen[-1], gate.layout, down.layout, fits), tokens_of(x))


@functools.lru_cache(maxsize=256)
def _numbered(shape: tuple[int, ...]) -> mx.array:
    """Left to itself, MLX spends a launch on these indices in every product."""
    return mx.array(np.arange(math.prod(shape), dtype=np.uint32).reshape(shape))
