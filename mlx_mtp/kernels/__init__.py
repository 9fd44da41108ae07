"""A few operations behind one interface, with a backend per device. Knows no model."""

from .operands import (
    DeltaInputs,
    DeltaRows,
    DeltaWeights,
    Merged,
    Norm,
    PackedCache,
    SamplingParams,
    TailCache,
    Weight,
    WindowMask,
)
from .reference import Kernels
from .sampling import filtered
from .select import select_kernels

__all__ = [
    "DeltaInputs",
    "DeltaRows",
    "DeltaWeights",
    "Kernels",
    "Merged",
    "Norm",
    "PackedCache",
    "SamplingParams",
    "TailCache",
    "Weight",
    "WindowMask",
    "filtered",
    "select_kernels",
]
