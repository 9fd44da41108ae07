"""Runs the real depth controller on a simulated clock, over published Mac cost curves.

python scripts/simulate.py
"""

import itertools
import random
from statistics import mean

from mlx_mtp.bench.forecast import CODE, PROSE, Curve
from mlx_mtp.drafters import MtpDrafter
from mlx_mtp.engine.controller import Candidates, Controller, History
from mlx_mtp.engine.options import MAX_DEPTH

# Milliseconds of a whole pass, by tokens. Third-party measurements: docs/depth.md has the sources.
CURVES = {
    "M1 Ultra, 27B": Curve({1: 43.6, 2: 75.0, 3: 104.4, 4: 133.2, 8: 238.7}),
    "M1 Ultra, 27B, with rollback": Curve({1: 43.6, 2: 75.7, 3: 106.2, 4: 135.5, 8: 244.0}),
    "M5 Max, 27B": Curve({1: 39.4 / 1.29, 4: 39.4, 8: 75.7}),
    "M5 Max, 27B, cold": Curve({1: 30.7, 4: 37.3}),
    "M5 Max, 27B, hot": Curve({1: 31.0, 4: 50.6}),
    "M5 Max, 70B": Curve({1: 76.4, 3: 85.0, 5: 108.2, 8: 167.9, 12: 294.6}),
    "M5 Max, 70B, patched MLX": Curve({1: 75.9, 3: 84.8, 5: 112.7, 8: 170.8, 12: 241.5, 16: 296}),
}
ACCEPTANCES = (0.2, 0.35, 0.5, 0.65, 0.8, 0.9)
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

Regime = tuple[Curve, float]  # and its acceptance


def simulate(
    regimes: list[Regime],
    seed: int,
    tokens: int = 500,
    fixed: int | None = None,
    history: History | None = None,
) -> tuple[float, list[int]]:
    """The speed against plain decoding and each cycle's depth. The regimes share the tokens evenly.

    The controller sees noisy times. The score counts the true ones, so that it is not noise itself.
    """
    draw = random.Random(seed)
    history = history or History()
    controller, estimate = Controller(history), history.inherit_acceptance("mtp")
    controller.add_drafter("mtp", MtpDrafter.cost)
    made, spent, depths = 0, 0.0, []
    while made < tokens:
        curve, acceptance = regimes[made * len(regimes) // tokens]
        most = min(MAX_DEPTH, tokens - made - 1)
        batch = [Candidates({"mtp": estimate}, {"mtp": most}, fixed_depth=fixed)]
        [choice] = controller.choose(batch)
        accepted = 0
        while accepted < choice.depth and draw.random() < acceptance:
            accepted += 1
        cost = curve.cost(choice.depth)
        seconds = cost * curve.ms[1] / 1000 * draw.gauss(1, NOISE)
        controller.observe(batch, [choice], [accepted], seconds)
        made, spent = made + accepted + 1, spent + cost
        depths.append(choice.depth)
    return made / spent, depths


def best_possible(regimes: list[Regime]) -> float:
    """With each regime's best depth known from its first token."""
    return 1 / mean(1 / curve.best(acceptance)[1] for curve, acceptance in regimes)


def sweep(curve: Curve, seeds: range) -> list[tuple[float, float]]:
    """For every switch of acceptance: the speed against plain, and against the best possible."""
    results = []
    for index, pair in enumerate(itertools.product(ACCEPTANCES, repeat=2)):
        regimes = [(curve, acceptance) for acceptance in pair]
        for seed in seeds:
            speed, _ = simulate(regimes, 100 * seed + index)
            results.append((speed, speed / best_possible(regimes)))
    return results


def main() -> None:
    for depth in (2, None):
        speed = mean(simulate([PUBLISHED_LOSS], seed, fixed=depth)[0] for seed in range(20))
        print(f"The published M1 Ultra run at depth {depth or 'auto'}: {speed:.2f}x plain\n")
    print("| curve | breaks even at | code | prose | auto's worst run | auto against the best |")
    print("|---|---|---|---|---|---|")
    everything = []
    for name, curve in CURVES.items():
        everything += (results := sweep(curve, range(5)))
        gains = (f"{gain:.2f}x at depth {depth}" for depth, gain in map(curve.best, (CODE, PROSE)))
        cells = [name, f"{curve.break_even():.0%}", *gains]
        cells += f"{min(r[0] for r in results):.3f}x", f"{mean(r[1] for r in results):.1%}"
        print(f"| {' | '.join(cells)} |")
    worst, share = min(r[0] for r in everything), mean(r[1] for r in everything)
    print(f"\n{len(everything)} runs: worst {worst:.3f}x plain; on average {share:.1%} of the best")


if __name__ == "__main__":
    main()
