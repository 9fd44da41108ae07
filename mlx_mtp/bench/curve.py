"""Measures what a verify pass and a draft step cost on this machine."""

import time
from collections.abc import Callable
from statistics import median

import mlx.core as mx
import mlx.nn as nn

from ..drafters import mtp_drafter
from ..loading.passes import pass_timer
from ..machine import wired
from ..models import FINAL, Target
from ..sampling import Sampler, make_settings
from .forecast import DRAFT_STEP, Curve

TOKEN_COUNTS = (1, 2, 3, 4, 5, 6, 8, 12, 16)
CONTEXT = 128
DRAFTS = 4


@wired()
def measure_curve(model: nn.Module, rounds: int = 7, kv_bits: int | None = None) -> Curve:
    """Medians over rounds that take the token counts in turn, so that load hits them all alike."""
    target = Target(model)
    time_pass = pass_timer(target, CONTEXT, (kv_bits, 64) if kv_bits else None)
    tokens = (1, 2) if target.fresh_caches().obstacle else TOKEN_COUNTS
    time_drafts = _draft_timer(target) if target.attachment.head is not None else None
    passes: dict[int, list[float]] = {count: [] for count in tokens}
    drafts = []
    for _ in range(rounds + 1):
        for count, seen in passes.items():
            seen.append(time_pass(count))
        if time_drafts:
            drafts.append(time_drafts() / DRAFTS)
    # The first round compiles.
    ms = {count: 1000 * median(seen[1:]) for count, seen in passes.items()}
    return Curve(ms, 1000 * median(drafts[1:]) / ms[1] if drafts else DRAFT_STEP)


def _draft_timer(target: Target) -> Callable[[], float]:
    caches = target.fresh_caches()
    sampler = Sampler(make_settings(target.vocab_size), target.kernels, [0], 0)
    drafter = mtp_drafter(target)(target, sampler, caches, [0])

    def seconds() -> float:
        # A pass each time, since a drafter may read the model's caches.
        caches.begin(1, provisional=False)
        logits, hidden = target(mx.zeros(1, mx.uint32), caches)
        caches.commit(1)
        token = next(sampler.sample(logits, None))
        assert hidden is not None
        mx.eval(hidden, token.array)
        began = time.perf_counter()
        drafter.update({FINAL: hidden}, [token])
        mx.eval(drafter.propose([drafter], [DRAFTS]))
        return time.perf_counter() - began

    return seconds


def curve_table(curves: dict[str, Curve]) -> str:
    """A line of milliseconds for each curve, and under it their ratios to one token's."""
    tokens = next(iter(curves.values())).ms
    lines = [f"{'tokens':<10}" + "".join(f"{count:>8}" for count in tokens)]
    for name, curve in curves.items():
        lines.append(f"{name + ', ms':<10}" + "".join(f"{ms:>8.1f}" for ms in curve.ms.values()))
        lines.append(" " * 10 + "".join(f"{ms / curve.ms[1]:>7.2f}x" for ms in curve.ms.values()))
    return "\n".join(lines)
