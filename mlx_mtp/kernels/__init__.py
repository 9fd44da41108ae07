"""A few operations behind one interface, with a backend per device. Knows no model."""

from .operands import DeltaRows, Norm, PickRule, TailCache, Weight
from .reference import Kernels

__all__ = ["DeltaRows", "Kernels", "Norm", "PickRule", "TailCache", "Weight"]
