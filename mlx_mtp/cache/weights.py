"""Names the weights that filled a cache, so that another process can know them."""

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
