"""How often a drafter's tokens are accepted, by draft position."""

import math

import numpy as np

from ..options import MAX_DEPTH

PRIOR_RATE = 0.6
PRIOR_WEIGHT = 3  # in drafts
TEXT_MEMORY = 64  # tokens; prose turns into code from one line to the next
POSITION_MEMORY = 600  # drafts; how a head fades with depth hardly changes
POSITION_WEIGHT = 12


class Acceptance:
    """One rate that follows the text, times a slowly learnt factor for each position."""

    def __init__(self) -> None:
        self._hits = self._trials = 0.0
        self._position_hits = np.full(MAX_DEPTH, float(POSITION_WEIGHT))
        self._position_expected = self._position_hits.copy()

    @property
    def rate(self) -> float:
        return min(1.0, (self._hits + PRIOR_WEIGHT * PRIOR_RATE) / (self._trials + PRIOR_WEIGHT))

    @property
    def deviation(self) -> float:
        """The rate's standard deviation."""
        return math.sqrt(max(0.1, self.rate * (1 - self.rate)) / (self._trials + PRIOR_WEIGHT))

    def probabilities(self, bonus: float = 0.0) -> np.ndarray:
        """The chance of each draft, given that those before it are accepted."""
        factors = self._position_hits / self._position_expected
        return np.clip((self.rate + bonus) * factors, 0, 0.99)

    def age(self, tokens: int) -> None:
        fade = (1 - 1 / TEXT_MEMORY) ** tokens
        self._hits *= fade
        self._trials *= fade

    def observe(self, depth: int, accepted: int) -> None:
        tried = min(depth, accepted + 1)
        hits, expected = self._position_hits[:tried], self._position_expected[:tried]
        rate = self.rate
        self._hits += accepted
        self._trials += float((hits / expected).sum())
        # The first position is the yardstick, so its factor stays 1.
        for counts in (hits, expected):
            counts *= 1 - 1 / POSITION_MEMORY
        hits[1:accepted] += 1
        expected[1:] += rate
