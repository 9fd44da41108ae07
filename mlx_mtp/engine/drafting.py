"""Joins the drafters, the controller and the statistics, and times each cycle."""

import logging
import time

import mlx.core as mx

from ..cache import Caches
from ..drafters import Drafter, MtpDrafter, NgramDrafter, mtp_drafter
from ..errors import MTPError
from ..models import Target
from ..sampling import Pick, Sampler
from .controller import PLAIN, Choice, Controller, Memory
from .options import Options
from .stats import Cycle, Stats

log = logging.getLogger("mlx_mtp")

LONG_MATCH = 6  # tokens; under `auto`, shorter n-gram matches are left alone

# The device works on while the consumer holds a token, which hides part of a cycle's time. One
# long pause spoils a timing. Pauses in every cycle are this request's real conditions.
MAX_CONSUMER_SHARE, LASTING_PAUSES = 0.25, 4


class Drafting:
    def __init__(
        self, target: Target, sampler: Sampler, caches: Caches, prompt: list[int], options: Options
    ) -> None:
        self.stats = Stats(target.kernels.name)
        drafters, self.stats.mtp_off = _drafters(target, sampler, caches, prompt, options)
        self._drafters = {drafter.name: drafter for drafter in drafters}
        self._memory = target.attachment.learnt.setdefault("controller", Memory())
        fixed = None if options.depth == "auto" else int(options.depth)
        self._controller = Controller(self._memory, caches.length + len(prompt), fixed)
        self._picked = 0
        self._choice: Choice | None = None
        self._began = self._paused = 0.0
        self._timed, self._pauses = False, 0
        self._unreported: list[tuple[Cycle, mx.array | None]] = []

    def prefill(self, hidden: mx.array | None, following: list[int]) -> None:
        for drafter in self._drafters.values():
            drafter.prefill(hidden, following)

    def propose(
        self, hidden: mx.array | None, picks: list[Pick], max_depth: int
    ) -> mx.array | None:
        """End the cycle that gave `picks`, and queue the next one's drafts, if it has any."""
        began = time.perf_counter()
        self._end_cycle(len(picks) - 1)
        self._began, self._paused, self._timed = began, 0.0, True
        self._picked += len(picks)
        for drafter in self._drafters.values():
            drafter.read(hidden, picks)

        self._choice = choice = self._decide(picks[-1], max_depth)
        drafts = None
        if choice.drafter:
            drafts = self._draft(choice)
            mx.async_eval(drafts)
        self._unreported.append((Cycle(self._picked, choice.drafter, []), drafts))
        return drafts

    def count(self, pick: Pick, generated: int) -> None:
        """Enter a token into the statistics as it is handed over, so that a stop cuts them too."""
        stats = self.stats
        if self._unreported and self._unreported[0][0].position < generated:
            cycle, drafts = self._unreported.pop(0)
            cycle.drafts = [] if drafts is None else drafts.tolist()  # type: ignore[assignment]
            stats.trace.append(cycle)
            stats.cycles += 1
            stats.drafted += len(cycle.drafts)
            cycle.ms = cycle.ms or self._elapsed() * 1000
        if pick.from_draft:
            stats.trace[-1].accepted += 1
            stats.accepted += 1

    def pause(self, seconds: float) -> None:
        """The consumer held the generator for so long."""
        self._paused += seconds

    def leave(self, caches: Caches) -> None:
        for drafter in self._drafters.values():
            drafter.leave(caches)

    def _decide(self, anchor: Pick, max_depth: int) -> Choice:
        choice = self._choose(max_depth)
        if choice.depth and anchor.known_id is None:
            return self._choose_after(anchor, max_depth)
        return choice

    def _choose_after(self, anchor: Pick, max_depth: int) -> Choice:
        """A plain pass is still running. Its token may change the odds, and its time is its own."""
        _ = anchor.id
        self._began, choice = time.perf_counter(), self._choose(max_depth)
        self._timed = choice != PLAIN
        return choice

    def _draft(self, choice: Choice) -> mx.array:
        assert choice.drafter is not None
        return self._drafters[choice.drafter].propose(choice.depth)

    def _choose(self, max_depth: int) -> Choice:
        odds = {name: drafter.odds() for name, drafter in self._drafters.items()}
        return self._controller.choose(odds, max_depth)

    def _elapsed(self) -> float:
        return time.perf_counter() - self._began - self._paused

    def _end_cycle(self, accepted: int) -> None:
        if self._choice is None:
            return
        seconds = self._elapsed()
        if self._unreported:
            self._unreported[-1][0].ms = seconds * 1000
        after_pause = self._pauses > 0  # the device was idle when this cycle began
        if self._pauses < LASTING_PAUSES:
            self._pauses = self._pauses + 1 if self._paused > MAX_CONSUMER_SHARE * seconds else 0
            if self._pauses == LASTING_PAUSES:
                self._controller.detach()
        timed = self._timed and (
            self._pauses == LASTING_PAUSES or not (self._pauses or after_pause)
        )
        self._controller.observe(self._choice, accepted, seconds if timed else None)
        if self._choice.drafter == MtpDrafter.name and self._memory.note_first_draft(accepted > 0):
            log.warning(
                "Hardly any of the head's drafts are accepted, so it may belong to another model; "
                "name this model's own with --head."
            )


def _drafters(
    target: Target, sampler: Sampler, caches: Caches, prompt: list[int], options: Options
) -> tuple[list[Drafter], str | None]:
    """The drafters to use, and why the head is not among them if it is not."""
    attachment = target.attachment
    if options.depth == 0:
        return [], "the depth is 0"
    if options.drafter == "mtp" and attachment.head is None:
        raise MTPError(f"cannot draft with MTP: {attachment.why_no_head}")
    if caches.obstacle:
        why = f"this model's {caches.obstacle} cannot be rolled back"
        if (options.depth, options.drafter) != ("auto", "auto"):
            raise MTPError(f"cannot draft: {why}; use depth 0")
        return [], _said_once(target, "; ".join(filter(None, (attachment.why_no_head, why))))
    if options.drafter == "ngram":
        return [NgramDrafter(prompt)], "the drafter is ngram"
    ngrams = [NgramDrafter(prompt, LONG_MATCH)] if options.drafter == "auto" else []
    if attachment.head is None:
        return [*ngrams], _said_once(target, attachment.why_no_head)
    return [mtp_drafter(target)(target, sampler, caches, prompt), *ngrams], None


def _said_once(target: Target, why: str) -> str:
    if target.attachment.learnt.get("said") != why:
        target.attachment.learnt["said"] = why
        log.warning("MTP is off: %s.", why)
    return why
