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
    `shifted` names inputs that start one element past an aligned address, as a slice may.
    """

    build = staticmethod(toolchain.build_metal)

    def __init__(
        self, checked: bool = True, skewed: bool = False, shifted: Sequence[str] = (), **spec: Any
    ) -> None:
        self.checked, self.skewed, self.shifted = checked, skewed, shifted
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
        bindings = [
            machine.Binding(name, memory[name], name in names, name in self.shifted)
            for name in unit.buffers
        ]
        library = self.build(unit.text, self.checked)
        self.bytes_read = machine.run(
            library, bindings, *self.threads(call), self.checked, self.skewed
        )
        return [mx.array(memory[name]).view(dtype).reshape(shape) for name, shape, dtype in outputs]

    def translated(self, inputs: list[mx.array], call: dict[str, Any]) -> Unit:
        spec = self.spec
        text = generated_source(mx.fast.metal_kernel(**spec), inputs, **call)
        return translate(spec["name"], spec["header"], spec["source"], text)

    def threads(self, call: dict[str, Any]) -> tuple[Any, Any]:
        """The threads that run, in all and in a group."""
        return call["grid"], call["threadgroup"]

    def axes(self, values: Any, dtype: type) -> np.ndarray:
        """A shape or strides, as the kernel gets them."""
        return np.array(values, dtype)

    def _unit(self, inputs: list[mx.array], call: dict[str, Any]) -> Unit:
        key = variant(inputs, call["output_dtypes"], call.get("template"))
        if key not in self._units:
            self._units[key] = self.translated(inputs, call)
        return self._units[key]

    def _input_memory(self, inputs: list[mx.array]) -> dict[str, np.ndarray]:
        memory = {}
        for name, x in zip(self.spec["input_names"], inputs, strict=True):
            memory[name], strides = as_bound(x, self.spec["ensure_row_contiguous"])
            memory[f"{name}_shape"] = self.axes(x.shape, np.int32)
            memory[f"{name}_strides"] = self.axes(strides, np.int64)
            memory[f"{name}_ndim"] = np.array([x.ndim], np.int32)
        return memory
