"""What drafting may still risk, counted in plain cycles. This is what keeps it from losing much."""

from copy import copy

import numpy as np

from .costs import Costs

FIRST = 1.5
ALLOWANCE = 0.005  # added per token: what probing may cost in the long run
MOST = 12.0  # of savings; more would let good text pay for a long stretch of bad
# What a batch inherits. Old savings must not make it slow, nor an old loss keep it from trying.
LEAST_INHERITED, MOST_INHERITED = 0.2, 1.5
# After so many cycles in a row without one draft accepted, probing gets only a share of the above.
HOPELESS, HOPELESS_SHARE = 16, 0.25
# From so many on, a cycle costs at least its first estimate. Plain decoding may have been timed
# while the machine was slow, as in a fresh process, and then drafts seem to cost nothing.
DOUBTFUL = 3
RETURN_COST = 0.2  # a first plain pass has none before it to overlap with


class Budget:
    """A ledger of tokens gained and cycles run, which are priced anew as costs become known."""

    def __init__(self, costs: Costs) -> None:
        self._costs = costs
        self._failures = 0
        self._reset(FIRST)

    @property
    def balance(self) -> float:
        measured = self._costs.relative
        surcharge = self._doubtful @ np.maximum(0, self._costs.prior - measured)
        return self._credit - float(self._cycles @ measured + surcharge)

    def prices(self, estimates: np.ndarray) -> np.ndarray:
        """What the next cycle may be charged, by choice."""
        doubtful = self._failures >= DOUBTFUL
        return np.maximum(estimates, self._costs.prior) if doubtful else estimates

    def inherited(self) -> "Budget":
        """A later batch's own budget. This one stays as it is, for a batch that still runs."""
        later = copy(self)
        later._reset(min(MOST_INHERITED, max(LEAST_INHERITED * self._share, self.balance)))
        return later

    def enter(self, index: int, tokens: float, returning: bool) -> None:
        """A cycle has given its requests so many tokens on average."""
        if index:
            self._failures = self._failures + 1 if tokens == 1 else 0
        self._credit += tokens * (1 + ALLOWANCE * self._share) - RETURN_COST * returning
        if not index:
            self._credit -= 1  # a plain cycle is the unit, so it is never priced anew
            return
        self._cycles[index] += 1
        self._doubtful[index] += self._failures >= DOUBTFUL
        if self.balance > MOST:
            self._reset(MOST)

    @property
    def _share(self) -> float:
        return HOPELESS_SHARE if self._failures >= HOPELESS else 1.0

    def _reset(self, credit: float) -> None:
        self._credit = credit
        self._cycles, self._doubtful = np.zeros((2, len(self._costs.relative)))
