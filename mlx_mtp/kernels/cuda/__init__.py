"""The backend for NVIDIA GPUs. The kernels' sources are in `cuda/`."""

from .kernels import CudaKernels

__all__ = ["CudaKernels"]
