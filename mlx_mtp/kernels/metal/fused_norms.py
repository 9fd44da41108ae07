"""The kernels that join a norm to its neighbour. A launch is `(SIMD-groups,)`."""

import functools
import math
from typing import Any

import mlx.core as mx
import mlx.nn as nn

from .. import examples
from ..backend import Launch, Op
from ..cases import Case, token_bucket, tokens_of
from ..gpu import GpuKernels, grids
from ..gpu.linear import FLOATS
from ..operands import Norm
from ..reference import Kernels
from .scalars import scalar


def _add_case(x: mx.array, y: mx.array, norm: Norm) -> Case:
    dtype, shape = x.dtype, x.shape
    taken = dtype == y.dtype == norm.gain.dtype and shape == y.shape and norm.gain.size == shape[-1]
    return Case("add_norm", (dtype, shape[-1], taken), tokens_of(x))


def _add_launches(backend: GpuKernels, case: Case) -> tuple[Launch, ...]:
    dtype, width, taken = case.shape
    return ((8,), (4,)) if taken and dtype in FLOATS and width % 8 == 0 < width else ()


def _add(
    backend: GpuKernels, case: Case, launch: Launch, x: mx.array, y: mx.array, norm: Norm
) -> list[mx.array]:
    (dtype, width, _), (simds,), shape = case.shape, launch, x.shape
    return backend.program("add_norm")(
        inputs=[x, y, norm.gain, scalar(norm.eps)],
        template=[("T", dtype), ("SIMDS", simds)],
        grid=(32 * simds, x.size // width, 1),
        threadgroup=(32 * simds, 1, 1),
        output_shapes=[shape, shape],
        output_dtypes=[dtype, dtype],
    )


def _rope_case(
    queries: mx.array, keys: mx.array, norms: tuple[Norm, Norm], rope: Any, position: Any
) -> Case:
    (batch, tokens, heads, size), dtype = queries.shape, queries.dtype
    (query_gain, eps), (key_gain, key_eps) = norms
    taken = (
        type(rope) is nn.RoPE
        and not rope.traditional
        and type(position) is int
        and batch == 1
        and eps == key_eps
        and dtype == keys.dtype == query_gain.dtype == key_gain.dtype
        and size == keys.shape[3] == query_gain.size == key_gain.size
    )
    shape = dtype, heads + keys.shape[2], size, rope.dims if taken else 0
    return Case("norm_rope", shape, token_bucket(tokens))


def _rope_launches(backend: GpuKernels, case: Case) -> tuple[Launch, ...]:
    dtype, _, size, turned = case.shape
    return ((1,),) if dtype in FLOATS and size >= 8 and turned % 2 == 0 < turned <= size else ()


@functools.cache
def _rope_settings(case: Case, tokens: int) -> grids.Settings:
    dtype, heads, size, turned = case.shape
    settings = grids.settings({"T": dtype, "D": size, "TURNED": turned}, 1, (32, heads, tokens))
    return settings | {"output_dtypes": [dtype, dtype]}


def _rope(
    backend: GpuKernels,
    case: Case,
    launch: Launch,
    queries: mx.array,
    keys: mx.array,
    norms: tuple[Norm, Norm],
    rope: Any,
    position: int,
) -> list[mx.array]:
    _, tokens, heads, size = queries.shape
    numbers = norms[0].eps, math.log2(rope.base), float(rope.scale), position
    return backend.program("norm_rope")(
        inputs=[queries, keys, norms[0].gain, norms[1].gain, *map(scalar, numbers)],
        output_shapes=[(1, heads, tokens, size), (1, keys.shape[2], tokens, size)],
        **_rope_settings(case, tokens),
    )


ADD_NORM = Op(Kernels.add_norm, examples.activations, _add_case, _add_launches, _add)
NORM_ROPE = Op(Kernels.norm_rope, examples.norm_rope, _rope_case, _rope_launches, _rope)
