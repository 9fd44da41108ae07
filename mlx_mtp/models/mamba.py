"""Lets recurrent layers roll back, by noting the calls that advance them."""

from copy import copy
from functools import partial
from typing import Any

import mlx.core as mx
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
from mlx_lm.models.cache import ArraysCache

from ..cache.replay import note_call
from ..kernels import Kernels
from .frozen import Fusers, Run


def _noted(method: Run, *args: Any, **kwargs: Any) -> Any:
    note_call(method, args, kwargs)
    return method(*args, **kwargs)


def _scan(kernels: Kernels, scan: Run, *args: Any, **options: Any) -> mx.array:
    """On Metal, mlx-lm scans one token in two launches, but several in about fifty."""
    (batch, tokens), has_state = args[0].shape[:2], any(type(x) is ArraysCache for x in args)
    few = batch == 1 < tokens <= 8 and all(value is None for value in options.values())
    if not (few and has_state and kernels.is_on("scan_steps", tokens)):
        return scan(*args, **options)
    steps = (mx.split(x, tokens, axis=1) if type(x) is mx.array else [x] * tokens for x in args)
    return mx.concatenate([scan(*step, **options) for step in zip(*steps, strict=True)], axis=1)


def _note_scan(kernels: Kernels, layer: nn.Module) -> Run:
    plain = copy(layer)
    layer._conv = partial(_noted, plain._conv)
    layer._ssm = partial(_noted, partial(_scan, kernels, plain._ssm))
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
