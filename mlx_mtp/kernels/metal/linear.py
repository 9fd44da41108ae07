"""Launch settings of the linear kernels. A launch is `(form, width, SIMD-groups)`."""

import functools
from collections.abc import Sequence

import mlx.core as mx

from ..backend import Case, Launch, token_bucket
from ..gpu import grids, linear
from ..operands import Weight

VECTOR, MATRIX = 0, 1
STOCK = (2,)  # a launch for merged weights: MLX's own matmul, which takes every format

# The count of SIMD-groups is read at run time, so only a new form or width compiles again. The
# threadgroup memory of linear.h holds 8 of them in the vector form and 4 in the matrix form.
_BY_TOKENS: dict[int, tuple[Launch, ...]] = {
    2: ((VECTOR, 16, 4), (VECTOR, 16, 2), (VECTOR, 32, 4)),
    3: ((VECTOR, 16, 4), (VECTOR, 16, 2), (VECTOR, 16, 8)),
    4: ((VECTOR, 16, 4), (VECTOR, 16, 2), (VECTOR, 16, 8), (VECTOR, 8, 4), (MATRIX, 32, 4)),
    8: ((MATRIX, 32, 4), (MATRIX, 32, 2), (MATRIX, 16, 4)),
    16: ((MATRIX, 16, 4), (MATRIX, 16, 2)),
}
# A vocabulary fills the GPU by itself, so few SIMD-groups need share an output.
_DRAFT = (VECTOR, 16, 2), (VECTOR, 16, 1), (VECTOR, 16, 4)


def launches(case: Case) -> tuple[Launch, ...]:
    return _DRAFT if case.op == "draft_sample" else _BY_TOKENS.get(case.tokens, ())


def merged_case(x: mx.array, whole: Weight) -> Case:
    return Case("linear", linear.shape(x, whole), token_bucket(x.size // x.shape[-1]))


def merged_launches(case: Case, ours: Sequence[Launch]) -> tuple[Launch, ...]:
    """From four tokens MLX has kernels much like ours, so its own is tried first."""
    ours = ours if linear.takes(case.shape) else ()
    return (*ours, STOCK) if case.tokens < 4 else (STOCK, *ours)


@functools.cache
def settings(case: Case, launch: Launch) -> grids.Settings:
    form, width, simds = launch
    tokens = case.tokens if form == VECTOR else max(case.tokens, 8)
    return grids.linear(case.shape[:3], case.shape[3], tokens, width, simds)
