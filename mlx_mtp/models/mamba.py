"""Lets recurrent layers roll back, by noting the calls that advance them."""

from copy import copy
from functools import partial
from typing import Any

import mlx.nn as nn
from mlx_lm.models import (
    falcon_h1,
    granitemoehybrid,
    jamba,
    lfm2,
    lfm2_moe,
    mamba2,
    nemotron_h,
    plamo2,
    qwen3_5,
    qwen3_next,
)

from ..cache.replay import note_call
from ..kernels import Kernels
from .frozen import Fusers, Run


def _noted(method: Run, *args: Any, **kwargs: Any) -> Any:
    note_call(method, args, kwargs)
    return method(*args, **kwargs)


def _note_scan(_: Kernels, layer: nn.Module) -> Run:
    plain = copy(layer)
    layer._conv, layer._ssm = partial(_noted, plain._conv), partial(_noted, plain._ssm)
    return layer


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
# These are called only in a decoder layer that is not fused.
_GATED_DELTA = qwen3_5.GatedDeltaNet, qwen3_next.Qwen3NextGatedDeltaNet

REPLAYABLE: Fusers = {
    **dict.fromkeys(_MAMBA_2, _note_scan),
    **dict.fromkeys(_OTHERS + _GATED_DELTA, lambda _, layer: partial(_noted, layer)),
}
