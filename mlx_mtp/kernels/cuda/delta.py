"""The gated delta rule."""

import mlx.core as mx

from .. import examples
from ..backend import Launch, Op
from ..cases import Case, token_bucket
from ..gpu import GpuKernels, grids
from ..gpu.linear import FLOATS
from ..gpu.scalars import table
from ..operands import DeltaWrites
from ..reference import Kernels
from ..tree import Tree


def _case(
    state: mx.array,
    past: object,
    accepted: int,
    queries: mx.array,
    writes: DeltaWrites,
    commit: bool,
    tree: Tree | None = None,
) -> Case:
    batch, count, key_heads, key_size = queries.shape
    heads, size = writes.values.shape[2:]
    taken = (
        batch == 1
        and state.dtype == mx.float32
        and state.shape == (1, heads, size, key_size)
        and writes.keys.dtype == queries.dtype
        and writes.decay.ndim == 3
        and heads % key_heads == 0
    )
    shape = queries.dtype, key_heads, heads, key_size, size, bool(tree), taken
    return Case("gated_delta", shape, token_bucket(count))


def _launches(backend: GpuKernels, case: Case) -> tuple[Launch, ...]:
    dtype, _, _, key_size, *_, taken = case.shape
    return grids.delta_launches(key_size) if taken and dtype in FLOATS else ()


def _run(
    backend: GpuKernels,
    case: Case,
    launch: Launch,
    state: mx.array,
    past: DeltaWrites | None,
    accepted: int,
    queries: mx.array,
    writes: DeltaWrites,
    commit: bool,
    tree: Tree | None = None,
) -> tuple[mx.array, mx.array]:
    if past is None:
        past, accepted = writes, 0
    # The kernel takes strides for the rest, which spares a copy of each slice.
    whole = map(mx.contiguous, (state, queries, writes.keys, past.keys))
    paths, accepted = table(*tree.path_bits if tree else ()), min(accepted, past.keys.shape[1])
    out, saved = backend.program("gated_delta")(
        inputs=[*whole, *writes[1:], *past[1:], paths, accepted, int(commit)],
        output_shapes=[writes.values.shape, state.shape],
        output_dtypes=[queries.dtype, mx.float32],
        **grids.delta(queries.dtype, state.shape, launch, bool(tree)),
    )
    return out, saved


GATED_DELTA = Op(Kernels.gated_delta, examples.gated_delta, _case, _launches, _run)
