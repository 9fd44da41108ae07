"""Compiles, launches and times kernels: CuPy runs them on PyTorch's tensors and stream."""

import functools
import runpy
import statistics
from collections.abc import Callable, Sequence
from pathlib import Path
from types import SimpleNamespace
from typing import Any

import cupy
import numpy as np
import torch

DEVICE = "cuda"
ROUNDS = 15

# By path, since importing them through their package would need MLX.
_SHARED = Path(__file__).resolve().parents[2] / "mlx_mtp/kernels/gpu"
SOURCES = runpy.run_path(str(_SHARED / "sources.py"))["CUDA"]
grids = SimpleNamespace(**runpy.run_path(str(_SHARED / "grids.py")))
signature = SimpleNamespace(**runpy.run_path(str(_SHARED.parent / "cuda/signature.py")))

Step = Callable[[], Any]


@functools.cache
def _compiled(code: str, name: str) -> Any:
    unmangled = code.replace("__global__", 'extern "C" __global__')
    return cupy.RawKernel(unmangled, name, options=("--std=c++17",))


def _axes(values: Sequence[int], dtype: type) -> np.ndarray:
    """CuPy passes an array of one record by value."""
    record = np.zeros(1, [("at", dtype, signature.MAX_NDIM)])
    record["at"][0, : len(values)] = values
    return record


def bind(
    name: str, inputs: list[torch.Tensor], outputs: list[torch.Tensor], settings: dict[str, Any]
) -> Step:
    """A launch of the kernel `name`, with the text and the arguments that MLX would give it."""
    spec = SOURCES.spec(name)
    function = signature.function(spec, inputs, [y.dtype for y in outputs], settings["template"])
    kernel = _compiled(signature.PREAMBLE + spec["header"] + function.text, function.name)
    tensors = dict(zip(spec["input_names"] + spec["output_names"], inputs + outputs, strict=True))
    grid, block = signature.blocks(settings["grid"], settings["threadgroup"])

    def argument(parameter: str) -> Any:
        if parameter in tensors:
            return np.uint64(tensors[parameter].data_ptr())
        owner, fact = parameter.rsplit("_", 1)
        x = tensors[owner]
        if fact == "ndim":
            return np.int32(x.ndim)
        return _axes(x.shape, np.int32) if fact == "shape" else _axes(x.stride(), np.int64)

    def launch() -> None:
        with cupy.cuda.ExternalStream(torch.cuda.current_stream().cuda_stream):
            kernel(grid, block, tuple(map(argument, function.parameters)))

    return launch


def copies_beyond_cache(size: int) -> int:
    """How many operands of `size` bytes to take in turn, so that L2 no longer holds the next."""
    return min(2048, max(2, -(-4 * torch.cuda.get_device_properties(0).L2_cache_size // size)))


def seconds(chains: dict[Any, list[Step]]) -> dict[Any, float]:
    """The median time of a step in each chain. Each is replayed as a graph, as MLX does it."""
    graphs = {}
    for key, steps in chains.items():
        steps[0]()  # what loads a module or a library may not be captured
        graphs[key] = torch.cuda.CUDAGraph()
        with torch.cuda.graph(graphs[key]):
            for step in steps:
                step()
    times: dict[Any, list[float]] = {key: [] for key in chains}
    for _ in range(ROUNDS):
        for key, graph in graphs.items():
            start, end = (torch.cuda.Event(enable_timing=True) for _ in range(2))
            graph.replay()  # keeps the card busy while the host queues the timed replay
            start.record()
            graph.replay()
            end.record()
            end.synchronize()
            times[key].append(start.elapsed_time(end) / 1e3 / len(chains[key]))
    return {key: statistics.median(values) for key, values in times.items()}


def copy_bandwidth() -> float:
    """Bytes read and written per second by a copy far larger than L2."""
    size = 16 * torch.cuda.get_device_properties(0).L2_cache_size
    source, target = torch.randint(256, (2, size), dtype=torch.uint8, device=DEVICE)
    return 2 * size / seconds({"copy": [lambda: target.copy_(source)] * 4})["copy"]
