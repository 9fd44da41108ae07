"""A few operations behind one interface, with a backend per device. Knows no model."""

from .operands import DeltaRows, Norm, PackedCache, SamplingParams, TailCache, Weight
from .reference import Kernels
from .sampling import filtered
from .select import select_kernels

__all__ = [
    "DeltaRows",
    "Kernels",
    "Norm",
    "PackedCache",
    "SamplingParams",
    "TailCache",
    "Weight",
    "filtered",
    "select_kernels",
]
