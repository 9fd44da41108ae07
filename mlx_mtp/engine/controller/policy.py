"""Picks the choice with the most tokens per second, and keeps drafting from ever costing much."""

import copy
from collections import defaultdict
from collections.abc import Mapping, Sequence

import numpy as np

from .acceptance import TEXT_MEMORY, Acceptance
from .budget import Budget
from .choice import PLAIN, Choice
from .costs import Costs

Odds = Mapping[str, Sequence[float] | None]

OPTIMISM = 0.3  # standard deviations in favour of what is uncertain, so that it gets tried
PLAIN_OPTIMISM = 2.0  # more for plain decoding: every gain is judged by its time
CAUTION = 1.0  # and against it, in judging whether a cycle risks more than the budget holds
REST = 8  # in a run of plain cycles little changes, so only one in so many is looked at
WARM_UP = 4  # plain cycles before the first draft, to have a time to compare with

MISFIT_DRAFTS, MISFIT_RATE = 20, 0.04


class Memory:
    """What the controller carries from one request to the next."""

    def __init__(self) -> None:
        self.costs = Costs()
        self.budget = Budget(self.costs)
        self.acceptance: defaultdict[str, Acceptance] = defaultdict(Acceptance)
        self.cycles = self.first_drafts = self.first_drafts_kept = 0
        self._warned = False

    def note_first_draft(self, kept: bool) -> bool:
        """True, once, if the head has been wrong so long that it seems another model's."""
        self.first_drafts += 1
        self.first_drafts_kept += kept
        hopeless = self.first_drafts_kept < MISFIT_RATE * self.first_drafts
        due = hopeless and self.first_drafts >= MISFIT_DRAFTS and not self._warned
        self._warned |= due
        return due


class Controller:
    """With a `fixed` depth it chooses only the drafter, and by this request's text alone."""

    def __init__(self, memory: Memory, context: int, fixed: int | None = None) -> None:
        self._memory = memory if fixed is None else Memory()
        self._fixed = fixed
        self._learnt: set[str] = set()  # drafters whose odds only verifying shows
        self._last = 0  # the choice timed last
        self._plain_run = 0
        self._memory.costs.begin(context)
        self._memory.budget.begin()
        for acceptance in self._memory.acceptance.values():
            acceptance.age(TEXT_MEMORY)  # a new request may be another kind of text

    def choose(self, odds: Odds, max_depth: int) -> Choice:
        """`odds` has each drafter's own, as `Drafter.odds` gives them."""
        offers = {name: own for name, own in odds.items() if own is None or len(own)}
        if not offers or not max_depth:
            return PLAIN
        self._learnt.update(name for name, own in offers.items() if own is None)
        if self._fixed is not None:
            return self._best_at(offers, min(self._fixed, max_depth))
        memory = self._memory
        if (self._resting and offers.keys() <= self._learnt) or memory.cycles < WARM_UP:
            return PLAIN

        costs, budget = memory.costs.relative, memory.budget.balance
        doubt = memory.costs.doubt(self._last)
        hoped = costs * np.exp(-OPTIMISM * doubt)
        feared = costs * np.exp(CAUTION * memory.costs.doubt(0))
        best, best_speed = PLAIN, np.exp(PLAIN_OPTIMISM * doubt[0])
        for name, own in offers.items():
            tokens = self._tokens(name, own, OPTIMISM)[:max_depth]
            first = self._index(Choice(name, 1))
            depths = slice(first, first + len(tokens))
            loss = feared[depths] - self._tokens(name, own, -CAUTION)[:max_depth]
            speeds = tokens / hoped[depths] * (loss <= max(0, budget))
            depth = int(speeds.argmax()) + 1
            if speeds[depth - 1] > best_speed:
                best, best_speed = Choice(name, depth), speeds[depth - 1]
        return best

    def observe(self, choice: Choice, accepted: int, seconds: float | None) -> None:
        """`seconds` is None for a cycle that could not be timed."""
        memory, tokens = self._memory, accepted + 1
        for acceptance in memory.acceptance.values():
            acceptance.age(tokens)
        if choice.drafter in self._learnt:
            memory.acceptance[choice.drafter].observe(choice.depth, accepted)
        if self._fixed is not None:
            return
        index = self._index(choice)
        self._plain_run = self._plain_run + 1 if choice == PLAIN else 0
        # Plain passes overlap, so one's time shows only when it follows another.
        if seconds is not None and self._plain_run != 1 and not self._resting:
            memory.costs.observe(index, seconds)
            self._last = index
        memory.cycles += 1
        memory.budget.enter(index, tokens, returning=self._plain_run == 1)

    def wake(self) -> None:
        """Have the next choice looked at, however long the run of plain cycles."""
        self._plain_run = min(self._plain_run, REST)

    def detach(self) -> None:
        """From now on, what this request learns is not passed on to the next."""
        self._memory = copy.deepcopy(self._memory)

    @property
    def _resting(self) -> bool:
        return self._plain_run > REST and self._plain_run % REST > 0

    def _best_at(self, offers: Odds, depth: int) -> Choice:
        name = max(offers, key=lambda name: self._tokens(name, offers[name], 0)[depth - 1])
        return Choice(name, depth)

    def _tokens(self, name: str, own: Sequence[float] | None, lean: float) -> np.ndarray:
        """The tokens that a cycle is expected to give, at depths from 1 on."""
        if own is None:
            acceptance = self._memory.acceptance[name]
            return 1 + acceptance.odds(lean * acceptance.doubt).cumprod().cumsum()
        return 1 + np.cumprod(own).cumsum()

    def _index(self, choice: Choice) -> int:
        return Costs.index(choice, choice.drafter in self._learnt)
