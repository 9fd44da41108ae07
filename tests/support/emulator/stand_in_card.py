"""CuPy and `torch.cuda` for scripts/check_cuda: its tensors on the CPU, its kernels emulated."""

import time
from contextlib import nullcontext
from types import SimpleNamespace
from typing import Any

import numpy as np

from . import machine, toolchain
from .cuda import translate


class RawKernel:
    def __init__(self, code: str, name: str, options: tuple[str, ...]) -> None:
        assert f'extern "C" __global__ void {name}(' in code
        self._unit = translate(code, pointers_by_value=True)

    def __call__(
        self, grid: tuple[int, ...], block: tuple[int, ...], args: tuple[Any, ...]
    ) -> None:
        assert all(arg.size == 1 for arg in args), "CuPy passes only these by value"
        values = (np.frombuffer(arg.tobytes(), np.uint8) for arg in args)
        bindings = [machine.Binding(*pair) for pair in zip(self._unit.buffers, values, strict=True)]
        library = toolchain.build_cuda(self._unit.text, False)
        machine.run(library, bindings, np.multiply(grid, block).tolist(), block, False, False)


class Event:
    def __init__(self, enable_timing: bool) -> None:
        assert enable_timing

    def record(self) -> None:
        self.at = time.perf_counter_ns()

    def synchronize(self) -> None: ...

    def elapsed_time(self, end: "Event") -> float:
        return (end.at - self.at) / 1e6


CUPY = SimpleNamespace(RawKernel=RawKernel, cuda=SimpleNamespace(ExternalStream=nullcontext))
TORCH_CUDA = {
    "is_available": lambda: True,
    "get_device_properties": lambda _: SimpleNamespace(name="Emulator", major=9, L2_cache_size=64),
    "current_stream": lambda: SimpleNamespace(cuda_stream=0),
    "CUDAGraph": lambda: SimpleNamespace(replay=lambda: None),  # its steps ran when it was captured
    "graph": nullcontext,
    "Event": Event,
}
