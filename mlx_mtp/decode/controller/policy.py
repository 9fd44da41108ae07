"""Picks the choice with the most tokens per second, and keeps drafting from ever costing much."""

from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field

import numpy as np

from .acceptance import Acceptance
from .choice import PLAIN, Choice
from .costs import Costs

Odds = Mapping[str, Sequence[float] | None]

# The budget is counted in plain cycles saved. Drafting on a hope stops while it is overdrawn.
FIRST_BUDGET, MAX_BUDGET = 1.5, 3.0
ALLOWANCE = 0.007  # added per token: what probing may cost in the long run
OPTIMISM = 0.7  # standard deviations in favour of what is uncertain, so that it gets tried
CAUTION = 1.0  # and against it, while the budget is overdrawn
WARM_UP = 4  # plain cycles before the first draft, to have a time to compare with

MISFIT_DRAFTS, MISFIT_RATE = 40, 0.05


@dataclass
class Memory:
    """What the controller carries from one request to the next."""

    costs: Costs = field(default_factory=Costs)
    acceptance: defaultdict[str, Acceptance] = field(
        default_factory=lambda: defaultdict(Acceptance)
    )
    budget: float = FIRST_BUDGET
    cycles: int = 0
    first_drafts: int = 0
    first_drafts_kept: int = 0

    def note_first_draft(self, kept: bool) -> bool:
        """True, once, if the head has been wrong so long that it seems another model's."""
        self.first_drafts += 1
        self.first_drafts_kept += kept
        hopeless = self.first_drafts_kept <= MISFIT_RATE * MISFIT_DRAFTS
        return self.first_drafts == MISFIT_DRAFTS and hopeless


class Controller:
    """With a `fixed` depth it chooses only the drafter, and by this request's text alone."""

    def __init__(self, memory: Memory, context: int, fixed: int | None = None) -> None:
        self._memory = memory if fixed is None else Memory()
        self._fixed = fixed
        self._learnt: set[str] = set()  # drafters whose odds only verifying shows
        self._last = 0
        self._memory.costs.begin(context)

    def choose(self, odds: Odds, max_depth: int) -> Choice:
        """`odds` has each drafter's own, as `Drafter.odds` gives them."""
        offers = {name: own for name, own in odds.items() if own is None or len(own)}
        if not offers or not max_depth:
            return PLAIN
        self._learnt.update(name for name, own in offers.items() if own is None)
        if self._fixed is not None:
            return self._best_at(offers, min(self._fixed, max_depth))
        memory = self._memory
        if memory.cycles < WARM_UP:
            return PLAIN

        lean = OPTIMISM if memory.budget > 0 else -CAUTION
        # Hope is measured against what is running now; caution against plain decoding.
        doubt = memory.costs.doubt(self._last if lean > 0 else 0)
        costs = memory.costs.relative() * np.exp(-lean * doubt)
        best, best_speed = PLAIN, 1 / costs[0]
        for name, own in offers.items():
            tokens = self._tokens(name, own, lean)[:max_depth]
            first = self._index(Choice(name, 1))
            speeds = tokens / costs[first : first + len(tokens)]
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
        memory.cycles += 1
        if seconds is not None:
            memory.costs.observe(index, seconds)
            self._last = index
        saved = tokens - memory.costs.relative()[index] if index else 0
        memory.budget = min(MAX_BUDGET, memory.budget + saved + ALLOWANCE * tokens)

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
