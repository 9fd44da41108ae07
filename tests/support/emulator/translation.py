"""Turns the text that MLX would hand to Apple's compiler into a unit for clang."""

import re
from typing import Any, NamedTuple

import mlx.core as mx

from .errors import CompileError

ENTRY = "emulated_kernel"
ATTRIBUTES = {  # indices into Fiber::id in host.cpp
    "thread_index_in_simdgroup": "emu::emu_id(0)",
    "simdgroup_index_in_threadgroup": "emu::emu_id(1)",
    "thread_index_in_threadgroup": "emu::emu_id(2)",
    "simdgroups_per_threadgroup": "emu::emu_id(3)",
    "thread_position_in_threadgroup": "emu::id3(4)",
    "threadgroup_position_in_grid": "emu::id3(7)",
    "threads_per_threadgroup": "emu::id3(10)",
    "thread_position_in_grid": "emu::id3(13)",
    "threads_per_grid": "emu::id3(16)",
    "threadgroups_per_grid": "emu::id3(19)",
    "threads_per_simdgroup": "32",
    "thread_execution_width": "32",
}


class Unit(NamedTuple):
    text: str
    buffers: list[str]  # names, in the order of binding


def generated_source(kernel: Any, inputs: list[mx.array], **call: Any) -> str:
    """Ask MLX for the kernel's full text. Tracing for export needs no Metal."""
    records: list[dict[str, Any]] = []
    mx.export_function(records.append, lambda *xs: kernel(inputs=list(xs), **call), *inputs)
    return next(r for r in records if r.get("name") == "CustomKernel")["arguments"][1]


def translate(name: str, header: str, source: str, generated: str) -> Unit:
    """OpenCL kernels cannot be templates, so all parameters become local declarations.

    They keep the types and address spaces that MLX gave them.
    """
    signature, _, instance = generated[len(header) :].rpartition(") {\n" + source)
    declarations: list[str] = []
    buffers: list[str] = []
    if signature.startswith("template"):
        lists = (re.findall(r"<(.*?)>", text)[0].split(", ") for text in (signature, instance))
        for parameter, value in zip(*lists, strict=True):
            kind, variable = parameter.split()
            keyword = "using" if kind == "typename" else f"constexpr {kind}"
            declarations.append(f"{keyword} {variable} = {value};")
    for kind, variable, attribute in re.findall(r"^  (.+) (\w+) \[\[(.+)\]\]", signature, re.M):
        if attribute.startswith("buffer"):
            value = f"{'*' * kind.endswith('&')}({kind[:-1]}*)emu::emu_buffer({len(buffers)})"
            buffers.append(variable)
        else:
            value = ATTRIBUTES[attribute]
        declarations.append(f"{kind} {variable} = {value};")
    if len(buffers) > 31:
        raise CompileError("a kernel can bind at most 31 buffers")
    text = (
        f'#line 1 "{name}.h"\n{header}extern "C" __kernel void {ENTRY}() {{\n'
        f'{" ".join(declarations)}\n#line 1 "{name}.metal"\n{source}\n}}\n'
    )
    return Unit(text, buffers)
