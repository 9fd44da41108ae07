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

# The count of SIMD-groups is read at run time, so only a new form or width compiles again. The
# threadgroup memory of linear.h holds 8 of them in the vector form and 4 in the matrix form.
_BY_TOKENS: dict[int, tuple[Launch, ...]] = {
    2: ((VECTOR, 16, 4), (VECTOR, 16, 2), (VECTOR, 32, 4)),
    3: ((VECTOR, 16, 4), (VECTOR, 16, 2), (VECTOR, 16, 8)),
    4: ((VECTOR, 16, 4), (VECTOR, 16, 2), (VECTOR, 16, 8), (VECTOR, 8, 4), (MATRIX, 32, 4)),
    8: ((MATRIX, 32, 4), (MATRIX, 32, 2), (MATRIX, 16, 4)),
    16: ((MATRIX, 16, 4), (MATRIX, 16, 2)),
}


def _launches(backend: Any, case: Case) -> list[Launch]:
    # From M3 on, MLX has a vector form of its own. Before, it reads the weights again for each row.
    forms = [VECTOR] * (backend.generation < 15) + [MATRIX] * (not backend.withheld)
    launches = _BY_TOKENS.get(case.tokens, ()) if linear.takes(case.shape) else ()
    return [launch for launch in launches if launch[0] in forms]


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
