"""Chooses each step's drafters and depths, for the most tokens per second.

Timings may steer it, since no draft changes the text. A cycle's speed is the tokens that it is
expected to give, over its cost in plain cycles. So plain decoding has a speed of 1.
"""

from collections import deque
from collections.abc import Mapping, Sequence
from statistics import median
from typing import NamedTuple

import numpy as np

from ..drafters import Draft, Drafter, TreeBudget
from ..drafters.trees import first_choices
from ..estimates import FREE, Acceptance, Costs, Kind, Record
from ..models import Target
from .request import Request

# Standard deviations in favour of what is uncertain, so that it gets tried: for any depth's cost,
# for plain decoding's, by which every gain is judged, and in asking what a probe is worth.
OPTIMISM, PLAIN_OPTIMISM, HOPE = 0.3, 1.0, 2.0
MARGIN = 1.04  # by which drafts must win to end a run of plain cycles, whose overlap they break
WARM_UP = 4  # plain cycles before the first draft, to have a time to compare with
REST = 8  # in a run of plain cycles little changes, so only one in so many is looked at

# A drafter that is not in use is probed, in case the text has changed. That may take a share of the
# gain that can be hoped for, within limits. Credit is counted in plain cycles.
PROBE_SHARE, LEAST_SHARE, MOST_SHARE, MOST_CREDIT = 0.03, 0.0025, 0.012, 1.0
SCORED_TOKENS, FIRST_TRIALS = 8, 10  # in one probe, and before any credit is needed
MISFIT_TRIALS = 15  # before a warning, which must not come by chance
OUTRUN = 0.75  # a cycle that takes less of its pass's stored time proves that time wrong
WAIT_COST = 0.1  # of a probe, which ends the overlap of host and device


class Choice(NamedTuple):
    """What one request drafts in one step."""

    drafter: str | None
    depth: int
    tree: TreeBudget | None = None


PLAIN = Choice(None, 0)


class Outcome(NamedTuple):
    draft: Draft
    accepted: int


class _Plan(NamedTuple):
    speed: float
    choices: Mapping[Request, Choice] = {}
    cost: float = 1.0


# By drafter: its own chances for each draft, or our estimate where it has none.
_Offers = dict[str, Sequence[float] | Acceptance]


