"""A stand-in for what `mx.fast.metal_kernel` returns."""

import ctypes
import functools
import math
from collections.abc import Hashable, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import mlx.core as mx
import numpy as np

from mlx_mtp.kernels.cpu.build import load_extension

from . import machine, toolchain
from .log import Log, Record
from .translation import Unit, generated_source, translate


def lazy() -> Any:
    return load_extension(Path(__file__).with_name("lazy.cpp"))


def as_arrays(inputs: Sequence[Any]) -> list[mx.array]:
    return [x if isinstance(x, mx.array) else mx.array(x) for x in inputs]


def variant(inputs: Sequence[mx.array], output_dtypes: Sequence[mx.Dtype], template: Any) -> str:
    """All that makes MLX compile a kernel anew. Inputs under 8 elements are `constant`."""
    return repr((template, [(x.dtype, x.ndim == 0, x.size < 8) for x in inputs], output_dtypes))


class _Place(NamedTuple):
    """How an evaluated array lies in memory."""

    address: int
    shape: list[int]
    strides: list[int]
    itemsize: int

    @property
    def span(self) -> np.ndarray:
        """From its first element to its last, as unsigned integers."""
        if min(self.strides, default=0) < 0:
            raise NotImplementedError("the emulator takes no negative strides")
        last = sum((size - 1) * step for size, step in zip(self.shape, self.strides, strict=True))
        memory = (ctypes.c_char * ((last + 1) * self.itemsize)).from_address(self.address)
        return np.frombuffer(memory, f"uint{8 * self.itemsize}")

    @property
    def elements(self) -> np.ndarray:
        steps = [step * self.itemsize for step in self.strides]
        return np.lib.stride_tricks.as_strided(self.span, self.shape, steps)


class EmulatedKernel:
    """A call is a lazy operation of MLX's graph. It enters the `log` when it runs.

    `checked` turns on the checks of bounds, races, unwritten memory and Metal's language rules.
    `skewed` runs the threads in the opposite order; no result may depend on it.
    `shifted` names inputs that start one element past an aligned address, as a slice may.
    """

    build = staticmethod(toolchain.build_metal)

    def __init__(
        self,
        checked: bool = True,
        skewed: bool = False,
        shifted: Sequence[str] = (),
        log: Log | None = None,
        **spec: Any,
    ) -> None:
        self.checked, self.skewed, self.shifted, self.log = checked, skewed, shifted, log
        self.spec = {"header": "", "ensure_row_contiguous": True, **spec}
        self._units: dict[Hashable, Unit] = {}

    def __call__(self, *, inputs: Sequence[Any], **call: Any) -> list[mx.array]:
        arrays, shapes, dtypes = as_arrays(inputs), call["output_shapes"], call["output_dtypes"]
        key = variant(arrays, dtypes, call.get("template"))
        if key not in self._units:
            self._units[key] = self.translated([mx.zeros(x.shape, x.dtype) for x in arrays], call)
        run = functools.partial(self._run, key, self.threads(call))
        return lazy().launch(run, arrays, shapes, dtypes)

    def translated(self, inputs: list[mx.array], call: dict[str, Any]) -> Unit:
        spec = self.spec
        text = generated_source(_METAL_KERNEL(**spec), inputs, **call)
        return translate(spec["name"], spec["header"], spec["source"], text)

    def threads(self, call: dict[str, Any]) -> tuple[Any, Any]:
        """The threads that run, in all and in a group."""
        return call["grid"], call["threadgroup"]

    def axes(self, values: Any, dtype: type) -> np.ndarray:
        """A shape or strides, as the kernel gets them."""
        return np.array(values, dtype)

    def _run(self, key: str, threads: Any, inputs: list[Any], outputs: list[Any]) -> None:
        unit, names, memory, copied = self._units[key], self.spec["output_names"], {}, {}
        for name, x in zip(self.spec["input_names"], map(_Place._make, inputs), strict=True):
            memory[name], strides = x.span, x.strides
            if self.spec["ensure_row_contiguous"] or x.elements.size <= 1:
                memory[name] = x.elements.reshape(-1)
                strides = [math.prod(x.shape[axis + 1 :]) for axis in range(len(x.shape))]
                copied |= {} if x.elements.flags.c_contiguous else {name: memory[name].nbytes}
            memory[f"{name}_shape"] = self.axes(x.shape, np.int32)
            memory[f"{name}_strides"] = self.axes(strides, np.int64)
            memory[f"{name}_ndim"] = np.array([len(x.shape)], np.int32)
        for name, y in zip(names, map(_Place._make, outputs), strict=True):
            memory[name] = y.span
            y.span.view(np.uint8).fill(255)  # which is NaN in every float type
        bindings = [
            machine.Binding(name, memory[name], name in names, name in self.shifted)
            for name in unit.buffers
        ]
        library = self.build(unit.text, self.checked)
        read = machine.run(library, bindings, *threads, self.checked, self.skewed)
        if self.log is not None:
            kernel = self.spec.get("name", "")
            self.log.append(Record(kernel, (kernel, key), copied, read))


_METAL_KERNEL = mx.fast.metal_kernel  # MLX's own, which `become_a_mac` replaces
