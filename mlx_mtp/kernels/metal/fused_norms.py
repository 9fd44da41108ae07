"""The kernels that join a norm to its neighbour. A launch is `(SIMD-groups,)`."""

import functools
import math
from typing import Any

import mlx.core as mx
import mlx.nn as nn
from mlx_lm.models.rope_utils import Llama3RoPE, ProportionalRoPE

from .. import examples
from ..backend import Launch, Op
from ..cases import Case, token_bucket, tokens_of
from ..gpu import GpuKernels, grids
from ..gpu.linear import FLOATS
from ..gpu.scalars import scalar, table
from ..operands import Norm, unshifted
from ..reference import Kernels
from ..tree import TreeRope


def _add_case(
    x: mx.array, y: mx.array, norm: Norm, y_norm: Norm | None = None, scale: mx.array | None = None
) -> Case:
    dtype, shape = x.dtype, x.shape
    taken = dtype == y.dtype and shape == y.shape and _fit(x, norm, y_norm or norm)
    taken = taken and (scale is None or (bool(y_norm) and scale.dtype == dtype))
    return Case("add_norm", (dtype, shape[-1], bool(y_norm), scale is None, taken), tokens_of(x))


def _fit(x: mx.array, first: Norm, second: Norm) -> bool:
    (one, eps), (other, other_eps) = first, second
    sized = x.shape[-1:] == one.shape == other.shape
    return sized and eps == other_eps and x.dtype == one.dtype == other.dtype


def _add_launches(backend: GpuKernels, case: Case) -> tuple[Launch, ...]:
    dtype, width, *_, taken = case.shape
    return ((8,), (4,)) if taken and dtype in FLOATS and width % 8 == 0 < width else ()


def _add(
    backend: GpuKernels,
    case: Case,
    launch: Launch,
    x: mx.array,
    y: mx.array,
    norm: Norm,
    y_norm: Norm | None = None,
    scale: mx.array | None = None,
) -> list[mx.array]:
    (dtype, width, normed, *_), (simds,), shape = case.shape, launch, x.shape
    scale = table(1, dtype=dtype) if scale is None else scale
    return backend.program("add_norm")(
        inputs=[x, y, norm.gain, (y_norm or norm).gain, scale, scalar(norm.eps)],
        template=[("T", dtype), ("SIMDS", simds), ("NORMED", normed)],
        grid=(32 * simds, x.size // width, 1),
        threadgroup=(32 * simds, 1, 1),
        output_shapes=[shape, shape],
        output_dtypes=[dtype, dtype],
    )


def _rope_case(
    queries: mx.array,
    keys: mx.array,
    norms: tuple[Norm, Norm] | None,
    rope: Any,
    position: Any,
    values: mx.array | None = None,
) -> Case:
    (batch, tokens, heads, size), dtype = queries.shape, queries.dtype
    rope, _ = unshifted(rope.rope if type(rope) is TreeRope else rope)
    taken = (
        type(rope) in (nn.RoPE, Llama3RoPE, ProportionalRoPE)
        and not rope.traditional
        and type(position) is int
        and (batch, size, dtype) == (1, keys.shape[3], keys.dtype)
        and (_fit(queries, *norms) if norms else values is None)
        and (values is None or (values.shape, values.dtype) == (keys.shape, dtype))
    )
    counts = heads, keys.shape[2], 0 if values is None else keys.shape[2]
    shape = dtype, counts, size, rope.dims if taken else 0, bool(norms), type(rope) is not nn.RoPE
    return Case("norm_rope", shape, token_bucket(tokens))


def _rope_launches(backend: GpuKernels, case: Case) -> tuple[Launch, ...]:
    dtype, _, size, turned, *_ = case.shape
    return ((1,),) if dtype in FLOATS and size >= 8 and turned % 2 == 0 < turned <= size else ()


@functools.cache
def _rope_settings(case: Case, tokens: int) -> grids.Settings:
    dtype, heads, size, _, normed, periods = case.shape
    template = {"T": dtype, "NORMED": normed, "PERIODS": periods}
    outputs = {"output_shapes": [(1, sum(heads), tokens, size)], "output_dtypes": [dtype]}
    return grids.settings(template, 1, (32, sum(heads), tokens)) | outputs


def _rope(
    backend: GpuKernels,
    case: Case,
    launch: Launch,
    queries: mx.array,
    keys: mx.array,
    norms: tuple[Norm, Norm] | None,
    rope: Any,
    position: int,
    values: mx.array | None = None,
) -> list[mx.array]:
    """The keys stand in for what the call lacks, and are then not read."""
    (first, second, third), tokens = case.shape[1], queries.shape[1]
    (query_gain, eps), (key_gain, _) = norms or [(keys, 0.0)] * 2
    positions: Any = range(position, position + tokens)
    if type(rope) is TreeRope:
        positions, rope = rope.positions(tokens, position), rope.rope
    rope, shift = unshifted(rope)
    if type(rope) is nn.RoPE:
        periods, numbers = keys, (eps, math.log2(rope.base), float(rope.scale))
    else:
        periods, numbers = rope._freqs, (eps, 0.0, 1.0)
    positions = table(*(own + shift for own in positions))
    arrays = queries, keys, values if third else keys, query_gain, key_gain, periods, positions
    [out] = backend.program("norm_rope")(
        inputs=[*arrays, *map(scalar, (rope.dims, *numbers))], **_rope_settings(case, tokens)
    )
    return [*mx.split(out, [first, first + second][: 1 + bool(third)], axis=1)]


ADD_NORM = Op(Kernels.add_norm, examples.add_norm, _add_case, _add_launches, _add)
NORM_ROPE = Op(Kernels.norm_rope, examples.norm_rope, _rope_case, _rope_launches, _rope)