class Controller:
    """Serves one batch, whose requests come and go."""

    def __init__(self, target: Target) -> None:
        self._target, self._history = target, target.attachment.history
        self._batch: Sequence[Request] = ()
        self._costs: Costs | None = None  # None while there is nothing to choose
        self._last = 0  # the choice that was timed last
        self._plain_run = 0  # cycles
        self._unpaid = 0  # tokens since probes were given credit
        self._probe: tuple[Record, float] | None = None  # what the chosen cycle is to be charged
        self._chain_speed = 1.0  # that the chosen tree has to beat
        self._sent = 1.0  # tokens of each request that the consumer took after the last cycle
        self._pauses = deque([0.0] * 3, maxlen=3)  # its time for a token, in plain cycles

    def choose(self, requests: Sequence[Request]) -> list[Choice]:
        """It may be asked again before the step, once the tokens in flight are known."""
        if requests != self._batch:
            self._begin(requests)
        offers = {request: own for request in requests if (own := self._offers(request))}
        fixed = [request for request in offers if request.options.depth != "auto"]
        chosen = {request: _at_fixed_depth(request, offers.pop(request)) for request in fixed}
        self._probe, costs = None, self._costs
        if offers and costs and costs.cycles >= WARM_UP and not self._resting(offers):
            room = min(costs.reach, costs.max_drafts - sum(c.depth for c in chosen.values()))
            best = self._fastest(offers, costs, room)
            if (plan := self._probed(best, offers, costs, room)) is None:
                return self.choose(requests)  # with what scoring has shown
            chosen |= plan.choices
        return [chosen.get(request, PLAIN) for request in requests]

    def observe(
        self,
        choices: Sequence[Choice],
        outcomes: Sequence[Outcome],
        seconds: float | None,
        pause: float,
    ) -> None:
        """`seconds` is None if the cycle was not timed. It includes the consumer's `pause`."""
        for request, choice, outcome in zip(self._batch, choices, outcomes, strict=True):
            self._learn_acceptance(request, choice, outcome)
        tokens = 1 + sum(outcome.accepted for outcome in outcomes) / len(outcomes)
        self._unpaid += round(tokens)
        if self._probe:
            self._probe[0].credit -= self._probe[1]
        if self._costs and not any(r.options.depth not in ("auto", 0) for r in self._batch):
            self._learn_costs(self._costs, choices, outcomes, seconds, pause)

    def release(self) -> None:
        """The batch is over, so let go of its requests."""
        self._batch = ()

    def wake(self) -> None:
        """Have the next choice looked at, however long the run of plain cycles."""
        self._plain_run = min(self._plain_run, REST)

    # Choosing

    def _begin(self, requests: Sequence[Request]) -> None:
        """Find the costs for this batch's size and drafters."""
        kinds = {FREE}
        for request in requests:
            for drafter in request.drafters.values():
                kinds.add(_kind(drafter))
                if len(requests) == 1 and _can_branch(request, drafter):
                    kinds.add(_kind(drafter, tree=True))
        before, self._costs = self._costs if self._batch else None, None
        self._batch, self._kinds = [*requests], sorted(kinds)
        if any(request.drafters and request.options.depth == "auto" for request in requests):
            key, kernels = (len(requests), *self._kinds), self._target.kernels
            if key not in self._history.costs:
                limits = kernels.pass_seconds, kernels.max_decode_tokens
                self._history.costs[key] = Costs(self._kinds, len(requests), *limits)
            self._costs = self._history.costs[key]
            if self._costs is not before:
                self._costs.begin(sum(request.position for request in requests))
                self._last = 0
        self._plain_run = 0

    def _offers(self, request: Request) -> _Offers:
        offers: _Offers = {}
        for name, drafter in request.drafters.items() if request.max_depth else ():
            with request.isolated(after_its_tokens=True):  # a grammar can raise here
                if (chances := drafter.chances(request)) is None:
                    offers[name] = request.acceptance.get(name) or self._estimate(request, drafter)
                elif len(chances):
                    offers[name] = chances
        return {} if request.ended else offers

    def _estimate(self, request: Request, drafter: Drafter) -> Acceptance:
        """At a fixed depth it inherits nothing, so that its drafts repeat exactly."""
        free = request.options.depth == "auto"
        record = self._history.record(drafter.name, drafter.owner) if free else Record()
        return request.acceptance.setdefault(drafter.name, Acceptance(record))

    def _resting(self, offers: Mapping[Request, _Offers]) -> bool:
        estimated = (
            isinstance(offer, Acceptance) for own in offers.values() for offer in own.values()
        )
        return self._plain_run > REST and self._plain_run % REST > 0 and all(estimated)

    def _fastest(self, offers: Mapping[Request, _Offers], costs: Costs, room: int) -> _Plan:
        likely, doubt = costs.at_best(OPTIMISM, self._last), costs.deviation(self._last)[0]
        # Plain decoding hides the consumer's time behind the next pass, and drafting does not.
        plain = np.exp(PLAIN_OPTIMISM * doubt) / (1 - min(0.9, median(self._pauses)))
        best = _Plan(plain * MARGIN if self._plain_run else plain)
        for kind in self._kinds:
            if not kind.tree:
                plan = self._as_tree(self._plan(offers, kind, likely, room), kind, costs)
                best = plan if plan.speed > best.speed else best
        return best

    def _probed(
        self, best: _Plan, offers: Mapping[Request, _Offers], costs: Costs, room: int
    ) -> _Plan | None:
        """The best plan, or a cycle that tries an idle drafter. None if one has been scored."""
        unpaid, self._unpaid = self._unpaid, 0
        used = {choice.drafter for choice in best.choices.values()}
        for kind in self._kinds:
            name, users = kind.drafter, [r for r, own in offers.items() if kind.drafter in own]
            if kind.tree or name in used or not users:
                continue
            request = max(users, key=lambda request: request.acceptance[name].untried)
            drafter, record = request.drafters[name], request.acceptance[name].record
            hopeful = costs.hoped_for(HOPE)
            gain = self._plan(offers, kind, hopeful, room, HOPE).speed / best.speed - 1
            share = min(MOST_SHARE, max(LEAST_SHARE, PROBE_SHARE * gain))
            record.credit = min(MOST_CREDIT, record.credit + unpaid * share)
            # Scoring is far cheaper than a wide pass, but only that shows what it costs.
            costs_in_doubt = self._plan(offers, kind, hopeful, room).speed > MARGIN * best.speed
            if costs_in_doubt or not drafter.can_score:
                probe = self._plan(offers, kind, costs.hoped_for(0), room)
                loss = WAIT_COST + probe.cost * (best.speed - probe.speed)
                if probe.choices and loss <= record.credit:
                    self._probe = record, loss
                    return probe
            if drafter.can_score and self._score(request, drafter, costs):
                return None
        return best

    def _plan(
        self,
        offers: Mapping[Request, _Offers],
        kind: Kind,
        prices: np.ndarray,
        room: int,
        optimism: float = 0.0,
    ) -> _Plan:
        """The best chains for a step that runs this kind of drafter. Others may copy meanwhile."""
        assert self._costs is not None
        drafts, chances = list[tuple[Request, str]](), []
        for request, own in offers.items():
            usable = [n for n, offer in own.items() if _usable(request.drafters[n], offer, kind)]
            if gains := {name: _gains(request, name, own[name], optimism) for name in usable}:
                name = max(gains, key=lambda name: gains[name][0])
                drafts += [(request, name)] * len(gains[name])
                chances.append(gains[name])
        if room <= 0 or not any(kind is FREE or name == kind.drafter for _, name in drafts):
            return _Plan(0)
        # Chances fall along a chain, so each request's drafts are taken from its first on.
        order = np.argsort(-(joined := np.concatenate(chances)), kind="stable")[:room]
        prices = prices[self._costs.of(kind)][: len(order)]
        speeds = (1 + joined[order].cumsum() / len(self._batch)) / prices
        count, choices = int(speeds.argmax()) + 1, dict[Request, Choice]()
        for request, name in (drafts[index] for index in order[:count]):
            choices[request] = Choice(name, choices.get(request, PLAIN).depth + 1)
        return _Plan(speeds[count - 1], choices, prices[count - 1])

    def _as_tree(self, chain: _Plan, kind: Kind, costs: Costs) -> _Plan:
        """The same drafter's tree, if its trees have been faster than its chains."""
        if (tree := kind._replace(tree=True)) not in self._kinds or not chain.choices:
            return chain
        [request] = self._batch
        record = request.acceptance[kind.drafter].record
        gain = record.tree_gain(costs.relative[costs.of(tree)])
        if gain <= 1 and not request.options.tree:
            return chain
        speed, self._chain_speed = chain.speed * gain, chain.speed
        verifying = np.maximum(
            costs.relative[costs.of(FREE)][: min(request.max_depth, costs.reach)] - 1, 0
        )
        budget = TreeBudget([*speed * verifying], speed * kind.cost.per_token, record.sharpness)
        return _Plan(speed, {request: Choice(kind.drafter, len(verifying), budget)})

    def _score(self, request: Request, drafter: Drafter, costs: Costs) -> bool:
        """If it can be afforded, compare the drafter's guesses with tokens that have come."""
        estimate = request.acceptance[drafter.name]
        record, untried = estimate.record, estimate.untried
        read = SCORED_TOKENS * (1 if drafter.layers else 3)  # a draft model needs a lead-in
        cost = WAIT_COST + drafter.cost.per_token * costs.relative[costs.of(FREE)][:read][-1]
        first = record.trials < FIRST_TRIALS
        affordable = first or cost <= record.credit
        if not affordable or untried < (SCORED_TOKENS if record.trials else 1):
            return False
        record.credit -= 0 if first else cost
        self._plain_run = 0  # the next cycle has no pass to overlap with
        with request.isolated(after_its_tokens=True):
            if request.tokens and not request.ended:
                count = min(SCORED_TOKENS, len(request.tokens) - len(request.prompt))
                guesses = np.array(drafter.guesses(request, count))
                truth = request.tokens[len(request.tokens) - len(guesses) :]
                estimate.observe(int((guesses == truth).sum()), len(guesses))
        estimate.untried = 0
        self._warn_of_misfit(drafter, record)
        return True

    # Learning

    def _learn_acceptance(self, request: Request, choice: Choice, outcome: Outcome) -> None:
        (draft, accepted), name = outcome, choice.drafter or ""
        for estimate in request.acceptance.values():
            estimate.age(1 + accepted)
        if not draft or name not in request.acceptance or request.ended:
            return
        estimate = request.acceptance[name]
        estimate.record.age_trees()
        if choice.tree:
            hits, chances = zip(
                *first_choices(draft.branches, request.tokens[-1 - accepted :]), strict=True
            )
            estimate.observe(sum(hits), len(hits))
            estimate.record.calibrate(hits, chances)
            estimate.record.observe_tree(len(draft), 1 + accepted, self._chain_speed)
        else:
            estimate.observe_chain(min(draft.depth, accepted + 1), accepted)
        self._warn_of_misfit(request.drafters[name], estimate.record)

    def _learn_costs(
        self,
        costs: Costs,
        choices: Sequence[Choice],
        outcomes: Sequence[Outcome],
        seconds: float | None,
        pause: float,
    ) -> None:
        kind, drafts = FREE, 0
        for request, choice, (draft, _) in zip(self._batch, choices, outcomes, strict=True):
            drafts += len(draft) if choice.tree else draft.depth
            if choice.drafter:
                kind = max(kind, _kind(request.drafters[choice.drafter], bool(choice.tree)))
        index = drafts and costs.of(kind).start + drafts - 1
        self._plain_run = 0 if drafts else self._plain_run + 1
        costs.count(index)
        sent, self._sent = self._sent, 1 + sum(o.accepted for o in outcomes) / len(outcomes)
        # Plain passes overlap, so one's time shows only when it follows another.
        resting = self._plain_run > REST and self._plain_run % REST > 0
        if seconds is None or self._plain_run == 1 or resting:
            return
        own = seconds - pause if drafts else seconds
        self._pauses.append(pause / sent / max(1e-9, own / costs.relative[index]))
        if drafts or pause < 0.6 * seconds:  # or else the device has waited for the consumer
            costs.observe(index, own)
            self._last = index
        if drafts:
            self._check_profile(len(choices) + drafts, seconds)

    def _check_profile(self, tokens: int, seconds: float) -> None:
        """Times that were stored on a busy machine would hold back the drafts of every process."""
        kernels = self._target.kernels
        similar = [stored for count, stored in kernels.pass_seconds.items() if 2 * count > tokens]
        if seconds < OUTRUN * min(similar, default=0):
            kernels.forget_times()
            self._history.costs.clear()
            self._begin(self._batch)

    def _warn_of_misfit(self, drafter: Drafter, record: Record) -> None:
        if drafter.name == "mtp" and record.hopeless and record.trials >= MISFIT_TRIALS:
            self._target.warn_once(
                "Hardly any of the head's drafts are accepted, so it may belong to another model; "
                "name this model's own with --head."
            )


