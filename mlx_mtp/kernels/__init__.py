"""A few operations behind one interface, with a backend per device. Knows no model."""

from .operands import DeltaRows, Norm, SamplingParams, TailCache, Weight
from .reference import Kernels
from .sampling import filtered
from .select import select_kernels

__all__ = [
    "DeltaRows",
    "Kernels",
    "Norm",
    "SamplingParams",
    "TailCache",
    "Weight",
    "filtered",
    "select_kernels",
]
