"""What a verify curve is worth: arithmetic on measured costs, so its results are modelled."""

from collections.abc import Mapping
from dataclasses import dataclass

import numpy as np

from ..estimates import MAX_DEPTH

# The middles of the ranges that users report for heads trained with their models.
CODE, PROSE = 0.84, 0.44
DRAFT_STEP = 0.06  # of a one-token pass, where none was measured


@dataclass(frozen=True)
class Curve:
    ms: Mapping[int, float]  # a verify pass, by tokens, from 1 on
    draft_step: float = DRAFT_STEP  # for each token drafted
    draft_start: float = 0.0  # once in a cycle that drafts, as for a block drafter's one pass

    def cost(self, depth: int) -> float:
        """A cycle in plain passes. The curve is straight between and beyond its points."""
        tokens, ms = zip(*sorted(self.ms.items()), strict=True)
        beyond = (
            max(0, depth + 1 - tokens[-1]) * max(0, ms[-1] - ms[-2]) / (tokens[-1] - tokens[-2])
        )
        drafting = depth * self.draft_step + self.draft_start * (depth > 0)
        return float(np.interp(depth + 1, tokens, ms) + beyond) / ms[0] + drafting

    def speedup(self, depth: int, acceptance: float) -> float:
        """Over plain decoding, if each draft is right with that chance when those before it are."""
        return sum(acceptance**position for position in range(depth + 1)) / self.cost(depth)

    def best(self, acceptance: float) -> tuple[int, float]:
        """The best depth, and its speed-up."""
        speedups = [self.speedup(depth, acceptance) for depth in range(MAX_DEPTH + 1)]
        return int(np.argmax(speedups)), max(speedups)

    def break_even(self) -> float | None:
        """The least acceptance at which some depth pays."""
        return next((p / 100 for p in range(100) if self.best(p / 100)[0]), None)
