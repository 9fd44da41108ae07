"""Makes this process believe that it runs on a `Mac`. There is no way back.

MLX's evaluation, the operations that only Metal has, and Python's clocks are replaced. All else is
real: mlx-lm, this package, and the graphs that they build.
"""

import functools
import gc
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

import mlx.core as mx
import numpy as np
from mlx.utils import tree_flatten
from mlx_lm.models import gated_delta, ssm

from mlx_mtp.kernels.cpu.build import load_extension
from mlx_mtp.loading import huge_pages
from mlx_mtp.models import changes

from .mac import Mac

graph = load_extension(Path(__file__).with_name("graph.cpp"))

DESCRIBE_CUSTOM = 8e-6  # an M1's seconds to write a custom kernel's source, at each call


def _run(tree: Any) -> tuple[list[str], int, int]:
    return graph.run([x for _, x in tree_flatten(tree) if isinstance(x, mx.array)])


def launches_of(*trees: Any) -> list[str]:
    """Evaluate these arrays, off the clock."""
    return _run(trees)[0]


class Process:
    """Python's own time counts as the host's, times `host_scale`. The simulator's does not."""

    def __init__(self, mac: Mac) -> None:
        self.mac, self.host_scale = mac, 0.0
        self._ends: dict[int, float] = {}  # of each evaluation, on the GPU
        self._mark = time.thread_time()

    def use(self, mac: Mac) -> Mac:
        self.mac, self._ends = mac, {}
        gc.collect()
        self._mark = time.thread_time()
        return mac

    def clock(self) -> float:
        before, self._mark = self._mark, time.thread_time()
        self.mac.work_on_host((self._mark - before) * self.host_scale + 1e-9)  # it never stops
        return self.mac.now

    def evaluate(self, *trees: Any, wait: bool = True) -> None:
        self.clock()
        launches, number, awaited = _run(trees)
        self._ends[number] = self.mac.submit(launches)
        if wait:
            self.mac.wait(self._ends.get(awaited, 0.0))
        self._mark = time.thread_time()

    def synchronize(self, stream: Any = None) -> None:
        self.clock()
        self.mac.wait()

    def device_info(self, device: Any = None) -> dict[str, Any]:
        return {
            "device_name": f"Apple {self.mac.chip.name}",
            "architecture": f"applegpu_g{self.mac.chip.generation}s",
            "max_recommended_working_set_size": int(self.mac.memory),
        }

    def metal_kernel(self, name: str, ensure_row_contiguous: bool = True, **_: Any) -> Any:
        def call(*, inputs: Any, output_shapes: Any, output_dtypes: Any, **launch: Any) -> Any:
            self.mac.work_on_host(DESCRIBE_CUSTOM * bool(self.host_scale))
            label = _label(name, tuple(launch.get("template") or ()))
            arrays = [x if isinstance(x, mx.array) else mx.array(x) for x in inputs]
            return graph.operation(
                label, arrays, output_shapes, output_dtypes, ensure_row_contiguous
            )

        return call


@functools.cache
def _label(name: str, template: tuple[tuple[str, Any], ...]) -> str:
    return " ".join([name, *(f"{key}={value}" for key, value in template)])


def _one(name: str, shape: Any, dtype: mx.Dtype, *inputs: Any, dense: bool = False) -> mx.array:
    arrays = [x for x in inputs if isinstance(x, mx.array)]
    return graph.operation(name, arrays, [shape], [dtype], dense)[0]


def _rms_norm(x: mx.array, weight: mx.array | None, eps: float) -> mx.array:
    return _one("RMSNorm", x.shape, x.dtype, x, weight, dense=True)


def _rope(x: mx.array, *_: Any, offset: Any, **__: Any) -> mx.array:
    return _one("RoPE", x.shape, x.dtype, x, offset)


def _attention(q: mx.array, k: mx.array, v: mx.array, mask: Any = None, **_: Any) -> mx.array:
    """MLX's kernel for many tokens writes them in the order that the next projection reads."""
    batch, heads, tokens, _ = q.shape
    if tokens <= 8:
        return _one("Attention", (batch, heads, tokens, v.shape[-1]), q.dtype, q, k, v, mask)
    out = _one("Attention", (batch, tokens, heads, v.shape[-1]), q.dtype, q, k, v, mask)
    return out.swapaxes(1, 2)


def _delta_rule(*inputs: mx.array) -> list[mx.array]:
    outputs = inputs[2], inputs[5]  # like the values, and like the state
    shapes, types = [y.shape for y in outputs], [y.dtype for y in outputs]
    return graph.operation("GatedDeltaUpdate", inputs, shapes, types, True)


def _dequantize(w: Any, scales: Any, biases: Any, group_size: int, *_: Any, **__: Any) -> mx.array:
    shape = *scales.shape[:-1], scales.shape[-1] * group_size
    return _one("Dequantize", shape, scales.dtype, w, scales, biases)


def scripted(ids: list[int], after: mx.array) -> mx.array:
    """These token ids, which the host gets only once the GPU has computed `after`."""
    return _one("Script", after.shape, mx.uint32, after, mx.array(ids, mx.uint32))


def install(mac: Mac) -> Process:
    process = Process(mac)

    def reading(method: Callable[..., Any]) -> Callable[..., Any]:
        def read(array: Any, *args: Any, **kwargs: Any) -> Any:
            if isinstance(array, mx.array):
                process.evaluate(array)
            return method(array, *args, **kwargs)

        return read

    gc.disable()  # its pauses would count as the host's
    time.perf_counter = time.monotonic = process.clock
    for name in ("item", "tolist", "__bool__", "__int__", "__float__"):
        setattr(mx.array, name, reading(getattr(mx.array, name)))
    np.array = reading(np.array)
    mx.eval, mx.synchronize = process.evaluate, process.synchronize
    mx.async_eval = functools.partial(process.evaluate, wait=False)
    mx.get_active_memory, mx.get_peak_memory = graph.active_memory, graph.peak_memory
    mx.reset_peak_memory = graph.reset_peak_memory
    mx.gpu, mx.metal.is_available, mx.device_info = mx.cpu, lambda: True, process.device_info
    mx.fast.rms_norm, mx.fast.rope, mx.dequantize = _rms_norm, _rope, _dequantize
    mx.fast.scaled_dot_product_attention, mx.fast.gated_delta_update = _attention, _delta_rule
    # Or a model would take these for its user's patches, and leave its fused layers unused.
    changes._is_from_library = changes._is_in_place = lambda *_: True
    huge_pages._are_on_request = lambda: False
    mx.fast.metal_kernel = process.metal_kernel
    gated_delta._gated_delta_kernel_packed = gated_delta._make_gated_delta_packed_kernel()
    ssm._ssm_kernel = ssm.make_ssm_kernel()
    return process
