"""Runs the GPU kernels' real sources on an x86-64 Linux CPU. See docs/metal.md and docs/cuda.md.

Its search for races remembers two readers of each location. Lanes of one SIMD-group may store to
one place, which only a comparison of the two thread orders exposes.
"""

from .backend import LoggedKernels, gpu_backend, metal_backend, on_metal, require_emulator
from .errors import CompileError, KernelFault
from .kernel import EmulatedKernel
from .log import Log, Record

__all__ = [
    "CompileError",
    "EmulatedKernel",
    "KernelFault",
    "Log",
    "LoggedKernels",
    "Record",
    "gpu_backend",
    "metal_backend",
    "on_metal",
    "require_emulator",
]
