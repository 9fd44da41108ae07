"""Refuses a file of weights that has its full size, but zeros where a download never arrived.

Sound models have zeros too: padding, pruned rows, ablated layers. But those follow the rows of a
tensor, while a download stops at any byte.
"""

import math
import os
from collections.abc import Callable, Mapping
from itertools import groupby
from pathlib import Path

from ..errors import MTPError
from .header import Entry

BLOCK = 4096
SAMPLES, MAX_STRIDE = 1024, 4 << 20  # of blocks, so that a large model takes a moment
NEARBY = 256  # the bytes beside some zeros that show how common zeros are there

Read = Callable[[int, int], bytes]


def require_finished(path: Path, tensors: Mapping[str, Entry]) -> None:
    with path.open("rb", buffering=0) as file:

        def read(start: int, end: int) -> bytes:
            return os.pread(file.fileno(), end - max(start, 0), max(start, 0))

        if tensors and _has_hole(read, tensors):
            raise MTPError(
                f"{path} is unfinished: a part of its weights is still zeros; "
                "let its download end, or download it again"
            )


def _has_hole(read: Read, tensors: Mapping[str, Entry]) -> bool:
    first, last = min(t.start for t in tensors.values()), max(t.end for t in tensors.values())
    stride = min(max((last - first) // SAMPLES, BLOCK), MAX_STRIDE)
    samples = [*range(first, last - BLOCK, stride), last - BLOCK] if last - first > BLOCK else []
    matrices = [tensor for tensor in tensors.values() if len(tensor.shape) > 1]
    for is_zero, group in groupby(samples, lambda at: _is_zero(read(at, at + BLOCK))):
        if not is_zero:
            continue
        zeros = list(group)
        before = read(zeros[0] - stride, zeros[0])
        after = read(zeros[-1], min(zeros[-1] + stride + BLOCK, last))
        start = zeros[0] - len(before) + len(before.rstrip(b"\0"))
        end = zeros[-1] + len(after) - len(after.lstrip(b"\0"))
        if any(_cuts(read, m, start, 1) or _cuts(read, m, end, -1) for m in matrices):
            return True
        if end == last and any(matrix.start >= start for matrix in matrices):
            # Zeros to the end of the file are no ablation if they take a norm's gain, or all.
            # A file with an earlier norm of zeros stores its gains less 1.
            norms = (tensor for name, tensor in tensors.items() if "norm" in name)
            zeroed = [norm.start for norm in norms if _is_zero(read(norm.start, norm.end))]
            is_all = start <= first and len(tensors) > 1
            return min(zeroed, default=-1) >= start or is_all
    return False


def _cuts(read: Read, matrix: Entry, edge: int, step: int) -> bool:
    """Whether the zeros that lead from `edge`, in the direction `step`, cut into a trained row."""
    if not matrix.start < edge < matrix.end:
        return False
    row = matrix.size // math.prod(matrix.shape[:-1])
    lost = (matrix.start - edge) * step % row  # of the row that holds the edge

    def span(near: int, far: int) -> bytes:
        return read(*sorted((edge + step * near, edge + step * far)))

    return (
        lost > 5
        and _is_zero(span(0, 2 * row))
        and bytes(min(lost - 4, 16)) not in span(-NEARBY, 0)  # by chance, or in a sparse matrix
        and not _is_zero(span(-row, lost - row))  # pruned columns
    )


def _is_zero(data: bytes) -> bool:
    return data == bytes(len(data))
