"""Divides a pass's tokens among its requests for the most tokens per second.

It also keeps drafting from ever costing much, where plain decoding is faster.
"""

import copy
from collections import defaultdict
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple

import numpy as np

from ...drafters import DraftCost, Drafter, MtpDrafter
from ..options import MAX_DEPTH
from .acceptance import TEXT_MEMORY, Acceptance
from .budget import Budget
from .costs import Costs

OPTIMISM = 0.3  # standard deviations in favour of what is uncertain, so that it gets tried
PLAIN_OPTIMISM = 2.0  # more for plain decoding: every gain is judged by its time
CAUTION = 1.0  # and against it, in judging whether a cycle risks more than the budget holds
REST = 8  # in a run of plain cycles little changes, so only one in so many is looked at
WARM_UP = 4  # plain cycles before the first draft, to have a time to compare with

# A drafter that gets so small a share of the last cycles is fed only in one request of several.
LOSING_SHARE, SHARE_MEMORY, RETRY_EVERY = 0.04, 96, 4


class Choice(NamedTuple):
    """What one request drafts in one step."""

    drafter: str | None
    depth: int


PLAIN = Choice(None, 0)


class Candidates(NamedTuple):
    """What one request could draft in one step."""

    # By drafter: its own acceptance probabilities, or the estimate from its verified drafts.
    acceptance: Mapping[str, Sequence[float] | Acceptance]
    max_depths: Mapping[str, int]
    context: int = 0
    fixed_depth: int | None = None  # with this, only the drafter is chosen, and by no timing

    def gains(self, drafter: str, lean: float = 0.0) -> np.ndarray:
        """By position, the chance that a draft there adds a token to the step."""
        own = self.acceptance[drafter]
        each = own.probabilities(lean * own.deviation) if isinstance(own, Acceptance) else own
        return np.cumprod(each[: self.max_depths[drafter]])


@dataclass
class History:
    """What a model's requests leave to later ones. Each of those works on its own copies."""

    costs: dict[Any, Costs] = field(default_factory=dict)  # of the machine, and so shared
    budgets: dict[Any, Budget] = field(default_factory=dict)
    acceptance: dict[str, Acceptance] = field(default_factory=dict)
    shares: defaultdict[str, float] = field(default_factory=lambda: defaultdict(lambda: 1.0))
    requests: int = 0

    def worth_feeding(self, drafters: Collection[Drafter]) -> list[Drafter]:
        """Those of a new request that may win. Reading the prompt costs each network some time."""
        self.requests += 1
        networks = [drafter.name for drafter in drafters if any(drafter.cost)]
        # A head costs little to feed, and whether it pays changes with the text.
        if networks == [MtpDrafter.name] or self.requests % RETRY_EVERY == 0:
            return list(drafters)
        return [drafter for drafter in drafters if self.shares[drafter.name] >= LOSING_SHARE]

    def inherit_acceptance(self, drafter: str) -> Acceptance:
        own = self.acceptance[drafter] = copy.deepcopy(self.acceptance.get(drafter, Acceptance()))
        own.age(TEXT_MEMORY)  # a new request may be another kind of text
        return own


