"""Runs the real controller on a simulated clock, over published Macs' cost curves."""

import random
from contextlib import nullcontext
from statistics import mean
from types import SimpleNamespace

from mlx_mtp import Drafter
from mlx_mtp.bench.forecast import Curve
from mlx_mtp.engine.controller import Controller, Outcome
from mlx_mtp.estimates import MAX_DEPTH, DraftCost, History
from mlx_mtp.kernels import Kernels

# Milliseconds of a whole pass, by tokens. They are third-party measurements, from lablup/mlxcel's
# docs/benchmark_results/qwen38-mtp-m1ultra-2026-08-16.md (M1 Ultra), lablup/mlxcel#1182 (M5 Max,
# 27B; the chip is inferred from the thread) and ml-explore/mlx#3791 (70B).
CURVES = {
    "M1 Ultra, 27B": Curve({1: 43.6, 2: 75.0, 3: 104.4, 4: 133.2, 8: 238.7}),
    "M1 Ultra, 27B, with rollback": Curve({1: 43.6, 2: 75.7, 3: 106.2, 4: 135.5, 8: 244.0}),
    "M5 Max, 27B": Curve({1: 39.4 / 1.29, 4: 39.4, 8: 75.7}),
    "M5 Max, 27B, cold": Curve({1: 30.7, 4: 37.3}),
    "M5 Max, 27B, hot": Curve({1: 31.0, 4: 50.6}),
    "M5 Max, 70B": Curve({1: 76.4, 3: 85.0, 5: 108.2, 8: 167.9, 12: 294.6}),
    "M5 Max, 70B, patched MLX": Curve({1: 75.9, 3: 84.8, 5: 112.7, 8: 170.8, 12: 241.5, 16: 296}),
}
NOISE = 0.1

# The M1 Ultra run that lost 30% at depth 2, with 2.18 tokens a cycle. Besides the verify pass, its
# cycles spent 19.9 ms on three drafts, 13 on extending the head's cache and 2.7 on rolling back.
_VERIFY = CURVES["M1 Ultra, 27B, with rollback"].ms
PUBLISHED_LOSS = (
    Curve(
        {tokens: ms + (13 + 2.7) * (tokens > 1) for tokens, ms in _VERIFY.items()}, 19.9 / 3 / 43.6
    ),
    0.696,
)

WAIT = 0.1  # of a plain pass: what the host takes when the device has nothing queued


class Guesser(Drafter):
    """Right with the chance that its request's `rates` has for its name."""

    def __init__(self, name="mtp", cost=(0, 0.06), can_score=True):
        self.name, self.cost, self.can_score = name, DraftCost(*cost), can_score
        self.layers = (self.FINAL,) * (name == "mtp")

    def guesses(self, request, count):
        request.scored += count
        return [request.draw.random() >= request.rates[self.name] for _ in range(count)]


class Request:
    """What the controller sees of one. All its tokens are 0."""

    ended = takes_trees = False
    position, max_depth, prompt, scored = 0, MAX_DEPTH, (), 0

    def __init__(self, *drafters, depth="auto", seed=0, **rates):
        self.drafters = {drafter.name: drafter for drafter in drafters or [Guesser()]}
        self.options = SimpleNamespace(depth=depth, tree=None)
        self.rates, self.draw, self.acceptance, self.tokens = rates, random.Random(seed), {}, []

    def isolated(self, after_its_tokens):
        return nullcontext()

    def verify(self, choice):
        misses = (
            n for n in range(choice.depth) if self.draw.random() >= self.rates[choice.drafter]
        )
        self.tokens += [0] * (1 + (accepted := next(misses, choice.depth)))
        return Outcome(Chain(choice.depth), accepted)


class Chain(int):
    depth = property(int)

    def __len__(self):
        return int(self)


def controller_with(history=None, profile=None):
    kernels = Kernels()
    kernels.pass_seconds |= {tokens: ms / 1000 for tokens, ms in (profile or {}).items()}
    attachment = SimpleNamespace(history=history or History())
    return Controller(SimpleNamespace(attachment=attachment, kernels=kernels, warn_once=id))


def simulate(regimes, seed, tokens=500, fixed="auto", history=None, drafter=None, profile=None):
    """The speed against plain decoding and each cycle's depth.

    The regimes, each a curve and an acceptance, share the tokens evenly. The controller sees noisy
    times. The score counts the true ones, so that it is not noise itself.
    """
    controller, request = (
        controller_with(history, profile),
        Request(drafter or Guesser(), depth=fixed, seed=seed),
    )
    [name], spent, depths = request.drafters, 0.0, []
    while (made := len(request.tokens)) < tokens:
        curve, request.rates[name] = regimes[made * len(regimes) // tokens]
        request.max_depth, request.scored = min(MAX_DEPTH, tokens - made - 1), 0
        [choice] = controller.choose([request])
        cost = curve.cost(choice.depth)
        if request.scored:
            spent += WAIT + curve.draft_step * curve.cost(request.scored - 1) ** 0.5
        seconds = cost * curve.ms[1] / 1000 * request.draw.gauss(1, NOISE)
        controller.observe([choice], [request.verify(choice)], seconds, 0)
        spent += cost
        depths.append(choice.depth)
    return len(request.tokens) / spent, depths


def best_possible(regimes):
    """With each regime's best depth known from its first token."""
    return 1 / mean(1 / curve.best(acceptance)[1] for curve, acceptance in regimes)
