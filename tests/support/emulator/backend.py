"""The GPU backends for tests: on the GPU where MLX has that kind, else in the emulator."""

from collections.abc import Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager
from typing import Any

import mlx.core as mx
import pytest

from mlx_mtp.device import present
from mlx_mtp.kernels.cuda import CudaKernels
from mlx_mtp.kernels.gpu import GpuKernels
from mlx_mtp.kernels.gpu.linear import Kernel
from mlx_mtp.kernels.metal import MetalKernels

from . import toolchain
from .cuda import EmulatedCudaKernel
from .kernel import EmulatedKernel, as_arrays, variant
from .layout import raw
from .log import Log, Record


def on_metal() -> bool:
    return mx.metal.is_available()


def require_emulator() -> None:
    """Skip the calling test where the emulator cannot run."""
    if reason := toolchain.obstacle():
        subject = "emulator-only test" if on_metal() else "THE GPU KERNELS ARE NOT TESTED"
        pytest.skip(f"{subject}: {reason}")


class LoggedKernels(GpuKernels):
    """Goes before a backend among a class's bases, to keep a `log` of its launches."""

    emulator: type[EmulatedKernel]
    lacking = ""  # what this GPU cannot run. Tests try the rest even where it is withheld

    def __init__(self, **options: Any) -> None:
        self.options, self.log = options, Log()
        self.native = self.name in present()
        super().__init__()

    def compiled(self, function: Any, *operands: Any) -> Any:
        """A replay would escape the log, and the emulator cannot run while MLX traces."""
        return function(self, *operands)

    def build(self, **spec: Any) -> Kernel:
        emulated = None if self.native else self.emulator(**self.options, **spec)
        kernel = emulated or super().build(**spec)

        def logged(*, inputs: Sequence[Any], **call: Any) -> list[mx.array]:
            outputs = kernel(inputs=inputs, **call)
            arrays = as_arrays(inputs)
            copied = {
                name: x.nbytes
                for name, x in zip(spec["input_names"], arrays, strict=True)
                if spec["ensure_row_contiguous"] and not raw(x).flags.c_contiguous
            }
            key = spec["name"], variant(arrays, call["output_dtypes"], call.get("template"))
            read = emulated.bytes_read if emulated else {}
            self.log.append(Record(spec["name"], key, copied, read))
            return outputs

        return logged


class LoggedMetal(LoggedKernels, MetalKernels):
    emulator = EmulatedKernel

    def __init__(self, **options: Any) -> None:
        super().__init__(**options)
        self.lacking = self.withheld if "virtual" in self.withheld else ""
        self.withheld = ""

    def compiled(self, function: Any, *operands: Any) -> Any:
        """A replay would escape the log, and the emulator cannot run while MLX traces."""
        return function(self, *operands)

    def build(self, **spec: Any) -> Kernel:
        """A test that needs what this GPU lacks is reported as not run, from that launch on."""
        kernel = super().build(**spec)

        def guarded(**call: Any) -> list[mx.array]:
            template = dict(call.get("template") or ())
            if self.lacking and ("TILES" in template or template.get("TOKENS", 0) > 4):
                pytest.xfail(f"not run: {spec['name']} needs SIMD-group matrices")
            return kernel(**call)

        return guarded


class LoggedCuda(LoggedKernels, CudaKernels):
    emulator = EmulatedCudaKernel


@contextmanager
def gpu_backend(name: str, **options: Any) -> Iterator[LoggedKernels]:
    """Yield a fresh backend, or skip the test. The options are those of `EmulatedKernel`."""
    if name not in present():
        require_emulator()
    with mx.stream(mx.gpu if name in present() else mx.cpu):
        yield {"metal": LoggedMetal, "cuda": LoggedCuda}[name](**options)


def metal_backend(**options: Any) -> AbstractContextManager[LoggedKernels]:
    return gpu_backend("metal", **options)
