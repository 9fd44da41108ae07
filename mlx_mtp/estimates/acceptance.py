"""How often a drafter's guesses are right: in all of a model's texts, and in one of them."""

import math
from collections.abc import Sequence

import numpy as np

from .costs import MAX_DEPTH

# The rates that are told apart. They lie closer where less separates good from useless or perfect.
RATES = np.sin(np.linspace(0, np.pi / 2, 26)[1:-1]) ** 2
TOKENS_BETWEEN_JUMPS = 150
RECORD_WEIGHT = 5  # the trials that the record's rate is worth in a new text
UNLIKE_SHARE = 0.1  # of texts, about which the record says nothing
# Each estimate starts from a guess that weighs as much as so many trials, and forgets old ones.
FIRST_RATE, FIRST_WEIGHT, RECORD_MEMORY = 0.6, 1, 400
POSITION_WEIGHT, POSITION_MEMORY = 12, 600  # how a head fades with depth hardly changes
FIRST_TREE_GAIN, TREE_WEIGHT, TREE_MEMORY = 1.1, 30, 200  # in tokens, and in cycles
SHARPNESS_STEP = 0.03
HOPELESS_TRIALS, HOPELESS_RATE = 10, 0.04


class Record:
    """One drafter's, over all requests."""

    def __init__(self) -> None:
        self.hits = self.trials = 0.0
        self.observe(0, 0)
        self.position_hits = np.full(MAX_DEPTH, float(POSITION_WEIGHT))
        self.position_expected = self.position_hits.copy()
        self.credit = 0.0  # the plain passes that may be spent on finding out more
        self.sharpness = 1.0  # multiplies its scores, so that their softmax is a fair chance
        # Of its trees: the tokens that they gave, and by size, the speed that chains promised.
        self._tree_tokens, self._chain_speeds = 0.0, np.zeros(MAX_DEPTH)

    def observe(self, hits: float, trials: float) -> None:
        fade = (1 - 1 / RECORD_MEMORY) ** trials
        self.hits, self.trials = fade * self.hits + hits, fade * self.trials + trials
        rate = (self.hits + FIRST_WEIGHT * FIRST_RATE) / (self.trials + FIRST_WEIGHT)
        # How likely each rate is in a new text: a beta distribution, on this uneven grid.
        prior = RATES ** (RECORD_WEIGHT * rate - 0.5) * (1 - RATES) ** (
            RECORD_WEIGHT * (1 - rate) - 0.5
        )
        # A drafter that is ever right may suit the next text far better than those so far.
        unlike = min(UNLIKE_SHARE, rate)
        self.prior = (1 - unlike) * prior / prior.sum() + unlike / len(RATES)

    @property
    def hopeless(self) -> bool:
        return self.trials >= HOPELESS_TRIALS and self.hits < HOPELESS_RATE * self.trials

    def tree_gain(self, costs: np.ndarray) -> float:
        """Its trees' speed over its chains', where trees cost so much by their size."""
        by_chains = float(self._chain_speeds[: len(costs)] @ costs)
        return (self._tree_tokens + TREE_WEIGHT * FIRST_TREE_GAIN) / (by_chains + TREE_WEIGHT)

    def observe_tree(self, drafts: int, tokens: int, chain_speed: float) -> None:
        self._tree_tokens += tokens
        self._chain_speeds[drafts - 1] += chain_speed

    def age_trees(self) -> None:
        """Trees that have lost are tried again in time."""
        self._tree_tokens *= 1 - 1 / TREE_MEMORY
        self._chain_speeds *= 1 - 1 / TREE_MEMORY

    def calibrate(self, hits: Sequence[bool], chances: Sequence[float]) -> None:
        """Its first choices were given these chances, and turned out so."""
        change = math.exp(SHARPNESS_STEP * (sum(hits) - sum(chances)))
        self.sharpness = min(4.0, max(0.1, self.sharpness * change))


class Acceptance:
    """One request's: a rate that follows its text, times the record's factor for each position.

    The rate is taken to jump now and then, as when prose turns into code. So a few surprising
    guesses move the estimate a long way, and a few expected ones hardly at all.
    """

    def __init__(self, record: Record) -> None:
        self.record = record
        self.untried = 0  # tokens since the last trial
        self._likelihood = np.ones(len(RATES))  # of each rate, as of the last trial
        self._estimate: tuple[float, float] | None = None

    @property
    def rate(self) -> float:
        return self._mean_and_deviation()[0]

    def chances(self, optimism: float = 0.0) -> np.ndarray:
        """Of each draft, if those before it are right. `optimism` is in standard deviations."""
        (mean, deviation), record = self._mean_and_deviation(), self.record
        factors = record.position_hits / record.position_expected
        return np.minimum((mean + optimism * deviation) * factors, 0.99)

    def age(self, tokens: int) -> None:
        self.untried, self._estimate = self.untried + tokens, None

    def observe(self, hits: float, trials: float) -> None:
        """So many of its guesses at the very next token were right."""
        misses = max(0, trials - hits)
        self._likelihood = self._aged(self.record.prior) * RATES**hits * (1 - RATES) ** misses
        self.untried, self._estimate = 0, None
        self.record.observe(hits, hits + misses)

    def _aged(self, prior: np.ndarray) -> np.ndarray:
        """The likelihood, given that the rate may have jumped since the last trial."""
        stayed = (1 - 1 / TOKENS_BETWEEN_JUMPS) ** self.untried
        return stayed * self._likelihood / (prior @ self._likelihood) + 1 - stayed

    def _mean_and_deviation(self) -> tuple[float, float]:
        if self._estimate is None:
            belief = (prior := self.record.prior) * self._aged(prior)
            mean = float(belief @ RATES)
            self._estimate = mean, math.sqrt(belief @ (RATES - mean) ** 2)
        return self._estimate

    def observe_chain(self, tried: int, accepted: int) -> None:
        """Of a chain of guesses, the first ones were right, and any last one that was tried not."""
        record, rate = self.record, self.rate
        hits, expected = record.position_hits[:tried], record.position_expected[:tried]
        # A miss that its position explains counts for less.
        miss = float(hits[-1] / expected[-1]) if tried > accepted else 0
        self.observe(accepted, accepted + miss)
        for counts in (hits, expected):
            counts *= 1 - 1 / POSITION_MEMORY
        # The first position is the yardstick, so its factor stays 1.
        hits[1:accepted] += 1
        expected[1:] += rate
