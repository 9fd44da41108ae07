"""The router and the experts of an MoE layer.

A launch of the experts is `(outputs per threadgroup, SIMD-groups of the first kernel)`.
"""

import functools
import math

import mlx.core as mx

from .. import examples
from ..backend import EXPERTS, Launch, Op
from ..cases import Case, token_bucket
from ..gpu import GpuKernels, grids, linear
from ..gpu.linear import FLOATS
from ..moe import experts_case
from ..operands import Weight
from ..reference import Kernels

_BITS = 3, 4, 5, 6, 8
_MOST_EXPERTS = 1024  # a lane holds a 32nd of the logits in registers
_MOST_CHOSEN = 32  # and one chosen expert
_MOST_WEIGHTS = 2**32 * 8  # runs of 8 weights or more are counted in 32 bits


def _route_case(logits: mx.array, top_k: int, normalise: bool) -> Case:
    *batch, tokens, experts = logits.shape
    return Case(
        "route", (logits.dtype, experts, top_k, normalise, batch == [1]), token_bucket(tokens)
    )


def _route_launches(backend: GpuKernels, case: Case) -> tuple[Launch, ...]:
    dtype, experts, top_k, _, taken = case.shape
    fits = 0 < top_k <= min(experts, _MOST_CHOSEN) and experts <= _MOST_EXPERTS
    return ((1,),) if taken and fits and dtype in FLOATS else ()


@functools.cache
def _route_settings(case: Case, tokens: int) -> grids.Settings:
    dtype, experts, top_k, normalise, _ = case.shape
    template = {"T": dtype, "EXPERTS": experts, "TOP": top_k, "NORMALISE": bool(normalise)}
    outputs = {"output_shapes": [(1, tokens, top_k)] * 2, "output_dtypes": [mx.uint32, dtype]}
    return grids.settings(template, 1, (32, tokens)) | outputs


def _route(
    backend: GpuKernels, case: Case, launch: Launch, logits: mx.array, *_: object
) -> list[mx.array]:
    return backend.program("route")(inputs=[logits], **_route_settings(case, logits.shape[1]))


def _experts_launches(backend: GpuKernels, case: Case) -> tuple[Launch, ...]:
    dtype, top_k, gate, down, taken = case.shape
    taken = taken and top_k <= _MOST_CHOSEN and math.prod(gate.shape) < _MOST_WEIGHTS
    for kind, bits, group_size, shape in (gate, down):
        taken = taken and linear.takes((dtype, bits, group_size, *shape[1:], kind == dtype), _BITS)
    return ((16, 4), (16, 2), (32, 4)) if taken else ()


@functools.cache
def _experts_settings(case: Case, launch: Launch, leading: tuple[int, ...]) -> list[grids.Settings]:
    """For each of the two kernels. `leading` is the shape of the tokens."""
    (dtype, top_k, gate, down, _), (width, simds), tokens = case.shape, launch, math.prod(leading)
    found = []
    for (_, bits, group_size, (_, outputs, inputs)), groups, count, rows in (
        (gate, simds, tokens * top_k, (*leading, top_k)),
        (down, min(top_k, 8), tokens, leading),
    ):
        template = {"T": dtype, "BITS": bits, "GROUP": group_size, "WIDTH": width}
        template |= {"INPUTS": inputs, "TOP": top_k}
        settings = grids.settings(template, groups, (32 * groups, -(-outputs // width), count))
        found.append(settings | {"output_shapes": [(*rows, outputs)], "output_dtypes": [dtype]})
    return found


def _experts(
    backend: GpuKernels,
    case: Case,
    launch: Launch,
    x: mx.array,
    indices: mx.array,
    scores: mx.array,
    gate: Weight,
    up: Weight,
    down: Weight,
) -> mx.array:
    swiglu, project = map(backend.program, ("experts_swiglu", "experts_down"))
    first, second = _experts_settings(case, launch, x.shape[:-1])
    (hidden,) = swiglu(inputs=[x, indices, *linear.buffers(gate), *linear.buffers(up)], **first)
    return project(inputs=[hidden, indices, scores, *linear.buffers(down)], **second)[0]


ROUTE = Op(Kernels.route, examples.activations, _route_case, _route_launches, _route)
ROUTED_EXPERTS = Op(
    Kernels.experts,
    examples.experts,
    experts_case,
    _experts_launches,
    _experts,
    EXPERTS,
    examples.experts_agree,
)