class Controller:
    """Serves one batch, whose requests come and go. A pass holds at most `max_tokens`."""

    def __init__(self, history: History, max_tokens: int = MAX_DEPTH + 1) -> None:
        self._history, self._max_tokens = history, max_tokens
        self._drafters: dict[str, DraftCost] = {}
        self._by_size: dict[int, tuple[Costs, Budget]] = {}
        self._size = 0
        self._last = 0  # the choice timed last
        self._plain_run = 0

    def add_drafter(self, name: str, cost: DraftCost) -> None:
        if self._drafters.get(name) != cost:
            self._drafters = dict(sorted({**self._drafters, name: cost}.items()))
            self.restart()

    def restart(self) -> None:
        """The batch has been empty, so the machine's load and the text may have changed."""
        self._by_size.clear()
        self._size = 0

    def choose(self, batch: Sequence[Candidates]) -> list[Choice]:
        choices = [PLAIN if own.fixed_depth is None else _at_fixed_depth(own) for own in batch]
        free = {i: own for i, own in enumerate(batch) if own.fixed_depth is None and own.acceptance}
        if not free:
            return choices
        costs, budget = self._costs_for(batch)
        estimated = (
            isinstance(a, Acceptance) for c in free.values() for a in c.acceptance.values()
        )
        if costs.cycles < WARM_UP or (self._resting and all(estimated)):
            return choices

        room = costs.max_drafts - sum(choice.depth for choice in choices)
        deviation = costs.deviation(self._last)
        lower = costs.relative * np.exp(-OPTIMISM * deviation)
        upper = budget.prices(costs.relative * np.exp(CAUTION * costs.deviation(0)))
        best, best_speed = list[tuple[int, str]](), np.exp(PLAIN_OPTIMISM * deviation[0])
        for name in self._drafters:
            drafts, likely, cautious = self._ranked_drafts(free, name, room)
            if not drafts:
                continue
            counts = slice(costs.index(name, 1), costs.index(name, len(drafts)) + 1)
            loss = upper[counts] - 1 - cautious.cumsum() / len(batch)
            speeds = (1 + likely.cumsum() / len(batch)) / lower[counts]
            speeds *= loss <= max(0, budget.balance)
            count = int(speeds.argmax()) + 1
            if speeds[count - 1] > best_speed:
                best, best_speed = drafts[:count], speeds[count - 1]
        for request, name in best:
            choices[request] = Choice(name, choices[request].depth + 1)
        return choices

    def observe(
        self,
        batch: Sequence[Candidates],
        choices: Sequence[Choice],
        accepted: Sequence[int],
        seconds: float | None,
    ) -> None:
        """`seconds` is None for a cycle that could not be timed."""
        shares = self._history.shares
        for own, (drafter, depth), count in zip(batch, choices, accepted, strict=True):
            for name, estimate in own.acceptance.items():
                if isinstance(estimate, Acceptance):
                    estimate.age(count + 1)
                    shares[name] += ((name == drafter) - shares[name]) / SHARE_MEMORY
                    if name == drafter:
                        estimate.observe(depth, count)
        if not self._drafters or any(own.fixed_depth for own in batch):
            return
        costs, budget = self._costs_for(batch)
        # Drafts that cost nothing to make may have joined those of a network.
        used = (choice.drafter for choice in choices if choice.drafter)
        drafter = max(used, key=lambda name: any(self._drafters[name]), default=None)
        index = costs.index(drafter, sum(choice.depth for choice in choices))
        self._plain_run = 0 if index else self._plain_run + 1
        # Plain passes overlap, so one's time shows only when it follows another.
        if seconds is not None and self._plain_run != 1 and not self._resting:
            costs.observe(index, seconds)
            self._last = index
        costs.cycles += seconds is not None
        budget.enter(index, 1 + sum(accepted) / len(batch), returning=self._plain_run == 1)

    def wake(self) -> None:
        """Have the next choice looked at, however long the run of plain cycles."""
        self._plain_run = min(self._plain_run, REST)

    def detach(self) -> None:
        """From now on, the costs that this batch measures are not passed on."""
        history = self._history
        costs, budgets, self._by_size = copy.deepcopy(
            (history.costs, history.budgets, self._by_size)
        )
        self._history = replace(history, costs=costs, budgets=budgets)

    @property
    def _resting(self) -> bool:
        return self._plain_run > REST and self._plain_run % REST > 0

    def _ranked_drafts(
        self, requests: Mapping[int, Candidates], name: str, room: int
    ) -> tuple[list[tuple[int, str]], np.ndarray, np.ndarray]:
        """The `room` drafts that are likeliest to add a token, if the step runs drafter `name`.

        Returns each one's request and drafter, then their chances: upper and lower estimates.
        """
        drafts, likely, cautious = [], [], []
        for index, own in requests.items():
            # A request may copy instead, since n-gram drafts add nothing to the drafting time.
            usable = [n for n in own.acceptance if n == name or not any(self._drafters[n])]
            if gains := {n: g for n in usable if len(g := own.gains(n, OPTIMISM))}:
                drafter = max(gains, key=lambda n: gains[n][0])
                drafts += [(index, drafter)] * len(gains[drafter])
                likely.append(gains[drafter])
                cautious.append(own.gains(drafter, -CAUTION))
        if room <= 0 or all(drafter != name for _, drafter in drafts):
            return [], np.empty(0), np.empty(0)
        # Chances fall along a chain, so each request's drafts are taken from its first on.
        order = np.argsort(-(chances := np.concatenate(likely)), kind="stable")[:room]
        return [drafts[i] for i in order], chances[order], np.concatenate(cautious)[order]

    def _costs_for(self, batch: Sequence[Candidates]) -> tuple[Costs, Budget]:
        size, history = len(batch), self._history
        if size != self._size:
            self._size, self._last, self._plain_run = size, 0, 0
        if size not in self._by_size:
            key = size, *self._drafters.items()
            if key not in history.costs:
                max_drafts = max(0, min(MAX_DEPTH * size, self._max_tokens - size))
                history.costs[key] = Costs(self._drafters, size, max_drafts)
                history.budgets[key] = Budget(history.costs[key])
            history.costs[key].begin(sum(own.context for own in batch))
            history.budgets[key] = history.budgets[key].inherited()
            self._by_size[size] = history.costs[key], history.budgets[key]
        return self._by_size[size]


def _at_fixed_depth(own: Candidates) -> Choice:
    gains = {name: own.gains(name)[: own.fixed_depth] for name in own.acceptance}
    name = max(gains, key=lambda name: gains[name].sum(), default=None)
    return Choice(name, len(gains[name])) if name and len(gains[name]) else PLAIN