def _kind(drafter: Drafter, tree: bool = False) -> Kind:
    return Kind(drafter.name, drafter.cost, tree) if any(drafter.cost) else FREE


def _can_branch(request: Request, drafter: Drafter) -> bool:
    return drafter.can_branch and request.takes_trees and request.options.tree is not False


def _usable(drafter: Drafter, offer: Sequence[float] | Acceptance, kind: Kind) -> bool:
    """A drafter that can be scored gets no pass before it has been."""
    unknown = isinstance(offer, Acceptance) and drafter.can_score and not offer.record.trials
    return _kind(drafter) in (kind, FREE) and not unknown


def _gains(
    request: Request, name: str, offer: Sequence[float] | Acceptance, optimism: float = 0.0
) -> np.ndarray:
    """By position, the chance that a draft there adds a token to the step."""
    each = offer.chances(optimism) if isinstance(offer, Acceptance) else offer
    return np.cumprod(each[: min(request.max_depth, request.drafters[name].max_depth or len(each))])


def _at_fixed_depth(request: Request, offers: _Offers) -> Choice:
    """Only the drafter is chosen, and by no timing."""
    depth = min(int(request.options.depth), request.max_depth)
    for name, offer in offers.items() if request.options.tree else ():
        if isinstance(offer, Acceptance) and _can_branch(request, request.drafters[name]):
            return Choice(name, depth, TreeBudget([0.0] * depth, 0.0, offer.record.sharpness))
    gains = {name: _gains(request, name, offer)[:depth] for name, offer in offers.items()}
    name = max(gains, key=lambda name: gains[name].sum())
    return Choice(name, len(gains[name]))
