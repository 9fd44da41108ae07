"""Builds graphs as Metal would get them, on any machine, and counts their launches."""

import io
import re
from collections import Counter
from collections.abc import Callable
from contextlib import ExitStack
from typing import Any, TypeVar
from unittest.mock import patch

import mlx.core as mx
from mlx.utils import tree_flatten
from mlx_lm.models import gated_delta

T = TypeVar("T")

# These operations only change how a buffer is read, unless its layout forces a copy.
VIEWS = {
    "AsStrided", "Broadcast", "Contiguous", "Depends", "ExpandDims", "Flatten", "Reshape", "Slice",
    "Split", "Squeeze", "StopGradient", "Transpose", "Unflatten",
}  # fmt: skip

# On Metal each is one operation, but elsewhere MLX spells it out. A single one stands in,
# of the same shape, and of a kind that `mx.compile` cannot fuse with its neighbours either.
_FAST = {
    "rms_norm": lambda x, *_, **__: mx.cumsum(x, -1),
    "rope": lambda x, *_, **__: mx.cumsum(x, -1),
    "scaled_dot_product_attention": lambda q, k, v, **_: mx.cumsum(mx.depends(q, [k, v]), -1),
}


def as_on_metal(function: Callable[[], T]) -> T:
    """Call `function`, which may build graphs but not run them.

    A function compiled for any shape must have been called before, or it keeps its first shapes.
    """
    results = []

    def traced(x: mx.array) -> mx.array:
        results.append(function())
        return x

    with ExitStack() as stack:
        stack.enter_context(patch.multiple(mx.fast, **_FAST))
        stack.enter_context(patch.object(mx, "default_device", lambda: mx.gpu))
        stack.enter_context(patch.object(mx.metal, "is_available", lambda: True))
        kernel = gated_delta._make_gated_delta_packed_kernel()
        stack.enter_context(patch.object(gated_delta, "_gated_delta_kernel_packed", kernel))
        # Only while it traces for export does MLX take a Metal kernel without a Metal device.
        mx.export_function(lambda record: None, traced, mx.array(0))
    return results[0]


def operations(tree: Any) -> Counter[str]:
    """How many of each operation are behind the arrays in `tree`."""
    text = io.StringIO()
    mx.export_to_dot(text, *(x for _, x in tree_flatten(tree) if isinstance(x, mx.array)))
    return Counter(re.findall(r'label ="(\w+)"', text.getvalue()))


def launches(step: Callable[[], Any], weights: Any) -> Counter[str]:
    """The launches that one more call of `step` adds to the graph."""
    earlier = weights, step(), step()
    added = operations((earlier, step())) - operations(earlier)
    return Counter({name: count for name, count in added.items() if name not in VIEWS})
