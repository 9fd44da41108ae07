"""Turns mlx-lm's caches into JSON and NumPy bytes, which any thread can write, and back."""

from typing import Any

import mlx.core as mx
import numpy as np
from mlx_lm.models import cache as stock

from .vlm import RollbackVlmCache, VlmCache

_KINDS = vars(stock) | {kind.__name__: kind for kind in (VlmCache, RollbackVlmCache)}


def pack(tree: Any) -> tuple[Any, list[np.ndarray]]:
    """The layout of a tree of caches and arrays, and its arrays' bytes, which are not copied."""
    arrays: list[mx.array] = []

    def layout(node: Any) -> Any:
        if isinstance(node, mx.array):
            arrays.append(mx.contiguous(node).view(mx.uint8))
            return {"array": len(arrays) - 1, "dtype": str(node.dtype).rpartition(".")[2]}
        if isinstance(node, list | tuple):
            return {type(node).__name__: [*map(layout, node)]}
        if node is None or isinstance(node, int | float | str):
            return node
        if _KINDS.get(type(node).__name__) is not type(node):
            raise TypeError(f"{type(node).__name__} is not one of mlx-lm's caches")
        return {"cache": type(node).__name__, "state": layout(node.state)}

    described = layout(tree)
    mx.eval(arrays)
    return described, [*map(np.asarray, arrays)]


def unpack(layout: Any, arrays: list[np.ndarray]) -> Any:
    match layout:
        case {"array": index, "dtype": name}:
            return mx.array(arrays[index]).view(getattr(mx, "bool_" if name == "bool" else name))
        case {"list": items}:
            return [unpack(item, arrays) for item in items]
        case {"tuple": items}:
            return tuple(unpack(item, arrays) for item in items)
        case {"cache": name, "state": state}:
            return _KINDS[name].from_state(unpack(state, arrays))
    return layout
