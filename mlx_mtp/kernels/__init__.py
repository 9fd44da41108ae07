"""A few operations behind one interface, with a backend per device. Knows no model."""

from .operands import (
    DeltaInputs,
    DeltaWeights,
    DeltaWrites,
    Mask,
    Merged,
    Norm,
    PackedCache,
    Placement,
    Rope,
    SamplingParams,
    ShiftedRope,
    TailCache,
    Weight,
    WindowMask,
)
from .reference import Kernels
from .sampling import filtered
from .select import select_kernels

__all__ = [
    "DeltaInputs",
    "DeltaWeights",
    "DeltaWrites",
    "Kernels",
    "Mask",
    "Merged",
    "Norm",
    "PackedCache",
    "Placement",
    "Rope",
    "SamplingParams",
    "ShiftedRope",
    "TailCache",
    "Weight",
    "WindowMask",
    "filtered",
    "select_kernels",
]
