"""The GPU backends for tests: on the GPU where MLX has that kind, else in the emulator."""

from collections.abc import Iterator, Sequence
from contextlib import AbstractContextManager, ExitStack, contextmanager
from typing import Any

import mlx.core as mx

from mlx_mtp.device import present
from mlx_mtp.kernels.cuda import CudaKernels
from mlx_mtp.kernels.gpu import GpuKernels
from mlx_mtp.kernels.gpu.linear import Program
from mlx_mtp.kernels.metal import MetalKernels

from . import toolchain
from .cuda import EmulatedCudaKernel
from .kernel import EmulatedKernel, as_arrays, lazy, variant
from .log import Log, Record


def on_metal() -> bool:
    return mx.metal.is_available()


def require_emulator() -> None:
    """Skip the calling test where the emulator cannot run."""
    import pytest  # which scripts/emulate does without

    if reason := toolchain.obstacle():
        subject = "emulator-only test" if on_metal() else "THE GPU KERNELS ARE NOT TESTED"
        pytest.skip(f"{subject}: {reason}")


class LoggedKernels(GpuKernels):
    """Goes before a backend among a class's bases, to keep a `log` of its launches."""

    emulator: type[EmulatedKernel]

    def __init__(self, **options: Any) -> None:
        self.options, self.log = options, Log()
        self.native = self.name in present()
        super().__init__()

    def build(self, **spec: Any) -> Program:
        if not self.native:
            return self.emulator(log=self.log, **self.options, **spec)
        program, name = super().build(**spec), spec["name"]

        def logged(*, inputs: Sequence[Any], **call: Any) -> list[mx.array]:
            """A GPU does not say what it runs, so a launch counts when it is built or traced."""
            key = variant(as_arrays(inputs), call["output_dtypes"], call.get("template"))
            self.log.append(Record(name, (name, key), {}, {}))
            return program(inputs=inputs, **call)

        return logged


class LoggedMetal(LoggedKernels, MetalKernels):
    """On any GPU it offers the kernels of an M1, or with `m5` those of an M5."""

    emulator = EmulatedKernel

    def __init__(self, m5: bool = False, **options: Any) -> None:
        super().__init__(**options)
        self.generation, self.withheld = (17, "matrices") if m5 else (13, "")


class LoggedCuda(LoggedKernels, CudaKernels):
    emulator = EmulatedCudaKernel


@contextmanager
def gpu_backend(name: str, **options: Any) -> Iterator[LoggedKernels]:
    """Yield a fresh backend, or skip the test. The options are those of `EmulatedKernel`."""
    with ExitStack() as stack:
        if name not in present():
            require_emulator()
            # Traces are kept, but fusing their elementwise operations would take g++ a second each.
            lazy().fuse(False)
            stack.callback(lazy().fuse, True)
        stack.enter_context(mx.stream(mx.gpu if name in present() else mx.cpu))
        yield {"metal": LoggedMetal, "cuda": LoggedCuda}[name](**options)


def metal_backend(**options: Any) -> AbstractContextManager[LoggedKernels]:
    return gpu_backend("metal", **options)
