"""Keeps the ranks on one text: rank 0 alone chooses depths, drafts and picks.

Clocks, kernels and chips differ, so nothing that the others work out for themselves may steer
them. Each pass ends with a message of rank 0's picks. A cycle with drafts begins with two more:
its depth, which the hosts need to build the pass, then its drafts, which only the devices need.
"""

from collections import deque
from collections.abc import Generator, Iterable
from dataclasses import replace
from typing import Any, cast

import mlx.core as mx

from ..cache import Caches
from ..engine import Drafting, Options, Sequence, decode
from ..engine.controller import PLAIN, Choice
from ..engine.options import DRAFTERS
from ..errors import MTPError
from ..models import Target
from ..sampling import Pick, Sampler, Settings
from .ranks import Ranks
from .watchdog import watchdog

# The options that decide which passes run. Those of sampling and drafting count on rank 0 only.
_SHARED = (
    *("stops", "keep_leading_space", "prefill_step_size"),
    *("max_kv_size", "kv_bits", "kv_group_size", "quantized_kv_start"),
)
_DIFFERENT_REQUESTS = (
    "the ranks' requests differ; give each the same prompt, cache, limits and stops"
)
_NO_PREFIX_CACHE = "prefix_cache does not work on a model that is split; use prompt_cache"


class SharedSampler(Sampler):
    """Its messages also carry `calling`: whether rank 0 wants to leave a run of plain cycles."""

    def __init__(self, ranks: Ranks, *args: Any) -> None:
        super().__init__(*args)
        self._ranks, self.calling = ranks, False
        self._messages: deque[mx.array] = deque(maxlen=2)

    @property
    def called(self) -> bool:
        """As of the pass before the running one. Its token is out, so this does not wait."""
        return bool(self._messages[0].tolist()[-1])  # type: ignore[index]

    def _agreed(self, tokens: mx.array) -> mx.array:
        call = mx.array([self.calling], tokens.dtype)
        self._messages.append(self._ranks.from_first(mx.concatenate([tokens, call])))
        return self._messages[-1][:-1]


class SharedDrafting(Drafting):
    """On the other ranks it has no drafters, and only keeps the statistics."""

    def __init__(
        self,
        ranks: Ranks,
        target: Target,
        sampler: SharedSampler,
        caches: Caches,
        prompt: list[int],
        options: Options,
        request: Any,
    ) -> None:
        self._ranks, self._sampler = ranks, sampler
        with ranks.together(_DIFFERENT_REQUESTS) as notes:
            if options.prefix_cache is not None:  # each rank's would forget at its own times
                raise MTPError(_NO_PREFIX_CACHE)
            own = options if ranks.first else replace(options, depth=0)
            super().__init__(target, sampler, caches, prompt, own)
            notes.same, notes.told = request, (self.stats.mtp_off, bool(self._drafters))
        self.stats.mtp_off, self._listening = notes.told

    def prefill(self, hidden: mx.array | None, following: list[int]) -> None:
        if self.stats.mtp_off is None:
            mx.async_eval(hidden)  # only the head needs the last layer, but that needs every rank
        super().prefill(hidden, following)

    def _decide(self, anchor: Pick, max_depth: int) -> Choice:
        """Hearing of a depth means waiting for the last pass, so plain cycles go unannounced."""
        sampler = self._sampler
        if not max_depth or not (self._listening or sampler.called):
            sampler.calling = not sampler.calling and self._choose(max_depth) != PLAIN
            return PLAIN
        if not self._listening:
            self._controller.wake()
        # Every rank reads the anchor, or rank 0 alone could know that it ends the text.
        known = anchor.known_id is not None
        own = self._choose(max_depth) if known else self._choose_after(anchor, max_depth)
        choice = self._announce(own)
        sampler.calling, self._listening = False, choice != PLAIN
        return choice

    def _announce(self, choice: Choice) -> Choice:
        own = [DRAFTERS.index(choice.drafter or "auto"), choice.depth]
        message = mx.distributed.all_sum(mx.array(own, mx.uint32), group=self._ranks.group)
        if self._ranks.first:  # the others add zeros, having no drafters
            mx.async_eval(message)
            return choice
        drafter, depth = cast(list[int], message.tolist())
        return Choice(DRAFTERS[drafter], depth) if depth else PLAIN

    def _draft(self, choice: Choice) -> mx.array:
        own = super()._draft(choice) if self._ranks.first else mx.zeros(choice.depth, mx.uint32)
        return self._ranks.from_first(own)


def in_lockstep(
    group: mx.distributed.Group,
    target: Target,
    sequence: Sequence,
    settings: Settings,
    prompt: list[int],
    options: Options,
    end_ids: Iterable[int],
) -> tuple[Drafting, Generator[Pick, None, None]]:
    """The drafting and the loop for a model that is split. Every rank must call it."""
    ranks = Ranks(group)
    shared = [getattr(options, name) for name in _SHARED]
    state = sequence.limit, sequence.cached, options.prompt_cache is None, settings.stateful
    request = prompt, shared, state, sorted(end_ids)
    sampler = SharedSampler(ranks, settings, target.kernels, prompt, sequence.cached)
    drafting = SharedDrafting(ranks, target, sampler, sequence.caches, prompt, options, request)
    return drafting, _watched(decode(sequence, sampler, drafting))


def _watched(picks: Generator[Pick, None, None]) -> Generator[Pick, None, None]:
    try:
        while True:
            with watchdog().waiting():
                pick = next(picks, None)
                if pick is None:
                    return
                _ = pick.id
            yield pick
    finally:
        with watchdog().waiting():
            picks.close()
            # A pass may still be running. It must not outlive a rank, or mix with later messages.
            mx.synchronize()
            mx.synchronize(mx.default_stream(mx.cpu))
