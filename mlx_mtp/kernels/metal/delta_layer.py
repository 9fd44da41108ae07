"""A gated-delta layer in one launch. A launch is `(lanes per row of the state,)`."""

import functools

import mlx.core as mx

from .. import examples
from ..backend import Launch, Op
from ..cases import Case, token_bucket
from ..gpu import GpuKernels, grids
from ..gpu.linear import FLOATS
from ..gpu.scalars import scalar, table
from ..operands import DeltaInputs, DeltaWeights
from ..reference import Kernels
from ..tree import Tree

# By head size. The state of a larger head does not fit in a threadgroup's registers.
_LANES = {32: (4,), 64: (8,), 128: (8, 16)}


def _case(
    state: mx.array,
    window: mx.array,
    past: object,
    accepted: int,
    inputs: DeltaInputs,
    weights: DeltaWeights,
    commit: bool,
    tree: Tree | None = None,
) -> Case:
    dtype, (batch, tokens, channels), conv = inputs.qkv.dtype, inputs.qkv.shape, weights.conv
    taps = conv.shape[1]
    taken = (
        dtype == window.dtype == conv.dtype
        and state.dtype == mx.float32
        and window.shape == (batch, taps - 1, channels)
    )
    shape = dtype, *state.shape, channels, taps, bool(tree), taken
    return Case("gated_delta_layer", shape, token_bucket(tokens))


def _launches(backend: GpuKernels, case: Case) -> tuple[Launch, ...]:
    dtype, batch, _, size, key_size, _, taps, _, taken = case.shape
    fits = taken and dtype in FLOATS and batch == 1 and size == key_size and taps > 1
    return tuple((lanes,) for lanes in _LANES.get(size, ())) if fits else ()


@functools.cache
def _settings(case: Case, launch: Launch) -> grids.Settings:
    (dtype, _, heads, size, _, _, taps, tree, _), (lanes,) = case.shape, launch
    simds = min(8, size * lanes // 32)
    template = {"T": dtype, "D": size, "TAPS": taps, "LANES": lanes, "SIMDS": simds, "TREE": tree}
    types = {"output_dtypes": [dtype, mx.float32, dtype]}
    return grids.settings(template, simds, (32 * simds, heads)) | types


@functools.lru_cache(maxsize=16)
def _described(tree: Tree | None, taps: int) -> mx.array:
    rows = zip(tree.path_bits, tree.lookback(taps), strict=True) if tree else ()
    return table(*(n for path, inputs in rows for n in (path, *inputs)), dtype=mx.int32)


def _run(
    backend: GpuKernels,
    case: Case,
    launch: Launch,
    state: mx.array,
    window: mx.array,
    past: DeltaInputs | None,
    accepted: int,
    inputs: DeltaInputs,
    weights: DeltaWeights,
    commit: bool,
    tree: Tree | None = None,
) -> list[mx.array]:
    if past is None:
        past, accepted = inputs, 0
    conv, a_log, dt_bias, (gain, eps), _ = weights
    return backend.program("gated_delta_layer")(
        inputs=[
            *(mx.contiguous(state), window, *inputs, past.qkv, past.b, past.a),
            *(conv, a_log, dt_bias, gain, _described(tree, conv.shape[1])),
            *map(scalar, (eps, accepted, int(commit))),
        ],
        output_shapes=[inputs.z.shape, state.shape, window.shape],
        **_settings(case, launch),
    )


GATED_DELTA_LAYER = Op(
    Kernels.gated_delta_layer,
    examples.gated_delta_layer,
    _case,
    _launches,
    _run,
    agrees=examples.roughly_agrees,
)
