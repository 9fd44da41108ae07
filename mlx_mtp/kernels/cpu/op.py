"""What the C++ kernels' operations share. A kernel trusts its inputs, so each says what it takes.

A launch is `(threads,)`. No result depends on it.
"""

from collections.abc import Callable
from typing import Any

import mlx.core as mx

from .. import examples
from ..backend import Op
from ..cases import Case
from ..tree import Tree

FLOATS = (mx.float32, mx.float16, mx.bfloat16)
BLOCK = 32  # what the widest vectors decode at a time


def cpu_op(
    reference: Callable[..., Any],
    example: Callable[..., Any],
    case: Callable[..., Case | None],
    takes: Callable[..., bool],
    run: Callable[..., Any],
    agrees: Callable[..., bool] = examples.agrees,
) -> Op:
    """`takes` is asked about a case's shape, and `run` is given the threads and the call."""
    return Op(
        reference,
        example,
        case,
        lambda cpu, case: [(cpu.threads,)] * takes(*case.shape),
        lambda cpu, case, launch, *args: run(cpu, *launch, *args),
        agrees=agrees,
    )


def tree_context(tree: Tree | None) -> str:
    """Trees are cases of their own, so that each kernel is checked on one."""
    return "tree" if tree else ""
