"""Has the kernels checked on a loaded model's own layers, before that model uses them."""

import os
import time
from collections.abc import Callable
from pathlib import Path

import mlx.core as mx
import mlx.nn as nn

from ..drafters import mtp_drafter
from ..errors import MTPError
from ..kernels import SamplingParams
from ..kernels.backend import TOKEN_BUCKETS, Backend, Case
from ..kernels.tuning import Tuner, Use, record
from ..models import Target
from ..sharding import group_of

KvFormat = tuple[int, int]  # bits and group size


def check_kernels(model: nn.Module, kv: KvFormat | None = None) -> None:
    """Costs nothing when this model, in its present type, has been seen in this process."""
    target = Target(model)
    if not isinstance(target.kernels, Backend) or os.environ.get("MLX_MTP_CHECK") == "0":
        return
    seen = target.attachment.learnt.setdefault("checked", set())
    state = kv, frozenset(_float_types(model))
    if state not in seen:
        # A cache is plain until it is long enough to be quantised.
        uses = uses_of(target) | (uses_of(target, kv) if kv else {})
        # A pass of a split model needs every rank, and each rank has its own cases to check.
        time_pass = pass_timer(target) if group_of(model) is None else lambda rows: 0.0
        if tuner_of(target).check(uses, time_pass):
            mx.clear_cache()
            mx.reset_peak_memory()  # the checks' memory is no part of any generation's
        seen.add(state)


def tune_kernels(model: nn.Module) -> Path:
    """Search all launch settings. Returns the profile that holds the result."""
    target = Target(model)
    if not isinstance(target.kernels, Backend):
        raise MTPError(
            "no kernels are in use here, so there is nothing to tune; see 'mlx_mtp doctor'"
        )
    tuner = tuner_of(target)
    tuner.check(uses_of(target), pass_timer(target), thorough=True)
    tuner.profile.save(strict=True)
    return tuner.profile.path


def tuner_of(target: Target) -> Tuner:
    assert isinstance(target.kernels, Backend)
    learnt = target.attachment.learnt
    if "tuner" not in learnt:
        learnt["tuner"] = Tuner(target.kernels)
    return learnt["tuner"]


def uses_of(target: Target, kv: KvFormat | None = None) -> dict[Case, Use]:
    """Every call that decoding can make, from graphs that are never run."""
    assert isinstance(target.kernels, Backend)

    def rehearse() -> None:
        for rows in TOKEN_BUCKETS:
            tokens, caches = mx.zeros(rows, mx.uint32), target.fresh_caches()
            if kv:
                caches.quantise(*kv)
            caches.begin(rows, provisional=False)
            logits, hidden = target(tokens, caches)
            if rows <= 16:
                target.kernels.sample(logits, SamplingParams(), range(rows), None)
            if target.attachment.head is not None and hidden is not None:
                state, outputs = mtp_drafter(target).rehearse(target, caches, hidden)
                for weight, ids in outputs:
                    for temp in (0.0, 1.0):
                        target.kernels.draft_sample(state, weight, SamplingParams(temp), 0, ids)

    return record(target.kernels, rehearse)


def pass_timer(
    target: Target, context: int = 0, kv_bits: int | None = None
) -> Callable[[int], float]:
    """Gives the seconds that a verify pass over so many rows takes, after `context` tokens."""
    caches = target.fresh_caches()
    tokens = mx.arange(max(context, 16), dtype=mx.uint32) % target.vocab_size
    if context:
        caches.begin(context, provisional=False)
        target(tokens[:context], caches)
        caches.commit(context)
        if kv_bits:
            caches.quantise(kv_bits, 64)
        caches.evaluate()

    def seconds(rows: int) -> float:
        began = time.perf_counter()
        caches.begin(rows, provisional=rows > 1)
        mx.eval(target(tokens[:rows], caches)[0])
        caches.commit(0)
        return time.perf_counter() - began

    return seconds


def _float_types(model: nn.Module) -> set[mx.Dtype]:
    """Of the last layer, which is enough to notice `set_dtype` and `nn.quantize`."""
    modules = model.layers[-1].modules()
    return {module["weight"].dtype for module in modules if "weight" in module}
