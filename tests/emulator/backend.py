"""The Metal backend for tests: on the GPU on a Mac, in the emulator elsewhere."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import mlx.core as mx
import pytest

from mlx_mtp.kernels.metal import MetalKernels
from mlx_mtp.kernels.metal.sources import Kernel

from . import toolchain
from .kernel import EmulatedKernel, as_arrays, variant
from .layout import raw
from .log import Log, Record


def on_metal() -> bool:
    return mx.metal.is_available()


def require_emulator() -> None:
    """Skip the calling test where the emulator cannot run."""
    if reason := toolchain.obstacle():
        subject = "emulator-only test" if on_metal() else "THE METAL KERNELS ARE NOT TESTED"
        pytest.skip(f"{subject}: {reason}")


class LoggedKernels(MetalKernels):
    """`MetalKernels` that keeps a `log` of its launches."""

    def __init__(self, checked: bool = True, skewed: bool = False) -> None:
        self.checked, self.skewed = checked, skewed
        self.log = Log()
        super().__init__()

    def build(self, **spec: Any) -> Kernel:
        emulated = None if on_metal() else EmulatedKernel(self.checked, self.skewed, **spec)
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


@contextmanager
def metal_backend(checked: bool = True, skewed: bool = False) -> Iterator[LoggedKernels]:
    """Yield a fresh backend, or skip the test. The options are those of `EmulatedKernel`."""
    if not on_metal():
        require_emulator()
    with mx.stream(mx.gpu if on_metal() else mx.cpu):
        yield LoggedKernels(checked, skewed)
