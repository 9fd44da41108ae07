"""A stand-in for what `mx.fast.cuda_kernel` returns."""

import re
from typing import Any

import mlx.core as mx
import numpy as np

from mlx_mtp.kernels.cuda import signature

from . import toolchain
from .kernel import EmulatedKernel
from .translation import ENTRY, Unit


def translate(code: str, pointers_by_value: bool = False) -> Unit:
    """Give a CUDA program an entry that binds a buffer to each parameter of its one kernel.

    With `pointers_by_value`, the buffer for a pointer holds the address, not the data.
    """
    name, listed = re.search(r"__global__ void (\w+)\((.*?)\) \{", code, re.S).groups()
    kinds, names = zip(*(part.strip().rsplit(" ", 1) for part in listed.split(",")), strict=True)
    arguments = (
        f"({kind})emu::emu_buffer({i})"
        if kind.endswith("*") and not pointers_by_value
        else f"*({kind}*)emu::emu_buffer({i})"
        for i, kind in enumerate(kinds)
    )
    code = re.sub(r'#include <.*?>|#line 1 "ptx.cuh".*?(?=#line)', "", code, flags=re.S)
    entry = f'extern "C" void {ENTRY}() {{ {name}({", ".join(arguments)}); }}'
    return Unit(f"{code}namespace mlx::core::cu {{ {entry} }}\n", list(names))


class EmulatedCudaKernel(EmulatedKernel):
    build = staticmethod(toolchain.build_cuda)

    def translated(self, inputs: list[mx.array], call: dict[str, Any]) -> Unit:
        function = signature.function(self.spec, inputs, call["output_dtypes"], call["template"])
        return translate(signature.PREAMBLE + self.spec["header"] + function.text)

    def threads(self, call: dict[str, Any]) -> tuple[Any, Any]:
        count, size = signature.blocks(call["grid"], call["threadgroup"])
        return np.multiply(count, size).tolist(), size

    def axes(self, values: Any, dtype: type) -> np.ndarray:
        return np.pad(np.array(values, dtype), (0, signature.MAX_NDIM - len(values)))


def run_precompiled(
    *, name: str, compiled_source: bytes, inputs: list[Any], scalars: list[int], **call: Any
) -> list[mx.array]:
    """A stand-in for `mx.fast.precompiled_cuda_kernel`, whose source here is still text."""
    unit = translate(compiled_source.decode())
    assert f'extern "C" __global__ void {name}(' in unit.text
    # MLX passes the inputs, then the outputs, then the scalars.
    outputs = unit.buffers[len(inputs) : len(inputs) + len(call["output_shapes"])]
    kernel = EmulatedCudaKernel(
        input_names=[buffer for buffer in unit.buffers if buffer not in outputs],
        output_names=outputs,
        ensure_row_contiguous=call.pop("ensure_row_contiguous"),
    )
    kernel.translated = lambda *_: unit
    return kernel(inputs=[*inputs, *scalars], **call)
