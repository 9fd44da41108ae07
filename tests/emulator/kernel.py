"""A stand-in for what `mx.fast.metal_kernel` returns."""

import math
from collections.abc import Hashable, Sequence
from typing import Any

import mlx.core as mx
import numpy as np

from . import machine, toolchain
from .layout import as_bound
from .translation import Unit, generated_source, translate


def as_arrays(inputs: Sequence[Any]) -> list[mx.array]:
    return [x if isinstance(x, mx.array) else mx.array(x) for x in inputs]


def variant(inputs: Sequence[mx.array], output_dtypes: Sequence[mx.Dtype], template: Any) -> str:
    """All that makes MLX compile a kernel anew. Inputs under 8 elements are `constant`."""
    return repr((template, [(x.dtype, x.ndim == 0, x.size < 8) for x in inputs], output_dtypes))


class EmulatedKernel:
    """Runs at once, so not inside `mx.compile`.

    `checked` turns on the checks of bounds, races, unwritten memory and Metal's language rules.
    `skewed` runs the threads in the opposite order; no result may depend on it.
    """

    def __init__(self, checked: bool = True, skewed: bool = False, **spec: Any) -> None:
        self.checked, self.skewed = checked, skewed
        self.spec = {"header": "", "ensure_row_contiguous": True, **spec}
        self.bytes_read: dict[str, int] = {}  # by the last launch
        self._units: dict[Hashable, Unit] = {}

    def __call__(self, *, inputs: Sequence[Any], **call: Any) -> list[mx.array]:
        arrays = as_arrays(inputs)
        unit = self._unit(arrays, call)
        memory = self._input_memory(arrays)
        names = self.spec["output_names"]
        outputs = list(zip(names, call["output_shapes"], call["output_dtypes"], strict=True))
        for name, shape, dtype in outputs:
            # All ones is NaN in every float type.
            memory[name] = ~np.zeros(math.prod(shape), f"uint{8 * dtype.size}")
        bindings = [machine.Binding(name, memory[name], name in names) for name in unit.buffers]
        library = toolchain.build(unit.text, self.checked)
        self.bytes_read = machine.run(
            library, bindings, call["grid"], call["threadgroup"], self.checked, self.skewed
        )
        return [mx.array(memory[name]).view(dtype).reshape(shape) for name, shape, dtype in outputs]

    def _unit(self, inputs: list[mx.array], call: dict[str, Any]) -> Unit:
        key = variant(inputs, call["output_dtypes"], call.get("template"))
        if key not in self._units:
            spec = self.spec
            text = generated_source(mx.fast.metal_kernel(**spec), inputs, **call)
            self._units[key] = translate(spec["name"], spec["header"], spec["source"], text)
        return self._units[key]

    def _input_memory(self, inputs: list[mx.array]) -> dict[str, np.ndarray]:
        memory = {}
        for name, x in zip(self.spec["input_names"], inputs, strict=True):
            memory[name], strides = as_bound(x, self.spec["ensure_row_contiguous"])
            memory[f"{name}_shape"] = np.array(x.shape, np.int32)
            memory[f"{name}_strides"] = np.array(strides, np.int64)
            memory[f"{name}_ndim"] = np.array([x.ndim], np.int32)
        return memory
