"""What each kind of cycle costs on this machine, learnt from the cycles themselves."""

import math
from collections.abc import Collection, Mapping
from typing import NamedTuple

import numpy as np

from ..defaults import MAX_DEPTH

# Where a pass has not been timed: what one more token adds, and what leaving the kernels does.
TOKEN_COST, STOCK_COST = 0.18, 0.5
TIMING_NOISE = 0.12  # of one cycle's log time
LEVEL_DRIFT = 0.015  # per cycle, of what moves all costs alike
SHAPE_MEMORY = 6000  # cycles after which the curve's shape is as uncertain as before the first
LEVEL_SHIFT = 0.15
OUTLIER = 3.5  # standard deviations
FIRST_REACH = 2  # drafts for each request
LEAST_COST = 1.05  # plain decoding may have been timed in a slow moment, but no draft is free


class DraftCost(NamedTuple):
    """A first estimate, in plain passes of the target."""

    per_step: float = 0.0
    per_token: float = 0.0


class Kind(NamedTuple):
    """How a cycle's drafts are made."""

    drafter: str
    cost: DraftCost
    tree: bool = False


FREE = Kind("", DraftCost())  # by any drafter that takes no time, so the cycle is the verify pass


class Costs:
    """A Kalman filter over the log time of every choice, for batches of one size.

    A choice is a kind of cycle and the number of drafts in the whole batch. The prior says that the
    choices move together, and that the errors of neighbouring depths are alike. So one timing
    informs all depths, a change of load leaves their ratios alone, and the ratio between two
    choices grows uncertain while one of them goes untried.
    """

    def __init__(
        self, kinds: Collection[Kind], size: int, profile: Mapping[int, float], kernel_tokens: int
    ) -> None:
        """`profile` has the seconds of passes that were timed before, by their tokens."""
        self.max_drafts, self.cycles = max(0, MAX_DEPTH + 1 - size), 0
        self._blocks = {kind: block for block, kind in enumerate(kinds)}
        block = np.repeat([-1, *self._blocks.values()], [1, *[self.max_drafts] * len(kinds)])
        drafts = np.array([0, *[*range(1, self.max_drafts + 1)] * len(kinds)], float)
        verify = _pass_costs(size + drafts, profile, kernel_tokens)
        self.relative = verify / verify[0]  # each choice's cost in plain cycles
        usual = _pass_costs(size + drafts, {}, kernel_tokens)
        self._profile_excess = np.maximum(0, self.relative - usual / usual[0]) * (drafts <= size)
        # The depth at which a lone request's drafts would widen its pass by the same share.
        depth = drafts / (1 + TOKEN_COST * (size - 1))
        slope, doubt = depth / (1 + 0.25 * depth), 0.4 if len(profile) > 1 else 1.0
        factors = [0.2 * doubt * slope, 0.08 * (drafts > 0)]
        for index, (_, (per_step, per_token), tree) in enumerate(kinds):
            own, steps = block == index, 1 + drafts / 2 if tree else drafts / size
            self.relative += own * (per_step + per_token * steps)
            if per_step or per_token:
                factors += max(0.03, per_step / 2) * own, max(0.04, per_token / 2) * own * slope
        self._mean = np.log(self.relative)
        steps = np.minimum.outer(np.log1p(depth), np.log1p(depth))
        self._shape = np.array(factors).T @ np.array(factors) + 0.1**2 * steps
        self._shape += 0.04**2 * np.equal.outer(drafts, drafts)  # a kernel may suit one count
        self._drift = LEVEL_DRIFT**2 + self._shape / SHAPE_MEMORY
        self._covariance = self._shape + 100.0
        self._tried: set[int] = set()
        # A first estimate can be far out, so beyond the profile, passes widen step by step.
        self.reach = max(FIRST_REACH * size, max(profile, default=0) - size)
        self._drafts = drafts
        self._slow_streak = self._context = 0
        self._slope, self._plain_seen = slope, 0.0

    def has(self, drafter: str) -> bool:
        return any(kind.drafter == drafter for kind in self._blocks)

    def of(self, kind: Kind) -> slice:
        """Its choices, from one draft on. Choice 0 is plain decoding."""
        first = 1 + self._blocks[kind] * self.max_drafts
        return slice(first, first + self.max_drafts)

    def begin(self, context: int) -> None:
        """A batch starts: the load may have changed, and context length changes the shape."""
        change = abs(math.log((context + 2000) / (self._context + 2000)))
        self._covariance += 0.2**2 + self._shape * min(1, change / 4) * bool(self._context)
        self._context = context

    def deviation(self, index: int) -> np.ndarray:
        """The standard deviation of each choice's log cost against that of `index`."""
        covariance = self._covariance
        variance = covariance.diagonal() + covariance[index, index] - 2 * covariance[index]
        return np.sqrt(np.maximum(variance, 0))

    def at_best(self, optimism: float, against: int) -> np.ndarray:
        """The relative costs, less so many standard deviations."""
        return np.maximum(LEAST_COST, self.relative * np.exp(-optimism * self.deviation(against)))

    def hoped_for(self, optimism: float) -> np.ndarray:
        """The profile may be from a busy moment, so it does not rule out the very first draft."""
        costs = self.at_best(optimism, 0)
        return (
            costs if any(self._tried) else np.minimum(costs, self.relative - self._profile_excess)
        )

    def count(self, index: int) -> None:
        """A cycle has run, whether or not it could be timed."""
        self.cycles += 1
        self.reach = max(self.reach, 2 * int(self._drafts[index]) + 1)

    def observe(self, index: int, seconds: float) -> None:
        self._covariance += self._drift
        error = math.log(max(seconds, 1e-9)) - self._mean[index]
        # A choice's first cycle may compile kernels, so a slow one says little.
        first, noise = index not in self._tried, TIMING_NOISE**2
        self._tried.add(index)
        if first and error > 0:
            noise += error**2 / 8
        if abs(error) > OUTLIER * math.sqrt(self._covariance[index, index] + TIMING_NOISE**2):
            # Sleep and stalls only add time, and do not last. Anything else is a real change.
            self._slow_streak += error > 0 and not first
            if error > 0 and (first or self._slow_streak < 3):
                return
            self._covariance += error**2
        self._slow_streak = 0
        column = self._covariance[index].copy()
        gain = column / (column[index] + noise)
        self._mean += gain * error
        self._covariance -= gain[:, None] * column
        self.relative[1:] = np.maximum(LEAST_COST, np.exp(self._mean[1:] - self._mean[0]))
        # Heat and context slow wide passes more than plain ones, so a level that has moved
        # while drafting may be a shape that has. Plain's time is what is then uncertain.
        moved = self._mean[0] - self._plain_seen
        if index == 0 or abs(moved) > LEVEL_SHIFT:
            self._plain_seen = self._mean[0]
            if index:
                others = self._slope - self._slope[index]
                self._covariance += np.outer(others, others) * (moved / self._slope[index]) ** 2


def _pass_costs(tokens: np.ndarray, profile: Mapping[int, float], kernel_tokens: int) -> np.ndarray:
    """In passes of one token. The curve is straight between the profile's points, and may fall."""
    counts, seconds = zip(*sorted((profile if 1 in profile else {1: 1.0}).items()), strict=True)
    beyond = TOKEN_COST * np.maximum(0, tokens - counts[-1])
    beyond += STOCK_COST * (tokens > max(kernel_tokens, counts[-1]))
    return np.interp(tokens, counts, seconds) / seconds[0] + beyond
