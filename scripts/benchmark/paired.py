"""Interleaved runs, and the rows of a table of their ratios."""

import random
from collections import defaultdict
from collections.abc import Callable, Hashable, Mapping, Sequence
from statistics import geometric_mean
from typing import TypeVar

from mlx_mtp import machine
from mlx_mtp.bench.paired import ratio

Name = TypeVar("Name", bound=Hashable)
Case = TypeVar("Case")
Result = TypeVar("Result")


def interleave(
    arms: Mapping[Name, Callable[[Case], Result]], cases: Sequence[Case], rounds: int = 1
) -> dict[Name, list[Result]]:
    """Run every arm on each case back to back, in shuffled order, so that load hits them alike."""
    results: dict[Name, list[Result]] = defaultdict(list)
    draw = random.Random(0)
    for case in list(cases) * rounds:
        for name in draw.sample(list(arms), len(arms)):
            results[name].append(arms[name](case))
    return results


def this_machine() -> str:
    return f"{machine.chip()}, {machine.system()}, MLX {machine.version('mlx')}"


def begin_report() -> None:
    print(f"\n{this_machine()}\n")
    print("| measure | ratio (95% interval) | sides | pairs |\n|---|---|---|---|")


def report(measure: str, ours: Sequence[float], theirs: Sequence[float], unit: str) -> None:
    sides = f"{geometric_mean(ours):.1f} against {geometric_mean(theirs):.1f} {unit}"
    print(f"| {measure} | {ratio(ours, theirs)} | {sides} | {len(ours)} |", flush=True)
