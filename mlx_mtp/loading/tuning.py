"""Has the kernels checked on a loaded model's own layers, before that model uses them."""

import os
from collections.abc import Callable
from dataclasses import dataclass, field
from pathlib import Path

import mlx.core as mx
import mlx.nn as nn

from ..drafters import BlockDrafter, mtp_drafter
from ..errors import MTPError
from ..kernels import SamplingParams
from ..kernels.backend import TOKEN_BUCKETS, Backend, Case
from ..kernels.tuning import Tuner, Use, WholeModel, record
from ..models import Target
from ..sharding import group_of
from .passes import CheckPasses, KvFormat

# Greedy, plain and filtered sampling may each run on other kernels.
_SAMPLING = SamplingParams(), SamplingParams(1.0), SamplingParams(1.0, top_k=20)


@dataclass
class _Check:
    """Where the check of one model stands in this process."""

    tuner: Tuner | None = None
    seen: set[tuple[KvFormat | None, frozenset[mx.Dtype]]] = field(default_factory=set)
    unfinished: set[KvFormat | None] = field(default_factory=set)


def check_kernels(model: nn.Module, kv: KvFormat | None = None) -> None:
    """Costs nothing when this model, in its present type, has been seen in this process."""
    target = Target(model)
    if os.environ.get("MLX_MTP_CHECK") == "0" or not (tuner := tuner_of(target)):
        return
    check, types = target.attachment.shared(_Check), frozenset(_float_types(model))
    for form in (None, kv):  # a cache is plain until it is long enough to be quantised
        if (form, types) not in check.seen:
            uses = uses_of(target, form)
            if tuner.check(uses, whole_model(target, form)):
                _release_memory()
            if tuner.left(uses):
                check.unfinished.add(form)
            check.seen.add((form, types))


def resume_check(model: nn.Module, interrupted: Callable[[], bool]) -> None:
    """Check what `check_kernels` had no time for, while nothing else runs on the model.

    It returns at once if nothing is left, else at the end or soon after `interrupted` is true.
    """
    if os.environ.get("MLX_MTP_CHECK") == "load":
        return
    target = Target(model)
    check = target.attachment.shared(_Check)
    for form in list(check.unfinished):
        if check.tuner and not interrupted():
            if check.tuner.resume(uses_of(target, form), whole_model(target, form), interrupted):
                check.unfinished.remove(form)
            _release_memory()
    if (draft := target.attachment.draft_model) is not None:
        resume_check(draft, interrupted)


def tune_kernels(model: nn.Module) -> Path:
    """Search all launch settings. Returns the profile that holds the result."""
    target = Target(model)
    if not (tuner := tuner_of(target)):
        raise MTPError(
            "no kernels are in use here, so there is nothing to tune; see 'mlx_mtp doctor'"
        )
    tuner.check(uses_of(target), whole_model(target), thorough=True)
    for profile in tuner.profiles:
        profile.save(strict=True)
    return tuner.profile.path


def tuner_of(target: Target) -> Tuner | None:
    """None on stock MLX. From the first call on, only kernels that have passed are used."""
    check = target.attachment.shared(_Check)
    if check.tuner is None and isinstance(target.kernels, Backend):
        check.tuner = Tuner(target.kernels)
    return check.tuner


def whole_model(target: Target, kv: KvFormat | None = None) -> WholeModel | None:
    """None on a CPU, where stock MLX would take minutes, and where a pass needs other ranks."""
    if target.kernels.name == "cpu" or group_of(target.model) is not None:
        return None
    return CheckPasses(target, kv)


def uses_of(target: Target, kv: KvFormat | None = None) -> dict[Case, Use]:
    """Every call that decoding can make, from graphs that are never run."""
    assert isinstance(target.kernels, Backend)

    def dummy_run() -> None:
        for count in TOKEN_BUCKETS:
            tokens, caches = mx.zeros(count, mx.uint32), target.fresh_caches()
            if kv:
                caches.quantise(*kv)
            caches.begin(count, provisional=False)
            logits, hidden = target(tokens, caches)
            target.kernels.submit_every(count)
            if count == 1 and target.takes_tails and target.attachment.head is None and not kv:
                caches.commit(count)
                target(tokens, caches.fork(True))  # a step of it as a draft model
            if count <= 16:
                target.kernels.sample(logits, SamplingParams(1.0), range(count), None)
            if target.attachment.block is not None:
                BlockDrafter.dummy_run(target, count)
            if target.attachment.head is not None and hidden is not None:
                state, outputs = mtp_drafter(target).dummy_run(target, caches, hidden)
                for weight, ids in outputs:
                    for params in _SAMPLING:
                        target.kernels.draft_sample(state, weight, params, 0, ids)

    return record(target.kernels, dummy_run)


def _release_memory() -> None:
    mx.clear_cache()
    mx.reset_peak_memory()  # the check's memory is no part of any generation's


def _float_types(model: nn.Module) -> set[mx.Dtype]:
    """Of the last layer, which is enough to notice `set_dtype` and `nn.quantize`."""
    modules = model.layers[-1].modules()
    return {module["weight"].dtype for module in modules if "weight" in module}
