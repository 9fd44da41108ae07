"""The products. A launch is `(outputs per block, warps)`."""

import mlx.core as mx

from .. import examples
from ..backend import PRODUCTS, Launch, Op
from ..cases import Case, tokens_of
from ..gpu import GpuKernels, grids, linear
from ..operands import Norm, Weight
from ..reference import Kernels

_MOST_OUTPUTS = 65535 * 16  # CUDA's limit on blocks along y
_MOST_WEIGHTS = 2**32 * 8  # runs of 16 bytes are counted in 32 bits


def _launches(backend: GpuKernels, case: Case) -> tuple[Launch, ...]:
    outputs, inputs = case.shape[3:5]
    fits = outputs <= _MOST_OUTPUTS and outputs * inputs < _MOST_WEIGHTS and case.tokens <= 16
    return (
        grids.cuda_launches(case.op, outputs, inputs) if fits and linear.takes(case.shape) else ()
    )


def _run(
    backend: GpuKernels, case: Case, launch: Launch, x: mx.array, *weights: Weight
) -> mx.array:
    settings = grids.cuda_linear(case.shape[:3], case.shape[3], case.tokens, launch)
    return linear.run(backend.program(case.op), settings, x, *weights)


def _swiglu_case(x: mx.array, gate: Weight, up: Weight, norm: Norm | None = None) -> Case | None:
    fusable = gate.layout == up.layout and gate.bias is None and up.bias is None
    return Case("swiglu", linear.shape(x, gate), tokens_of(x)) if fusable else None


def _swiglu(
    backend: GpuKernels,
    case: Case,
    launch: Launch,
    x: mx.array,
    gate: Weight,
    up: Weight,
    norm: Norm | None = None,
) -> mx.array:
    return _run(backend, case, launch, backend.rms_norm(x, norm) if norm else x, gate, up)


_CHECKED = PRODUCTS, examples.product_agrees
MATMUL = Op(Kernels.matmul, examples.activations, linear.case, _launches, _run, *_CHECKED)
SWIGLU = Op(Kernels.swiglu, examples.activations, _swiglu_case, _launches, _swiglu, *_CHECKED)
