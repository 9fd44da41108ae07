"""Launch settings of the linear kernels. A launch is `(form, width, SIMD-groups)`."""

from ..backend import Case, Launch
from ..gpu import grids

VECTOR, MATRIX = 0, 1

# The count of SIMD-groups is read at run time, so only a new form or width compiles again. The
# threadgroup memory of linear.h holds 8 of them in the vector form and 4 in the matrix form.
_BY_ROWS: dict[int, tuple[Launch, ...]] = {
    2: ((VECTOR, 16, 4), (VECTOR, 16, 2), (VECTOR, 32, 4)),
    3: ((VECTOR, 16, 4), (VECTOR, 16, 2), (VECTOR, 16, 8)),
    4: ((VECTOR, 16, 4), (VECTOR, 16, 2), (VECTOR, 16, 8), (VECTOR, 8, 4), (MATRIX, 32, 4)),
    8: ((MATRIX, 32, 4), (MATRIX, 32, 2), (MATRIX, 16, 4)),
    16: ((MATRIX, 16, 4), (MATRIX, 16, 2)),
}
# A vocabulary fills the GPU by itself, so few SIMD-groups need share an output.
_DRAFT = (VECTOR, 16, 2), (VECTOR, 16, 1), (VECTOR, 16, 4)


def launches(case: Case) -> tuple[Launch, ...]:
    return _DRAFT if case.op == "draft_sample" else _BY_ROWS.get(case.tokens, ())


def settings(case: Case, launch: Launch) -> grids.Settings:
    form, width, simds = launch
    rows = case.tokens if form == VECTOR else max(case.tokens, 8)
    return grids.linear(case.shape[:3], case.shape[3], rows, width, simds)
