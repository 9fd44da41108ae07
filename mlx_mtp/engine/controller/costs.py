"""What each kind of cycle costs on this machine, learnt from the cycles themselves."""

import math

import numpy as np

from ..options import MAX_DEPTH
from .choice import PLAIN, Choice

TIMING_NOISE = 0.12  # of one cycle's log time
LEVEL_DRIFT = 0.015  # per cycle, of what moves all costs alike
SHAPE_MEMORY = 6000  # cycles after which the curve's shape is as uncertain as before the first
LEVEL_SHIFT = 0.15
OUTLIER = 3.5  # standard deviations


class Costs:
    """A Kalman filter over the log time of every choice.

    Its prior says that the choices move together and that cost rises smoothly with depth. So one
    timing informs all depths, a change of load leaves their ratios alone, and the ratio between
    two choices grows uncertain while one of them goes untried.
    """

    CHOICES = 1 + 2 * MAX_DEPTH

    def __init__(self) -> None:
        # The first block is for drafts that are free, the second for those that a network makes.
        depth = np.array([0, *range(1, MAX_DEPTH + 1), *range(1, MAX_DEPTH + 1)], float)
        computed = np.arange(len(depth)) > MAX_DEPTH
        drafts, slope = depth > 0, depth / (1 + 0.25 * depth)
        self._mean = np.log(1 + (0.18 + 0.06 * computed) * depth)
        self.relative = np.exp(self._mean)  # each choice's cost in plain cycles
        steps = np.minimum.outer(np.log1p(depth), np.log1p(depth))
        factors = np.array([0.2 * slope, 0.08 * drafts, 0.03 * computed, 0.04 * computed * slope])
        self._shape = factors.T @ factors + 0.1**2 * steps
        self._drift = LEVEL_DRIFT**2 + self._shape / SHAPE_MEMORY
        self._covariance = self._shape + 100.0
        self._tried: set[int] = set()
        self._slow_streak = 0
        self._context = 0
        self._slope, self._plain_seen = slope, 0.0

    @staticmethod
    def index(choice: Choice, computed: bool) -> int:
        return 0 if choice == PLAIN else choice.depth + MAX_DEPTH * computed

    def begin(self, context: int) -> None:
        """A request starts: the load may have changed, and context length changes the shape."""
        change = abs(math.log((context + 2000) / (self._context + 2000)))
        self._covariance += 0.2**2 + self._shape * min(1, change / 4) * bool(self._context)
        self._context = context

    def doubt(self, index: int) -> np.ndarray:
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
        # while drafting may be a shape that has. Plain's time is what is then in doubt.
        moved = self._mean[0] - self._plain_seen
        if index == 0 or abs(moved) > LEVEL_SHIFT:
            self._plain_seen = self._mean[0]
            if index:
                others = self._slope - self._slope[index]
                self._covariance += np.outer(others, others) * (moved / self._slope[index]) ** 2
