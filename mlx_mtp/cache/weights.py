"""Tells whether a model has the weights that filled a cache, in this process or in another."""

import hashlib
from collections.abc import Iterator
from dataclasses import is_dataclass
from functools import cached_property
from typing import Any
from weakref import ref

import mlx.core as mx
import numpy as np

SAMPLED_VALUES = 1024  # of each array, for its digest


class Weights:
    """Stands for one state of a model's weights."""

    def __init__(self, model: Any) -> None:
        self._model = ref(model)

    @cached_property
    def digest(self) -> str:
        return digest_of(self._model())


class WeightsWatch:
    """MLX replaces a parameter's array to change it: in adapters, training and `set_dtype`."""

    def __init__(self) -> None:
        self._arrays: list[ref[mx.array]] = []
        self._scales: list[float] = []
        self._version: Weights | None = None

    def version(self, model: Any) -> Weights:
        """The same object for as long as the weights are the same."""
        nodes = list(_nodes(model))
        arrays = [node for node in nodes if isinstance(node, mx.array)]
        # A LoRA layer's scale is a plain number.
        scales = [getattr(n, "scale", 0) for n in nodes if isinstance(n, dict) and "lora_a" in n]
        same = len(arrays) == len(self._arrays) and scales == self._scales
        same = same and all(a is seen() for a, seen in zip(arrays, self._arrays, strict=True))
        if self._version is None or not same:
            self._arrays, self._scales, self._version = [*map(ref, arrays)], scales, Weights(model)
        return self._version


def digest_of(model: Any) -> str:
    """Of each array's checksum and evenly spaced values, and of the modules' settings.

    The checksums take one read of the weights, where hashing them all would take a minute.
    """
    digest, samples = hashlib.sha256(), list[mx.array]()
    for node in _nodes(model):
        if isinstance(node, mx.array):
            digest.update(f"{node.shape} {node.dtype}".encode())
            words = node.reshape(-1).view(mx.uint8 if node.nbytes % 4 else mx.uint32)
            # An odd stride, so that the values are not all of one column.
            samples += words.sum(), words[:: words.size // SAMPLED_VALUES | 1]
            mx.async_eval(samples[-2:])
        else:
            settings = sorted(getattr(node, "__dict__", {}).items())
            digest.update(repr([pair for pair in settings if _is_setting(*pair)]).encode())
    for sample in samples:
        digest.update(np.asarray(sample).tobytes())
    return digest.hexdigest()[:24]


def _is_setting(name: str, value: Any) -> bool:
    is_config = name in ("args", "config") and is_dataclass(value)
    return is_config or (isinstance(value, int | float | str) and not name.startswith("_"))


def _nodes(tree: Any) -> Iterator[Any]:
    """A model's modules and arrays."""
    yield tree
    for child in tree.values() if isinstance(tree, dict) else tree:
        if isinstance(child, mx.array):
            yield child
        elif isinstance(child, dict | list):
            yield from _nodes(child)
