"""What each kind of cycle costs on this machine, learnt from the cycles themselves."""

import math
from collections.abc import Mapping

import numpy as np

from ...drafters import DraftCost

TOKEN_COST = 0.18  # a first estimate of what one more token adds to a pass of one
TIMING_NOISE = 0.12  # of one cycle's log time
LEVEL_DRIFT = 0.015  # per cycle, of what moves all costs alike
SHAPE_MEMORY = 6000  # cycles after which the curve's shape is as uncertain as before the first
LEVEL_SHIFT = 0.15
OUTLIER = 3.5  # standard deviations


class Costs:
    """A Kalman filter over the log time of every choice, for batches of one size.

    A choice is a drafter and the number of drafts in the whole batch, up to `max_drafts`.
    Its prior says that the choices move together and that cost rises smoothly with depth. So one
    timing informs all depths, a change of load leaves their ratios alone, and the ratio between
    two choices grows uncertain while one of them goes untried.
    """

    def __init__(self, drafters: Mapping[str, DraftCost], batch_size: int, max_drafts: int) -> None:
        self.max_drafts, self.cycles = max_drafts, 0
        self._blocks = {name: block for block, name in enumerate(drafters)}
        block = np.repeat([-1, *self._blocks.values()], [1, *[max_drafts] * len(drafters)])
        drafts = np.array([0, *[*range(1, max_drafts + 1)] * len(drafters)], float)
        # The depth at which a lone request's drafts would widen its pass by the same share.
        depth = drafts / (1 + TOKEN_COST * (batch_size - 1))
        slope = depth / (1 + 0.25 * depth)
        self.relative = 1 + TOKEN_COST * depth  # each choice's cost in plain cycles
        factors = [0.2 * slope, 0.08 * (drafts > 0)]
        for index, (per_step, per_token) in enumerate(drafters.values()):
            own = block == index
            self.relative += own * (per_step + per_token * drafts / batch_size)
            if per_step or per_token:
                factors += max(0.03, per_step / 2) * own, max(0.04, per_token / 2) * own * slope
        self.prior, self._mean = self.relative, np.log(self.relative)
        steps = np.minimum.outer(np.log1p(depth), np.log1p(depth))
        self._shape = np.array(factors).T @ np.array(factors) + 0.1**2 * steps
        self._drift = LEVEL_DRIFT**2 + self._shape / SHAPE_MEMORY
        self._covariance = self._shape + 100.0
        self._tried: set[int] = set()
        self._slow_streak = 0
        self._context = 0
        self._slope, self._plain_seen = slope, 0.0

    def index(self, drafter: str | None, drafts: int) -> int:
        """Plain decoding comes first."""
        return 0 if drafter is None else self._blocks[drafter] * self.max_drafts + drafts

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

    def observe(self, index: int, seconds: float) -> None:
        self._covariance += self._drift
        error = math.log(max(seconds, 1e-9)) - self._mean[index]
        # A choice's first cycle may compile kernels, so a slow one says little.
        first, noise = index not in self._tried, TIMING_NOISE**2
        self._tried.add(index)
        if first and error > 0:
            noise += error**2 / 2
        if abs(error) > OUTLIER * math.sqrt(self._covariance[index, index] + TIMING_NOISE**2):
            # Sleep and stalls only add time, and do not last. Anything else is a real change.
            self._slow_streak += error > 0
            if error > 0 and self._slow_streak < 3:
                return
            self._covariance += error**2
        self._slow_streak = 0
        column = self._covariance[index].copy()
        gain = column / (column[index] + noise)
        self._mean += gain * error
        self._covariance -= gain[:, None] * column
        self.relative = np.exp(self._mean - self._mean[0])
        # Heat and context slow wide passes more than plain ones, so a level that has moved
        # while drafting may be a shape that has. Plain's time is what is then uncertain.
        moved = self._mean[0] - self._plain_seen
        if index == 0 or abs(moved) > LEVEL_SHIFT:
            self._plain_seen = self._mean[0]
            if index:
                others = self._slope - self._slope[index]
                self._covariance += np.outer(others, others) * (moved / self._slope[index]) ** 2
