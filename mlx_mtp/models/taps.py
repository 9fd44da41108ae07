"""Reaches the states between a model's parts, while mlx-lm's own code runs them."""

from collections.abc import Callable, Collection
from functools import partial
from typing import Any

import mlx.core as mx
import mlx.nn as nn

from .frozen import unfused

EMBEDDING = -1  # as a layer's number: what enters the first layer
FINAL = -2  # and what leaves the final norm

Listener = Callable[[int, mx.array], None]


class _StandIn:
    """Has a module's attributes, but `call` takes the place of calling it."""

    def __init__(self, module: Any, call: Callable[..., Any]) -> None:
        self._module, self._call = module, call

    def __getattr__(self, name: str) -> Any:
        return getattr(self._module, name)

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        return self._call(*args, **kwargs)


def tapped(decoder: nn.Module, layers: Collection[int], listener: Listener) -> nn.Module:
    """A copy of `decoder` that tells `listener` what leaves these layers, and perhaps others."""
    shown = getattr(decoder, "tapped_state", lambda states: states)

    def call(index: int, x: mx.array, *args: Any, **kwargs: Any) -> Any:
        if index == 0:
            listener(EMBEDDING, shown(x))
        out = decoder.layers[index](x, *args, **kwargs)
        listener(index, shown(out[0] if isinstance(out, tuple) else out))
        return out

    view = unfused(decoder)
    view.layers = list(decoder.layers)
    for index in {max(0, layer) for layer in layers}:
        view.layers[index] = _StandIn(decoder.layers[index], partial(call, index))
    return view


def output_stage(text: nn.Module) -> Callable[[mx.array], mx.array]:
    """What a text model does after its decoder: from final states to logits."""
    stage = unfused(text)
    stage.model = _StandIn(text.model, lambda states, *_, **__: states)
    return stage
