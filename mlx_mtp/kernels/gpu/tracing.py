"""Replays a stretch of a layer from a trace, which spares the host its Python.

The weights are arguments of the trace, so one serves all layers of a shape, and holds none.
"""

from collections.abc import Callable
from typing import Any

import mlx.core as mx

from ..operands import Merged, Weight, merged_start
from ..reference import Kernels


def traced(function: Callable[..., Any], kernels: Kernels) -> Callable[..., Any]:
    """`function(kernels, *operands)` under `mx.compile`, which traces it once for each shape."""

    # MLX rebuilds each weight from its fields, so which of them are merged is passed beside them.
    @mx.compile
    def replay(merges: list[tuple[int, Weight, list[int]]], *operands: Any) -> Any:
        for first, whole, starts in merges:
            others = operands[first + 1 : first + 1 + len(starts)]
            operands[first].merged = Merged(whole, others, starts)
        return function(kernels, *operands)

    def call(*operands: Any) -> Any:
        merges = [
            (index, merged.whole, merged.starts)
            for index, operand in enumerate(operands)
            if type(operand) is Weight and operand.merged
            if (merged := merged_start(operands[index:]))
        ]
        return replay(merges, *operands)

    return call
