"""A gated-delta layer in one launch. A launch is `(lanes per row of the state,)`."""

import functools
from collections.abc import Sequence
from itertools import chain
from typing import Any

import mlx.core as mx

from .. import examples
from ..backend import Launch, Op
from ..cases import Case, token_bucket
from ..gpu import GpuKernels, grids
from ..gpu.linear import FLOATS
from ..gpu.scalars import scalar, table
from ..operands import DeltaInputs, DeltaSpan, DeltaWeights
from ..reference import Kernels
from ..tree import Tree

# By head size. The state of a larger head does not fit in a threadgroup's registers.
_LANES = {32: (4,), 64: (8,), 128: (8, 16)}


def _case(
    state: mx.array,
    window: mx.array,
    past: object,
    accepted: object,
    inputs: DeltaInputs,
    weights: DeltaWeights,
    commit: bool = False,
    tree: Tree | None = None,
) -> Case:
    dtype, (batch, tokens, channels), conv = inputs.qkv.dtype, inputs.qkv.shape, weights.conv
    taps = conv.shape[1]
    taken = (
        dtype == window.dtype == conv.dtype
        and state.dtype == mx.float32
        and batch == 1
        and window.shape == (len(state), taps - 1, channels)
    )
    shape = dtype, *state.shape[1:], channels, taps, bool(tree), taken
    return Case("gated_delta_layer", shape, token_bucket(tokens))


def _batch_case(*call: Any) -> Case:
    longest = max(span.tokens for span in call[3])
    return Case("gated_delta_batch", _case(*call).shape, token_bucket(longest))


def _launches(backend: GpuKernels, case: Case) -> tuple[Launch, ...]:
    dtype, _, size, key_size, _, taps, _, taken = case.shape
    fits = taken and dtype in FLOATS and size == key_size and taps > 1
    return tuple((lanes,) for lanes in _LANES.get(size, ())) if fits else ()


@functools.cache
def _settings(case: Case, launch: Launch, requests: int) -> grids.Settings:
    (dtype, heads, size, _, _, taps, tree, _), (lanes,) = case.shape, launch
    simds = min(8, size * lanes // 32)
    template = {"T": dtype, "D": size, "TAPS": taps, "LANES": lanes, "SIMDS": simds, "TREE": tree}
    types = {"output_dtypes": [dtype, mx.float32, dtype]}
    return grids.settings(template, simds, (32 * simds, heads, requests)) | types


@functools.lru_cache(maxsize=16)
def _described(tree: Tree | None, taps: int) -> mx.array:
    rows = zip(tree.path_bits, tree.lookback(taps), strict=True) if tree else ()
    return table(*(n for path, inputs in rows for n in (path, *inputs)), dtype=mx.int32)


def _run_batch(
    backend: GpuKernels,
    case: Case,
    launch: Launch,
    states: mx.array,
    windows: mx.array,
    past: DeltaInputs,
    spans: Sequence[DeltaSpan],
    inputs: DeltaInputs,
    weights: DeltaWeights,
    tree: Tree | None = None,
) -> list[mx.array]:
    conv, a_log, dt_bias, (gain, eps), _ = weights
    tables = table(*map(int, chain(*spans))), _described(tree, conv.shape[1])
    return backend.program("gated_delta_layer")(
        inputs=[
            *(mx.contiguous(states), windows, *inputs, past.qkv, past.b, past.a),
            *(conv, a_log, dt_bias, gain, *tables, scalar(eps)),
        ],
        output_shapes=[inputs.z.shape, *((len(spans), *x.shape[1:]) for x in (states, windows))],
        **_settings(case, launch, len(spans)),
    )


def _run(backend: GpuKernels, case: Case, launch: Launch, *call: Any) -> list[mx.array]:
    state, window, past, accepted, inputs, weights, commit, *tree = call
    spans = [DeltaSpan(0, 0, accepted if past else 0, 0, inputs.qkv.shape[1], commit)]
    batch = state, window, past or inputs, spans, inputs, weights
    return _run_batch(backend, case, launch, *batch, *tree)


GATED_DELTA = tuple(
    Op(reference, example, case, _launches, run, agrees=examples.roughly_agrees)
    for reference, example, case, run in (
        (Kernels.gated_delta_layer, examples.gated_delta_layer, _case, _run),
        (Kernels.gated_delta_batch, examples.gated_delta_batch, _batch_case, _run_batch),
    )
)
