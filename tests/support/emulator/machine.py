"""Hands buffers to host.cpp, which runs a compiled kernel over its grid."""

import ctypes
import math
import re
import shutil
import subprocess
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from . import toolchain
from .errors import KernelFault
from .translation import ENTRY

GAP = 4096  # around each buffer, so that a near miss is blamed on the right one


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


def _isolated(memory: np.ndarray, shifted: bool) -> np.ndarray:
    """A copy that is aligned like a GPU buffer, with NaN on both sides."""
    block = np.full(memory.nbytes + 2 * GAP + 256, 0xFF, np.uint8)
    start = GAP + -block.ctypes.data % 256 + shifted * memory.itemsize
    copy = block[start:][: memory.nbytes].view(memory.dtype)
    copy[:] = memory
    return copy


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
    copies = [_isolated(binding.memory, binding.shifted) for binding in bindings]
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
