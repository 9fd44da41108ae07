"""Hands buffers to host.cpp, which runs a compiled kernel over its grid."""

import ctypes
import math
import mmap
import re
import shutil
import subprocess
from collections.abc import Sequence
from contextlib import suppress
from typing import NamedTuple

import numpy as np

from . import toolchain
from .errors import KernelFault
from .translation import ENTRY

# The checks go by address, so a stray access that lands in another buffer would pass for a
# good one. Buffers therefore lie far apart, in pages that cost nothing until they are touched.
GAP = 64 << 20


class Binding(NamedTuple):
    name: str
    memory: np.ndarray  # flat
    output: bool = False
    shifted: bool = False  # by one element from an aligned address


class _Buffer(ctypes.Structure):
    _fields_ = (
        ("name", ctypes.c_char_p),
        ("base", ctypes.c_size_t),
        ("bytes", ctypes.c_size_t),
        ("itemsize", ctypes.c_uint),
        ("writable", ctypes.c_uint),
        ("initialised", ctypes.c_uint),
        ("bytes_read", ctypes.c_uint64),
    )


class _Report(ctypes.Structure):
    _fields_ = (("message", ctypes.c_char * 256), ("pc", ctypes.c_size_t))


def _isolated(bindings: Sequence[Binding]) -> list[np.ndarray]:
    """Copies that are aligned like GPU buffers, `GAP` apart, with a page of NaN on both sides."""
    page = mmap.PAGESIZE
    spans = [GAP + math.ceil(binding.memory.nbytes / page) * page for binding in bindings]
    pages = mmap.mmap(-1, GAP + sum(spans), mmap.MAP_PRIVATE)
    with suppress(OSError):  # a kernel without huge pages refuses the advice
        pages.madvise(mmap.MADV_NOHUGEPAGE)
    space, start, copies = np.frombuffer(pages, np.uint8), GAP, []
    for (_, memory, _, shifted), span in zip(bindings, spans, strict=True):
        space[start - page : start + memory.nbytes + page] = 0xFF
        copy = space[start + shifted * memory.itemsize :][: memory.nbytes].view(memory.dtype)
        copy[:] = memory
        copies.append(copy)
        start += span
    return copies


def _source_line(library: ctypes.CDLL, pc: int) -> str:
    if not pc or not shutil.which("addr2line"):
        return ""
    base = ctypes.c_size_t.from_address(library._handle).value  # link_map.l_addr
    command = ["addr2line", "-sie", library._name, hex(pc - base)]
    lines = subprocess.run(command, capture_output=True, text=True).stdout
    return f" ({' < '.join(re.findall(r'^[^ ]+?:[0-9]+', lines, re.M))})"


def run(
    library: ctypes.CDLL,
    bindings: Sequence[Binding],
    grid: Sequence[int],
    threadgroup: Sequence[int],
    checked: bool,
    skewed: bool,
) -> dict[str, int]:
    """Fill the outputs in place. Returns the bytes read from each input, if `checked`."""
    if math.prod(threadgroup) > 1024:
        raise KernelFault(f"threadgroup {threadgroup} exceeds 1024 threads")
    copies = _isolated(bindings)
    buffers = (_Buffer * len(bindings))()
    for i, ((name, _, output, _), copy) in enumerate(zip(bindings, copies, strict=True)):
        place = (copy.ctypes.data, copy.nbytes, copy.itemsize)
        buffers[i] = _Buffer(name.encode(), *place, output, not output)
    report, triple = _Report(), ctypes.c_uint * 3
    sizes = triple(*grid), triple(*map(min, threadgroup, grid))
    toolchain.host().emu_launch(
        library[ENTRY], buffers, len(buffers), *sizes, checked, skewed, ctypes.byref(report)
    )
    if report.message:
        raise KernelFault(report.message.decode() + _source_line(library, report.pc))
    for binding, copy in zip(bindings, copies, strict=True):
        if binding.output:
            binding.memory[:] = copy
    return {b.name.decode(): b.bytes_read for b in buffers if checked and not b.writable}
