"""Makes a batch's drafts as the controller says, and tells it how they did and how long it took."""

import logging
import time
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import cast

import mlx.core as mx

from ..drafters import MtpDrafter
from ..models import Target
from .controller import PLAIN, Candidates, Choice, Controller, History
from .request import Request
from .stats import Cycle

log = logging.getLogger("mlx_mtp")

# The device works on while the consumer holds a token, which hides part of a cycle's time. One
# long pause spoils a timing. Pauses in every cycle are this batch's real conditions.
MAX_CONSUMER_SHARE, LASTING_PAUSES = 0.25, 4

MISFIT_DRAFTS, MISFIT_RATE = 16, 0.04


@dataclass
class Draft:
    """One request's chain of draft tokens, which the device may still be computing."""

    drafter: str | None = None
    tokens: mx.array | None = None
    accepted: int = 0

    @property
    def depth(self) -> int:
        return 0 if self.tokens is None else len(self.tokens)

    @cached_property
    def ids(self) -> list[int]:
        return [] if self.tokens is None else cast(list[int], self.tokens.tolist())


class Speculator:
    """A model that is split among processes replaces `choose` and `propose`, to agree on both."""

    def __init__(self, target: Target) -> None:
        history = target.attachment.shared(History)
        self.controller = Controller(history, target.kernels.max_decode_tokens)
        self._first_drafts = target.attachment.shared(_FirstDrafts)
        self._requests: list[Request] = []  # those of the step that can draft, and for each:
        self._candidates: list[Candidates] = []
        self._drafts: list[Draft] = []
        self._cycles: list[Cycle] = []
        self._began = self._ended = self._paused = 0.0
        self._timed, self._pauses = False, 0

    def add(self, request: Request) -> None:
        for drafter in request.drafters.values():
            self.controller.add_drafter(drafter.name, drafter.cost)

    def release(self) -> None:
        """The batch is over, so let go of its last requests and their caches."""
        self._requests, self._drafts = [], []

    def draft(self, requests: Sequence[Request]) -> list[Draft]:
        """Queue the step's drafts. A request that is reading its prompt gets an empty one."""
        decoding = [request for request in requests if request.decoding]
        # A cycle's time tells its cost only if the passes that it spans are of one kind.
        self._timed = len(decoding) == len(requests)
        drafted = any(draft.depth for draft in self._drafts)
        self._timed &= decoding == self._requests or (
            drafted and set(decoding) <= {*self._requests}
        )
        # The device works on between two steps, so a cycle begins where the last one ended.
        self._began = self._ended if self._timed else time.perf_counter()
        self._requests, self._paused = decoding, 0.0
        self._drafts = self.propose(decoding, self.choose(decoding)) if decoding else []
        if queued := [draft.tokens for draft in self._drafts if draft.depth]:
            mx.async_eval(queued)
        self._cycles = []
        for request, draft in zip(decoding, self._drafts, strict=True):
            self._cycles.append(Cycle(request.generated + 1, draft.drafter, []))
            request.recorder.begin(self._cycles[-1], draft.tokens, self._elapsed)
        drafts = dict(zip(decoding, self._drafts, strict=True))
        return [drafts.get(request) or Draft() for request in requests]

    def choose(self, requests: Sequence[Request]) -> list[Choice]:
        choices = self.ask_controller(requests)
        if any(choice.depth for choice in choices):
            return self.ask_after_wait(requests) or choices
        return choices

    def ask_controller(self, requests: Sequence[Request]) -> list[Choice]:
        self._candidates = [request.candidates() for request in requests]
        return self.controller.choose(self._candidates)

    def ask_after_wait(self, requests: Sequence[Request]) -> list[Choice] | None:
        """If a plain pass is still running, wait for it and ask again. Otherwise return None.

        Its tokens may change what can be drafted, and its time is no part of this cycle's.
        """
        if all(request.last.known_id is not None for request in requests):
            return None
        for request in requests:
            _ = request.last.id
        self._began, choices = time.perf_counter(), self.ask_controller(requests)
        self._timed &= any(choice != PLAIN for choice in choices)
        return choices

    def propose(self, requests: Sequence[Request], choices: Sequence[Choice]) -> list[Draft]:
        drafts, groups = [Draft() for _ in requests], defaultdict(list)
        for index, (name, depth) in enumerate(choices):
            if name:
                groups[name].append((index, requests[index].drafters[name], depth))
        for name, group in groups.items():
            indices, drafters, depths = zip(*group, strict=True)
            for index, tokens in zip(indices, drafters[0].propose(drafters, depths), strict=True):
                drafts[index] = Draft(name, tokens)
        return drafts

    def pause(self, seconds: float) -> None:
        """The consumer held a token for so long."""
        self._paused += seconds

    def observe(self) -> None:
        """End the cycle."""
        if not self._requests:
            return
        drafts = self._drafts
        if any(draft.depth for draft in drafts):
            for request in self._requests:
                _ = request.finished or request.last.id  # the pass is over, so this does not wait
        self._ended, seconds = time.perf_counter(), self._elapsed()
        for cycle in self._cycles:
            cycle.ms = seconds * 1000
        choices = [Choice(draft.drafter, draft.depth) for draft in drafts]
        timed = self._pauses_allow(seconds) and self._timed
        accepted = [draft.accepted for draft in drafts]
        self.controller.observe(self._candidates, choices, accepted, seconds if timed else None)
        for draft in drafts:
            if draft.drafter == MtpDrafter.name:
                self._first_drafts.note(draft.accepted > 0)

    def _elapsed(self) -> float:
        return time.perf_counter() - self._began - self._paused

    def _pauses_allow(self, seconds: float) -> bool:
        after_pause = self._pauses > 0  # the device was idle when this cycle began
        if self._pauses < LASTING_PAUSES:
            self._pauses = self._pauses + 1 if self._paused > MAX_CONSUMER_SHARE * seconds else 0
            if self._pauses == LASTING_PAUSES:
                self.controller.detach()
        return self._pauses == LASTING_PAUSES or not (self._pauses or after_pause)


@dataclass
class _FirstDrafts:
    """Warns, once, if the head has been wrong so long that it seems another model's."""

    made: int = 0
    accepted: int = 0
    warned: bool = False

    def note(self, accepted: bool) -> None:
        self.made += 1
        self.accepted += accepted
        hopeless = self.made >= MISFIT_DRAFTS and self.accepted < MISFIT_RATE * self.made
        if hopeless and not self.warned:
            self.warned = True
            log.warning(
                "Hardly any of the head's drafts are accepted, so it may belong to another model; "
                "name this model's own with --head."
            )
