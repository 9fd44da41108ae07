"""The CPU backend: vectorised, threaded C++ kernels as lazy MLX operations."""

from .build import BuildError
from .kernels import CpuKernels

__all__ = ["BuildError", "CpuKernels"]
