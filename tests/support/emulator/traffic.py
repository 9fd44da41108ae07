"""Counts the bytes that each kernel reads."""

from collections.abc import Callable
from typing import NamedTuple

import mlx.core as mx
from mlx.utils import tree_flatten

from . import calls
from .backend import metal_backend
from .calls import Call

BF16 = mx.bfloat16


class Workload(NamedTuple):
    call: Callable[[int], Call]  # of so many tokens
    large: slice  # the arguments that hold the weights, the cache or the state


def _matmul(bits: int) -> Workload:
    return Workload(
        lambda tokens: calls.linear("matmul", BF16, bits, 64, tokens, 64, 5120),
        slice(1, 3),
    )


def _attend(bits: int, heads: tuple[int, int, int]) -> Workload:
    return Workload(lambda tokens: calls.attend(BF16, bits, 64, tokens, heads, 128), slice(1, 3))


WORKLOADS = {
    "matmul, 4-bit": _matmul(4),
    "matmul, 8-bit": _matmul(8),
    "matmul, 16-bit": _matmul(0),
    "attend, Qwen, 16-bit": _attend(0, (6, 1, 256)),
    "attend, Qwen, 4-bit": _attend(4, (6, 1, 256)),
    "attend, Gemma full, 16-bit": _attend(0, (8, 1, 512)),
    "gated_delta_layer": Workload(
        lambda tokens: calls.gated_delta_layer(BF16, tokens, (1, 3, 128, 128), 2, False), slice(1)
    ),
}


def least(workload: Workload) -> int:
    """Each byte of the weights, the filled cache or the state, once."""
    leaves = dict(tree_flatten(workload.call(1).args[workload.large])).values()
    return sum(x.nbytes for x in leaves if isinstance(x, mx.array))


def counted(workload: Workload, tokens: int) -> int:
    """The bytes of those that the default launch loads, summed over its threads."""
    call = workload.call(tokens)
    with metal_backend() as kernels:
        call.on(kernels)
        read = kernels.log[0].bytes_read
    large = ("matrix", "scales", "biases", "state")
    cached = ("keys", "values") if call.op == "attend" else ()
    return sum(count for name, count in read.items() if name.endswith(large + cached))
