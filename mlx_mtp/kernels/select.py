"""Chooses the backend for the device that MLX runs on."""

import functools
import logging
import sys

import mlx.core as mx

from .. import device
from ..errors import MTPError
from .reference import Kernels

log = logging.getLogger("mlx_mtp")


def select_kernels(choice: str = "auto") -> Kernels:
    """A backend for one model, or with `stock` the stock operations."""
    if choice not in ("auto", "stock"):
        raise MTPError(f"kernels is {choice!r}; use 'auto' or 'stock'")
    if choice == "stock":
        return Kernels()
    return {"metal": _metal, "cuda": _cuda, "cpu": _cpu}[device.current()]()


def _metal() -> Kernels:
    from .metal import MetalKernels

    return MetalKernels()


def _cuda() -> Kernels:
    from .cuda import CudaKernels

    # The tensor cores' instruction came with Ampere.
    return CudaKernels() if int(mx.device_info()["compute_capability_major"]) >= 8 else Kernels()


def _cpu() -> Kernels:
    if sys.platform != "linux":
        return Kernels()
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
