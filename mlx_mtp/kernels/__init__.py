"""A few operations behind one interface, with a backend per device. Knows no model."""

from .operands import DeltaRows, Norm, PickRule, TailCache, Weight
from .picking import filtered
from .reference import Kernels
from .select import select_kernels

__all__ = [
    "DeltaRows",
    "Kernels",
    "Norm",
    "PickRule",
    "TailCache",
    "Weight",
    "filtered",
    "select_kernels",
]
