"""Moves a CPU model's weights into Linux's huge pages.

A pass reads every weight once, and in 4 KB pages the processor keeps stopping to look pages up.
Huge ones took a tenth off a 16-bit pass of SmolLM2-135M, measured on one thread of an AVX2 EPYC.
"""

import ctypes
import os
import sys
import threading
from collections.abc import Iterable, Iterator
from contextlib import suppress
from pathlib import Path

import mlx.core as mx
import mlx.nn as nn
import numpy as np
from mlx.utils import tree_flatten

HUGE_PAGE = 2 << 20
MAX_GAP = 256 << 10  # arrays that lie this close share pages, as a small model's must
MADV_COLLAPSE = 25  # since Linux 6.1
SETTING = Path("/sys/kernel/mm/transparent_hugepage/enabled")


def use_huge_pages(model: nn.Module) -> None:
    """Moving takes about as long as loading did, so it is left to a thread that uses idle time."""
    if sys.platform != "linux" or mx.default_device() != mx.cpu or not _are_on_request():
        return
    spans = []
    for array in dict(tree_flatten(model.parameters())).values():
        with suppress(BufferError):  # a strided view has no span of its own
            spans.append((np.frombuffer(array, np.uint8).ctypes.data, array.nbytes))
    if pages := list(whole_pages(spans)):
        threading.Thread(target=_collapse, args=(pages,), name="huge pages", daemon=True).start()


def whole_pages(spans: Iterable[tuple[int, int]]) -> Iterator[int]:
    """The address of each huge page that these `(address, size)` spans fill between them."""
    runs: list[list[int]] = []
    for address, size in sorted(spans):
        if not runs or address - runs[-1][1] > MAX_GAP:
            runs.append([address, address])
        runs[-1][1] = max(runs[-1][1], address + size)
    for start, end in runs:
        yield from range(start + -start % HUGE_PAGE, end - HUGE_PAGE + 1, HUGE_PAGE)


def _are_on_request() -> bool:
    """With the other settings, the weights are in huge pages already or the owner wants none."""
    return SETTING.exists() and "[madvise]" in SETTING.read_text()


def _collapse(pages: list[int]) -> None:
    """The advice changes no byte, so it does no harm if it fails or if the model is gone."""
    with suppress(OSError):
        os.nice(19)  # on Linux, for this thread alone
    madvise = ctypes.CDLL(None).madvise
    for page in pages:
        madvise(ctypes.c_void_p(page), ctypes.c_size_t(HUGE_PAGE), MADV_COLLAPSE)
