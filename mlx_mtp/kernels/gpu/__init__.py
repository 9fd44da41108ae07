"""What the Metal and CUDA backends share: their kernels take the same arguments."""

from .kernels import GpuKernels

__all__ = ["GpuKernels"]
