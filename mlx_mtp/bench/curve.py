"""Measures what a verify pass and each drafter cost on this machine, and what is accepted."""

import time
from statistics import median
from typing import Any

import mlx.core as mx
import mlx.nn as nn

from ..api import make_request, stream_generate
from ..engine import PLAIN, Choice, Request
from ..engine.step import propose, step
from ..estimates import DraftCost
from ..loading.passes import Passes
from ..machine import wired
from ..models import Target
from .forecast import Curve
from .prompts import PROMPTS, encode

TOKEN_COUNTS = (1, 2, 3, 4, 5, 6, 8, 12, 16)
CONTEXT = 128
DRAFTS = 4
ACCEPTANCE_PROMPTS, ACCEPTANCE_TOKENS = 2, 64


@wired()
def measure_curve(model: nn.Module, rounds: int = 5) -> Curve:
    """Medians over rounds that take the token counts in turn, so that load hits them all alike."""
    target = Target(model)
    timer = Passes(target, CONTEXT)
    tokens = (1, 2) if target.fresh_caches().without_rollback else TOKEN_COUNTS
    passes: dict[int, list[float]] = {count: [] for count in tokens}
    for _ in range(rounds):
        for count, seen in passes.items():
            seen.append(timer.time(count).seconds)
    return Curve({count: 1000 * median(seen) for count, seen in passes.items()})


@wired()
def measure_drafters(model: nn.Module, tokenizer: Any, rounds: int = 7) -> dict[str, DraftCost]:
    """What each loaded drafter costs, in plain passes, from the times of one draft and of four."""
    target, costs = Target(model), dict[str, DraftCost]()
    if target.fresh_caches().without_rollback:
        return {}
    attachment = target.attachment
    loaded = {"mtp": attachment.head, **attachment.drafters, "model": attachment.draft_model}
    for name in (name for name, weights in loaded.items() if weights):
        request = make_request(target, tokenizer, [0], {"drafter": name, "max_tokens": -1})
        request.start()
        deepest = min(DRAFTS, request.drafters[name].max_depth or DRAFTS)
        runs = [[_drafting_share(request, d) for d in (1, deepest)] for _ in range(rounds + 1)][1:]
        one, several = map(median, zip(*runs, strict=True))
        per_token = max(0.0, several - one) / max(1, deepest - 1)
        costs[name] = DraftCost(max(0.0, one - per_token), per_token)
    return costs


def measure_acceptance(model: nn.Module, tokenizer: Any, drafter: str, task: str) -> float:
    """In greedy replies, the share of drafts accepted where all those before them were."""
    accepted = tried = 0
    for text in PROMPTS[task][:ACCEPTANCE_PROMPTS]:
        prompt = encode(tokenizer, text)
        *_, last = stream_generate(
            model, tokenizer, prompt, ACCEPTANCE_TOKENS, depth=2, drafter=drafter
        )
        accepted += last.stats.accepted
        tried += sum(min(cycle.accepted + 1, len(cycle.drafts)) for cycle in last.stats.trace)
    return round(accepted / max(1, tried), 3)


def _drafting_share(request: Request, depth: int) -> float:
    """A draft's time, over that of the plain step before it."""
    began, [drafter] = time.perf_counter(), request.drafters.values()
    request.reply.end_ids.clear()
    step(request.target, [request], [PLAIN])
    request.reply.wait()
    passed = time.perf_counter()
    mx.eval([draft.tokens for draft in propose([request], [Choice(drafter.name, depth)])])
    return (time.perf_counter() - passed) / (passed - began)


def curve_table(curves: dict[str, Curve]) -> str:
    """A line of milliseconds for each curve, and under it their ratios to one token's."""
    tokens = next(iter(curves.values())).ms
    lines = [f"{'tokens':<10}" + "".join(f"{count:>8}" for count in tokens)]
    for name, curve in curves.items():
        lines.append(f"{name + ', ms':<10}" + "".join(f"{ms:>8.1f}" for ms in curve.ms.values()))
        lines.append(" " * 10 + "".join(f"{ms / curve.ms[1]:>7.2f}x" for ms in curve.ms.values()))
    return "\n".join(lines)
