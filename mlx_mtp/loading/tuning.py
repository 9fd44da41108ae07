"""Decides which kernels a model runs, by timing whole passes of it under a few plans.

Whether a kernel is right is a separate matter, which `kernels/check.py` settles at its first call.
"""

import hashlib
import logging
import os
from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path
from typing import NamedTuple

import mlx.core as mx
import mlx.nn as nn
from mlx.utils import tree_flatten

from ..background import watch_others
from ..errors import MTPError, first_line
from ..kernels.backend import ATTENTION, EXPERTS, FUSIONS, PRODUCTS, Backend, Plan
from ..kernels.cases import LONG_CONTEXT, TOKEN_BUCKETS, token_bucket
from ..kernels.check import Checker
from ..kernels.profile import Timing
from ..machine import wired
from ..models import Target
from ..sharding import group_of
from .passes import KvFormat, Passes, Timed

log = logging.getLogger("mlx_mtp")

MARGIN = 1.01  # a smaller gain is noise
QUICK_PASS = 0.02  # seconds; a shorter one is noisy, and cheap to time again
SMALL_PASS = 0.006
TIMED_CONTEXT = 4 * LONG_CONTEXT
# How far rounding may move a deep model's logits, as a share of their norm.
TOLERANCE = {mx.bfloat16: 0.1, mx.float16: 0.03, mx.float32: 0.005}


class _Disturbed(Exception):
    """Another thread used the device during a timing, which therefore says nothing."""


class Usage(NamedTuple):
    """What a call can reach. By default that is everything on a plain cache."""

    tokens: int = TOKEN_BUCKETS[-1]  # in one pass
    context: int = TIMED_CONTEXT
    kv: KvFormat | None = None


def check_kernels(model: nn.Module, usage: Usage) -> None:
    """Give the model its plans. Only this machine's first call for a kind of pass takes time."""
    for _ in _steps(Target(model), usage, thorough=False):
        pass


def resume_check(model: nn.Module, interrupted: Callable[[], bool]) -> None:
    """Try every launch setting that has not been tried, until `interrupted` is true."""
    if os.environ.get("MLX_MTP_CHECK") == "load":  # a benchmark's idle server must stay idle
        return
    for _ in _steps(Target(model), Usage(), thorough=True):
        if interrupted():
            return


def tune_kernels(model: nn.Module) -> Path:
    """Try every launch setting anew. Returns the profile that holds the result."""
    if not (checker := checker_of(model.mtp.kernels)):
        raise MTPError(
            "no kernels are in use here, so there is nothing to tune; see 'mlx_mtp doctor'"
        )
    checker.profile.timings.clear()
    for _ in _steps(Target(model), Usage(), thorough=True):
        pass
    if not os.access(checker.profile.path, os.W_OK):
        raise MTPError(f"cannot write {checker.profile.path}; make room, or set MLX_MTP_CACHE")
    return checker.profile.path


def checker_of(kernels: object) -> Checker | None:
    """None on stock MLX. From the first call on, a backend runs only kernels that have passed."""
    if not isinstance(kernels, Backend) or os.environ.get("MLX_MTP_CHECK") == "0":
        return None
    if isinstance(kernels.check, Checker):
        return kernels.check
    kernels.default_plan = kernels.untimed_plan()
    return Checker(kernels)


def _steps(target: Target, usage: Usage, thorough: bool) -> Iterator[None]:
    """Yields before each timing. It may be dropped there, and the backend is then in order."""
    if (draft := target.attachment.draft_model) is not None:
        yield from _steps(Target(draft), Usage(tokens=1, context=0), thorough)
    kernels, checker = target.kernels, checker_of(target.kernels)
    if not checker or group_of(target.model) is not None:  # one rank cannot run a pass alone
        return
    if target.has_user_code:  # which is to see no passes but the user's own
        return
    assert isinstance(kernels, Backend)
    contexts: dict[str, KvFormat | None] = {"": None}
    if kernels.group(ATTENTION):
        contexts |= {"long": None} if usage.context > LONG_CONTEXT else {}
        contexts |= {"quantised": usage.kv} if usage.kv else {}
    most = token_bucket(min(usage.tokens, kernels.max_decode_tokens))
    try:
        for context, kv in contexts.items():
            yield from _plan_passes(target, checker, most, context, kv, thorough)
    except (RuntimeError, MemoryError) as error:  # the next call tries again
        log.warning("The kernels could not be timed now: %s.", first_line(error))
    except _Disturbed:
        log.debug("The kernels will be timed once no other model is at work.")


