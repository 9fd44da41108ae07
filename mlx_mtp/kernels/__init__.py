"""A few operations behind one interface, with a backend per device. Knows no model."""

from .operands import (
    DecoderLayer,
    DecoderLayers,
    DeltaInputs,
    DeltaSpan,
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
    SigmoidRouter,
    TailCache,
    TreePlacement,
    Weight,
    WindowMask,
)
from .reference import Kernels
from .sampling import filtered
from .select import select_kernels
from .tree import Tree

__all__ = [
    "DecoderLayer",
    "DecoderLayers",
    "DeltaInputs",
    "DeltaSpan",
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
    "SigmoidRouter",
    "TailCache",
    "Tree",
    "TreePlacement",
    "Weight",
    "WindowMask",
    "filtered",
    "select_kernels",
]
