"""The product of a few tokens. A launch is `(form, outputs per threadgroup, SIMD-groups)`."""

from typing import Any

import mlx.core as mx

from .. import examples
from ..backend import PRODUCTS, Launch, Op
from ..cases import Case
from ..gpu import GpuKernels, grids, linear
from ..operands import Weight
from ..reference import Kernels

VECTOR, MATRIX = 0, 1

# The count of SIMD-groups, at most 8, is read at run time. Only a new form or width compiles again.
_VECTORS = (VECTOR, 16, 4), (VECTOR, 16, 2), (VECTOR, 16, 8)
_NARROW, _WIDE = ((MATRIX, 32, 4), (MATRIX, 32, 8)), ((MATRIX, 64, 8), (MATRIX, 64, 4))
_MANY_OUTPUTS = 8192  # wide threadgroups need fewer instructions, but too few leave cores idle


def _launches(backend: Any, case: Case) -> tuple[Launch, ...]:
    (dtype, bits, _, outputs, inputs, _), tokens = case.shape, case.tokens
    if not linear.takes(case.shape):
        return ()
    # From M3 on, MLX has a vector form of its own. Before, it reads the weights again for each row.
    vectors = _VECTORS if 2 <= tokens <= 4 and backend.generation < 15 else ()
    # Beyond 8 tokens, MLX's quantised kernel needs no more instructions than ours would.
    fits = tokens <= 8 and inputs % 128 == 0 and dtype != mx.float32 if bits else inputs % 64 == 0
    if tokens < 4 or not fits or backend.withheld:
        return vectors
    return (_WIDE + _NARROW if bits and outputs >= _MANY_OUTPUTS else _NARROW) + vectors


def _run(backend: GpuKernels, case: Case, launch: Launch, x: mx.array, weight: Weight) -> mx.array:
    form, width, simds = launch
    tokens = case.tokens if form == VECTOR else max(case.tokens, 8)
    settings = grids.linear(case.shape[:3], case.shape[3], tokens, width, simds)
    return linear.run(backend.program("matmul"), settings, x, weight)


MATMUL = Op(
    Kernels.matmul,
    examples.activations,
    linear.case,
    _launches,
    _run,
    PRODUCTS,
    examples.product_agrees,
)
