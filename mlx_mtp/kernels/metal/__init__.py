"""The backend for Apple GPUs. The kernels' sources are in `metal/`."""

from .kernels import MetalKernels

__all__ = ["MetalKernels"]
