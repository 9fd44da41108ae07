"""Ratios between runs that were made in pairs, so that a drifting machine cancels out."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

# A bootstrap of fewer pairs is too sure of itself. They show no interval, and they decide only if
# each is this far from even.
ENOUGH_PAIRS, PLAIN_GAP = 6, 1.5


class Ratio(NamedTuple):
    mean: float
    low: float
    high: float
    pairs: int

    def __str__(self) -> str:
        if self.pairs < ENOUGH_PAIRS:
            return f"{self.mean:.2f}x ({self.pairs} pair{'s' * (self.pairs > 1)})"
        return f"{self.mean:.2f}x ({self.low:.2f}-{self.high:.2f})"

    @property
    def decided(self) -> bool:
        """Whether the difference is more than noise."""
        margin = 1.0 if self.pairs >= ENOUGH_PAIRS else PLAIN_GAP
        return self.low > margin or self.high < 1 / margin


def ratio(ours: Sequence[float], theirs: Sequence[float]) -> Ratio:
    """The geometric mean of the paired ratios, with its 95% bootstrap interval."""
    logs = np.log(np.divide(ours, theirs))
    resampled = np.random.default_rng(0).choice(logs, (2000, len(logs))).mean(axis=1)
    low, high = np.exp(np.percentile(resampled, [2.5, 97.5]))
    return Ratio(float(np.exp(logs.mean())), float(low), float(high), len(logs))
