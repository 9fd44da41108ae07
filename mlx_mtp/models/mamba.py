"""Lets the recurrent layers of Mamba hybrids roll back, by noting the calls that advance them."""

from collections.abc import Callable
from functools import partial
from typing import Any

from mlx_lm.models import (
    falcon_h1,
    granitemoehybrid,
    jamba,
    lfm2,
    lfm2_moe,
    mamba2,
    nemotron_h,
    plamo2,
)

from ..cache.replay import note_call


def _noting(method: Callable[..., Any]) -> Callable[..., Any]:
    def noted(layer: Any, *args: Any, **kwargs: Any) -> Any:
        note_call(partial(method, layer), args, kwargs)
        return method(layer, *args, **kwargs)

    return noted


def _replayable(layer: type, *methods: str) -> type:
    return type(layer.__name__, (layer,), {name: _noting(getattr(layer, name)) for name in methods})


# These have methods for the convolution and the scan alone, so a replay reads no matrix again.
_MAMBA_2 = (
    falcon_h1.FalconH1Mixer,
    granitemoehybrid.GraniteMoeHybridMamba2Mixer,
    mamba2.Mamba2Block,
    nemotron_h.NemotronHMamba2Mixer,
    plamo2.Mamba,
)
# These are called whole. MLX is lazy, so their output projection is not computed again.
_OTHERS = jamba.JambaMambaMixer, lfm2.ShortConv, lfm2_moe.ShortConv

# mlx-lm's layers, and the subclasses that take their place.
REPLAYABLE: dict[type, type] = {
    **{layer: _replayable(layer, "_conv", "_ssm") for layer in _MAMBA_2},
    **{layer: _replayable(layer, "__call__") for layer in _OTHERS},
}
