"""Merges the projections that read the same input, so that one matmul can compute them all.

The merged matrix takes the place of the separate ones, whose parameters become views of its rows.
So no weight is held twice, and mlx-lm finds every parameter under its own name. Replacing or
editing one ends the merge.
"""

from collections.abc import Sequence
from copy import copy
from itertools import accumulate, groupby, pairwise
from typing import Any
from weakref import finalize

import mlx.core as mx
import mlx.nn as nn

from ..kernels import Merged, Weight
from .changes import graph_node
from .layers import weight_of

# Each is in the order in which its layer asks for them.
_SAME_INPUT = (
    ("q_proj", "k_proj", "v_proj"),
    ("gate_proj", "up_proj"),
    ("in_proj_qkv", "in_proj_z", "in_proj_b", "in_proj_a"),
    ("in_proj_qkvz", "in_proj_ba"),
    ("gate", "shared_expert_gate"),
)
_PARAMETERS = "weight", "bias", "scales", "biases"  # a layer's names for a `Weight`'s arrays


def merge_projections(model: nn.Module) -> None:
    """In a model of mixed precision, neighbours of the same format are merged."""
    for module in model.modules():
        for names in _SAME_INPUT:
            layers = [module[name] for name in names if name in module]
            for kind, run in groupby(layers, _format):
                if kind and len(alike := _aligned([*run])) > 1:
                    alike[0].merge = _Merge(alike)


def _aligned(layers: list[nn.Module]) -> list[nn.Module]:
    """The first few. MLX's few-token kernel takes a large matrix only in whole 32s of rows."""
    rows = list(accumulate(len(layer["weight"]) for layer in layers))
    counts = [count for count, total in enumerate(rows, 1) if total % 32 == 0 and total >= 1024]
    return layers[: max(counts, default=len(layers))]


def _format(layer: nn.Module) -> tuple[Any, ...] | None:
    """All but the count of outputs. None for a layer that is not a single matrix."""
    weight = weight_of(layer)
    if weight is None or weight.matrix.ndim != 2:
        return None
    arrays = (None if x is None else (x.shape[1:], x.dtype) for x in weight[:4])
    return *arrays, *weight[4:]


class _Merge:
    def __init__(self, layers: Sequence[nn.Module]) -> None:
        parts = [weight for layer in layers if (weight := weight_of(layer))]
        by_kind = zip(*(part[:4] for part in parts), strict=True)
        arrays = (None if same[0] is None else mx.concatenate(list(same)) for same in by_kind)
        whole = Weight._make((*arrays, *parts[0][4:]))
        bounds = list(accumulate((len(part.matrix) for part in parts), initial=0))
        views = [whole.rows(slice(*span)) for span in pairwise(bounds)]
        self._starts, self._weights = bounds[1:-1], [whole, *views]
        for layer, view in zip(layers, views, strict=True):
            for name, array in zip(_PARAMETERS, view, strict=False):
                if array is not None:
                    layer[name] = copy(array)
                    finalize(layer[name], self._weights.clear)  # frees the merged matrix

    def of(self, weights: Sequence[Weight]) -> Merged | None:
        """None unless the first few of `weights` are still the views."""
        own = weights[: len(self._starts) + 1]
        if _values(own) != _values(self._weights[1:]):
            return None
        return Merged(self._weights[0], tuple(own[1:]), self._starts)


def _values(weights: Sequence[Weight]) -> list[Any]:
    return [graph_node(x).value if isinstance(x, mx.array) else x for w in weights for x in w]
