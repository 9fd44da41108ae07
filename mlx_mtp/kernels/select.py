"""Chooses the backend for the device that MLX runs on."""

import functools
import logging
import sys

import mlx.core as mx

from ..errors import MTPError
from .reference import Kernels

log = logging.getLogger("mlx_mtp")


def select_kernels(choice: str = "auto") -> Kernels:
    """A backend for one model, or with `stock` the stock operations."""
    if choice not in ("auto", "stock"):
        raise MTPError(f"kernels is {choice!r}; use 'auto' or 'stock'")
    if choice == "stock":
        return Kernels()
    if mx.default_device() == mx.gpu:
        return _metal() if mx.metal.is_available() else Kernels()
    return _cpu() if sys.platform == "linux" else Kernels()


def _metal() -> Kernels:
    from .metal import MetalKernels

    return MetalKernels()


def _cpu() -> Kernels:
    from .cpu import CpuKernels

    return CpuKernels() if _cpu_builds() else Kernels()


@functools.cache
def _cpu_builds() -> bool:
    from .cpu import BuildError, CpuKernels

    try:
        CpuKernels()
    except BuildError as error:
        log.warning("Using stock MLX, which is far slower on a CPU: %s.", error)
        return False
    return True
