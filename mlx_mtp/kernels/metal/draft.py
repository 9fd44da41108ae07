"""Launches the draft-pick kernels. A launch is that of the linear kernel's vector form."""

import mlx.core as mx

from ..backend import Case, Launch, row_band
from ..operands import PickRule, Weight
from ..picking import key_words
from . import linear
from .sources import Kernel

_MERGE_SIMDS = 8


def case(x: mx.array, weight: Weight, rule: PickRule, ids: mx.array | None) -> Case:
    fitting_ids = ids is None or ids.shape == weight.matrix.shape[:1]
    taken = fitting_ids and weight.bias is None and not rule.filters
    shape = *linear.shape(x, weight), ids is not None, rule.temp > 0, taken
    return Case("draft_pick", shape, row_band(x.size // x.shape[-1]))


def launches(case: Case) -> tuple[Launch, ...]:
    if not (case.shape[-1] and case.rows == 1 and linear.takes(case.shape)):
        return ()
    # A vocabulary fills the GPU by itself, so few SIMD-groups need share an output.
    return (linear.VECTOR, 16, 2), (linear.VECTOR, 16, 1), (linear.VECTOR, 16, 4)


def run(
    kernels: tuple[Kernel, Kernel],
    case: Case,
    launch: Launch,
    x: mx.array,
    weight: Weight,
    temp: float,
    key: int,
    ids: mx.array | None,
) -> mx.array:
    score, merge = kernels
    settings = linear.settings(case, launch)
    words, trimmed = key_words((key,)), ("TRIMMED", ids is not None)
    ids = words if ids is None else ids  # a stand-in that is never read
    candidates = score(
        inputs=[x, *linear.buffers(weight), ids, words, float(temp)],
        template=[*settings["template"], trimmed],
        grid=settings["grid"],
        threadgroup=settings["threadgroup"],
        output_shapes=[settings["grid"][1:2]] * 2,
        output_dtypes=[mx.float32, mx.uint32],
    )
    return merge(
        inputs=[*candidates, ids],
        template=[("SIMDS", _MERGE_SIMDS), trimmed],
        grid=(32 * _MERGE_SIMDS, 1, 1),
        threadgroup=(32 * _MERGE_SIMDS, 1, 1),
        output_shapes=[(1,)],
        output_dtypes=[mx.uint32],
    )[0]