def _plan_passes(
    target: Target, checker: Checker, most: int, context: str, kv: KvFormat | None, thorough: bool
) -> Iterator[None]:
    """For passes of up to `most` tokens on one kind of context."""
    kernels, model, passes = checker.backend, _model_key(target), None
    kernels.forget_stored_times = partial(checker.profile.forget_times, model)
    plan: Plan = {}
    for tokens in TOKEN_BUCKETS[: TOKEN_BUCKETS.index(most) + 1]:
        key = f"{model} {tokens} {context}"
        timing = checker.profile.timings.get(key)
        if timing is None or timing.thorough < thorough:
            yield
            if watch_others()():
                raise _Disturbed
            if passes is None:
                log.info("Timing the kernels on this machine (the results are kept)...")
                with wired():
                    passes = Passes(target, TIMED_CONTEXT * bool(context), kv)
            search = _Search(kernels, passes, (tokens, context), plan, thorough)
            for candidate in search.candidates():
                yield
                search.consider(candidate)
            timing = search.result()
            # A kernel that an error kept out may work at the next start.
            checker.profile.add_timing(key, timing, lasting=not checker.failed)
        kernels.follow(tokens, context, plan := timing.plan, timing.seconds)
    if passes is not None:
        del passes, search
        mx.clear_cache()
        mx.reset_peak_memory()  # this memory is no part of any generation's


class _Search:
    """Finds the fastest plan for one kind of pass, from the one that won with fewer tokens."""

    def __init__(
        self, kernels: Backend, passes: Passes, kind: tuple[int, str], start: Plan, thorough: bool
    ) -> None:
        self._kernels, self._passes, self._kind, self._thorough = kernels, passes, kind, thorough
        self._settings = dict.fromkeys(kernels.switches, 1)  # of each operation that the pass has
        self._plan = start if kernels.stock_competes else kernels.default_plan
        self._timed = self._time(self._plan, 1 if kernels.stock_competes else 2)

    def result(self) -> Timing:
        thorough = self._thorough or not self._kernels.stock_competes
        return Timing(self._plan, self._timed.seconds, thorough)

    def candidates(self) -> Iterator[Plan]:
        """Each differs from the best plan so far in one group of operations, or in one setting."""
        if not self._kernels.stock_competes:
            return
        tokens, context = self._kind
        # The fusions gain more with drafts than without, and then at any count of them.
        in_doubt = tokens == 1 or (
            tokens == 4 and self._plan.keys().isdisjoint(self._kernels.group(FUSIONS))
        )
        groups = [FUSIONS] * (in_doubt or self._thorough) + [EXPERTS, PRODUCTS]
        for group in [ATTENTION] if context else groups + [ATTENTION] * self._thorough:
            ops = self._kernels.group(group)
            if self._settings.keys().isdisjoint(ops):
                continue
            is_off = self._plan.keys().isdisjoint(ops)
            yield self._changed(ops, 0 if is_off else None)
            for op in filter(self._settings.get, ops) if self._thorough else ():
                for index in (None, *range(self._settings[op])):
                    yield self._changed([op], index)
        # A small model waits for the host, so there a fusion may cost more than it saves.
        if self._timed.seconds < SMALL_PASS and tokens <= 4 and not context:
            for op in filter(self._settings.get, reversed(self._kernels.group(FUSIONS))):
                yield self._changed([op], None if op in self._plan else 0)

    def consider(self, plan: Plan) -> None:
        if plan == self._plan:
            return
        rounds = 3 if self._thorough or self._timed.seconds < QUICK_PASS else 1
        timed, adds = self._time(plan, rounds), len(plan) >= len(self._plan)
        if rounds > 1:  # the best plan is timed before and after, as a machine's speed drifts
            again = self._time(self._plan, rounds)
            self._timed = min(self._timed, again, key=lambda each: each.seconds)
        wins = timed.seconds * (MARGIN if adds else 1) < self._timed.seconds
        if not _agree(timed.logits, self._timed.logits):  # each is right, but not in this model
            ops = ", ".join(sorted(plan.keys() ^ self._plan.keys()))
            log.warning("Using stock MLX, as the model's logits change with kernels (%s).", ops)
            wins = not adds
        if wins:
            self._plan, self._timed = plan, timed

    def _changed(self, ops: list[str], index: int | None) -> Plan:
        others = {op: own for op, own in self._plan.items() if op not in ops}
        return others if index is None else others | dict.fromkeys(ops, index)

    def _time(self, plan: Plan, rounds: int) -> Timed:
        kernels, disturbed = self._kernels, watch_others()
        with wired(), kernels.trying(*self._kind, plan):
            timed = self._passes.time(self._kind[0], rounds)
            if disturbed():
                raise _Disturbed
            for case in kernels.chosen:
                if count := len(kernels.launches(case)):
                    self._settings[case.op] = max(count, self._settings.get(case.op, 0))
        return timed


def _agree(logits: mx.array, expected: mx.array) -> bool:
    """By the middle token, since rounding may give another one a different expert."""
    wide = expected.astype(mx.float32)
    errors = mx.linalg.norm(logits - wide, axis=-1) / mx.linalg.norm(wide, axis=-1)
    # A model that overflows is no kernel's fault, and a generation reports it.
    return bool((mx.median(errors) <= TOLERANCE[expected.dtype]) | ~mx.isfinite(wide).all())


def _model_key(target: Target) -> str:
    """Equal for models of one shape. Two layers are enough to tell, and quick to go through."""
    model = target.model
    weights = dict(tree_flatten([model.layers[index].parameters() for index in (0, -1)]))
    layout = [(name, weight.shape, weight.dtype) for name, weight in weights.items()]
    identity = type(model), len(model.layers), target.vocab_size, layout
    return hashlib.sha256(repr(identity).encode()).hexdigest()[:16]
