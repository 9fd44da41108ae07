"""Interleaved runs, and ratios with a confidence interval."""

import random
from collections import defaultdict
from collections.abc import Callable, Hashable, Mapping, Sequence
from statistics import geometric_mean
from typing import TypeVar

import numpy as np

Name = TypeVar("Name", bound=Hashable)
Case = TypeVar("Case")


def interleave(
    arms: Mapping[Name, Callable[[Case], float]], cases: Sequence[Case], rounds: int
) -> dict[Name, list[float]]:
    """Run every arm on each case back to back, in shuffled order, so that load hits them alike."""
    results: dict[Name, list[float]] = defaultdict(list)
    draw = random.Random(0)
    for case in list(cases) * rounds:
        for name in draw.sample(list(arms), len(arms)):
            results[name].append(arms[name](case))
    return results


def ratio(ours: Sequence[float], theirs: Sequence[float]) -> str:
    """The geometric mean of the paired ratios, with its 95% bootstrap interval."""
    logs = np.log(np.divide(ours, theirs))
    resampled = np.random.default_rng(0).choice(logs, (2000, len(logs))).mean(axis=1)
    low, high = np.exp(np.percentile(resampled, [2.5, 97.5]))
    return f"{np.exp(logs.mean()):.2f}x ({low:.2f}-{high:.2f})"


def report(measure: str, ours: Sequence[float], theirs: Sequence[float], unit: str) -> None:
    sides = f"{geometric_mean(ours):.1f} against {geometric_mean(theirs):.1f} {unit}"
    print(f"| {measure} | {ratio(ours, theirs)} | {sides} | {len(ours)} |", flush=True)
