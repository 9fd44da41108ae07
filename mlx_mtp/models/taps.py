"""Reads the residual stream between a model's layers, without changing the model."""

from collections.abc import Callable, Collection
from typing import Any

import mlx.core as mx
import mlx.nn as nn

EMBEDDING = -1  # as a layer's number: what enters the first layer
FINAL = -2  # and what leaves the final norm

Listener = Callable[[int, mx.array], None]


class _Tap:
    def __init__(self, layer: nn.Module, index: int, listener: Listener) -> None:
        self._layer, self._index, self._listener = layer, index, listener

    def __getattr__(self, name: str) -> Any:
        return getattr(self._layer, name)

    def __call__(self, x: mx.array, *args: Any, **kwargs: Any) -> Any:
        if self._index == 0:
            self._listener(EMBEDDING, x)
        out = self._layer(x, *args, **kwargs)
        self._listener(self._index, out[0] if isinstance(out, tuple) else out)
        return out


def tapped(decoder: nn.Module, layers: Collection[int], listener: Listener) -> nn.Module:
    """A view of `decoder` that tells `listener` what leaves these layers, and perhaps others.

    It is for one pass. Other threads go on using `decoder` itself.
    """
    view: Any = dict.__new__(type(decoder))
    vars(view).update(vars(decoder))
    dict.update(view, decoder)
    view["layers"] = list(decoder["layers"])
    for index in {max(0, layer) for layer in layers}:
        view["layers"][index] = _Tap(decoder["layers"][index], index, listener)
    return view
