"""Chooses the backend for the device that MLX runs on."""

import functools
import logging
import sys

import mlx.core as mx

from ..errors import MTPError
from .reference import Kernels

log = logging.getLogger("mlx_mtp")


def select_kernels(choice: str = "auto") -> Kernels:
    """The backend for `--kernels auto`, or the stock operations for `stock`."""
    if choice not in ("auto", "stock"):
        raise MTPError(f"kernels is {choice!r}; use 'auto' or 'stock'")
    if choice == "stock":
        return Kernels()
    if mx.default_device() == mx.gpu:
        return _metal() if mx.metal.is_available() else Kernels()
    return _cpu() if sys.platform == "linux" else Kernels()


@functools.cache
def _metal() -> Kernels:
    from .metal import MetalKernels

    return MetalKernels()


@functools.cache
def _cpu() -> Kernels:
    from .cpu import BuildError, CpuKernels

    try:
        return CpuKernels()
    except BuildError as error:
        log.warning("Using stock MLX, which is far slower on a CPU: %s.", error)
        return Kernels()
