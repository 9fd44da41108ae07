"""The router and the experts of an MoE layer.

A launch of the experts is `(outputs per threadgroup, SIMD-groups of the first kernel)`.
"""

import functools
import math
from typing import Any

import mlx.core as mx

from .. import examples
from ..backend import EXPERTS, Launch, Op
from ..cases import Case, token_bucket
from ..gpu import GpuKernels, grids, linear
from ..gpu.linear import FLOATS
from ..gpu.scalars import scalar
from ..moe import experts_case
from ..operands import SigmoidRouter, Weight
from ..reference import Kernels

_BITS = 3, 4, 5, 6, 8
_MOST_EXPERTS = 1024  # a lane holds a 32nd of the logits in registers
_MOST_CHOSEN = 32  # and one chosen expert
_MOST_WEIGHTS = 2**32 * 8  # runs of 8 weights or more are counted in 32 bits


def _softmax_case(logits: mx.array, top_k: int, normalise: bool) -> Case:
    return _router_case("route", logits, logits.dtype, top_k, 0, 0, normalise)


def _sigmoid_case(logits: mx.array, router: SigmoidRouter) -> Case:
    _, top_k, groups, kept, _, normalise = router
    return _router_case(
        "route_sigmoid", logits, mx.float32, top_k, groups, kept, normalise and top_k > 1
    )


def _router_case(op: str, logits: mx.array, scores: mx.Dtype, *settings: int) -> Case:
    *batch, tokens, experts = logits.shape
    taken = batch == [1] and logits.dtype in FLOATS
    return Case(op, (scores, experts, *settings, logits.dtype, taken), token_bucket(tokens))


def _route_launches(backend: GpuKernels, case: Case) -> tuple[Launch, ...]:
    _, experts, top_k, groups, *_, taken = case.shape
    fits = 0 < top_k <= min(experts, _MOST_CHOSEN) and experts <= _MOST_EXPERTS
    even = groups <= 1 or (groups <= 32 and experts % groups == 0 and experts >= 2 * groups)
    return ((1,),) if taken and fits and even else ()


@functools.cache
def _route_settings(case: Case, tokens: int) -> grids.Settings:
    template = dict(
        zip(("T", "EXPERTS", "TOP", "GROUPS", "KEPT", "NORMALISE"), case.shape, strict=False)
    )
    shapes = [(1, tokens, template["TOP"])] * 2
    outputs = {"output_shapes": shapes, "output_dtypes": [mx.uint32, template["T"]]}
    return grids.settings(template, 1, (32, tokens)) | outputs


def _route(
    backend: GpuKernels, case: Case, launch: Launch, logits: mx.array, router: Any, *_: object
) -> list[mx.array]:
    bias, scale = (router.bias, router.scale) if type(router) is SigmoidRouter else (logits, 1)
    inputs = [logits, bias, scalar(float(scale))]
    return backend.program("route")(inputs=inputs, **_route_settings(case, logits.shape[1]))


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
        template |= {"INPUTS": inputs, "TOP": top_k, "GELU": case.op == "gelu_experts"}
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


_EXPERTS = Op(
    Kernels.experts,
    examples.experts,
    experts_case,
    _experts_launches,
    _experts,
    EXPERTS,
    examples.experts_agree,
)
MOE = (
    Op(Kernels.route, examples.activations, _softmax_case, _route_launches, _route),
    Op(
        Kernels.route_sigmoid,
        examples.route_sigmoid,
        _sigmoid_case,
        _route_launches,
        _route,
        agrees=examples.choices_agree,
    ),
    _EXPERTS,
    _EXPERTS._replace(
        reference=Kernels.gelu_experts,
        case=lambda *call: experts_case(*call)._replace(op="gelu_experts"),
    ),
)
