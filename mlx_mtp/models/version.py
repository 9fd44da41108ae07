"""Tells whether a model still has the weights that filled a cache."""

from collections.abc import Iterator
from typing import Any
from weakref import ref

import mlx.core as mx


class WeightsVersion:
    """MLX replaces a parameter's array to change it: in adapters, training and `set_dtype`."""

    def __init__(self) -> None:
        self._arrays: list[ref[mx.array]] = []
        self._scales: list[float] = []
        self._version = object()

    def of(self, model: Any) -> object:
        """The same object for as long as the weights are the same."""
        leaves = list(_leaves(model))
        arrays = [leaf for leaf in leaves if isinstance(leaf, mx.array)]
        scales = [leaf for leaf in leaves if not isinstance(leaf, mx.array)]
        same = len(arrays) == len(self._arrays) and scales == self._scales
        if not (same and all(a is seen() for a, seen in zip(arrays, self._arrays, strict=True))):
            self._arrays, self._scales, self._version = [*map(ref, arrays)], scales, object()
        return self._version


def _leaves(tree: Any) -> Iterator[Any]:
    """The arrays, and the scales of LoRA layers, which are plain numbers."""
    if isinstance(tree, dict) and "lora_a" in tree:
        yield getattr(tree, "scale", None)
    for child in tree.values() if isinstance(tree, dict) else tree:
        if isinstance(child, mx.array):
            yield child
        elif isinstance(child, dict | list):
            yield from _leaves(child)
