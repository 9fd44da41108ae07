"""Keeps the ranks on one text: rank 0 alone chooses depths, drafts and tokens.

Clocks, kernels and chips differ, so nothing that the others work out for themselves may steer
them. Each pass ends with a message of rank 0's tokens. A cycle with drafts begins with two more:
its depth, which the hosts need to build the pass, then its drafts, which only the devices need.
"""

from collections import deque
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from typing import Any, cast

import mlx.core as mx

from ..drafters import Draft, Drafter, DraftRequest
from ..engine import PLAIN, Choice, Controller, Options, Request, Response, Scheduler
from ..errors import MTPError
from ..estimates import DraftCost
from ..models import Target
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


class _SharedController(Controller):
    """For a batch of one. Only rank 0's own choices count."""

    def __init__(self, target: Target, ranks: Ranks) -> None:
        super().__init__(target)
        self._ranks = ranks
        self.listening = False  # whether all ranks expect to hear of the next cycle's depth
        self._calling = False  # whether rank 0 wants to leave a run of plain cycles
        self._messages: deque[mx.array] = deque(maxlen=2)

    def broadcast(self, tokens: mx.array) -> mx.array:
        """Rank 0's tokens. The message also carries its call."""
        call = mx.array([self._calling], tokens.dtype)
        self._messages.append(self._ranks.from_first(mx.concatenate([tokens, call])))
        return self._messages[-1][:-1]

    def choose(self, requests: Sequence[Request]) -> list[Choice]:
        """Hearing of a depth means waiting for the last pass, so plain cycles go unannounced."""
        [request] = requests
        if not request.max_depth or not (self.listening or self._called):
            wanted = super().choose(requests) != [PLAIN]
            self._calling = wanted and not self._calling
            return [PLAIN]
        if not self.listening:
            self.wake()
        request.reply.wait()
        choice = self._announce([*request.drafters], *super().choose(requests))
        self._calling, self.listening = False, choice != PLAIN
        return [choice]

    @property
    def _called(self) -> bool:
        """As of the pass before the running one. Its token is out, so this does not wait."""
        return bool(cast(list[int], self._messages[0].tolist())[-1])

    def _announce(self, names: list[str], choice: Choice) -> Choice:
        own = [names.index(choice.drafter) if choice.drafter else 0, choice.depth]
        message = mx.distributed.all_sum(mx.array(own, mx.uint32), group=self._ranks.group)
        if self._ranks.first:  # the others add zeros, since their drafters offer nothing
            mx.async_eval(message)
            return choice
        drafter, depth = cast(list[int], message.tolist())
        return Choice(names[drafter], depth) if depth else PLAIN


class _Listener(Drafter):
    """Stands for one of rank 0's drafters on another rank."""

    cost = DraftCost()

    def __init__(self, name: str) -> None:
        self.name = name

    def chances(self, request: DraftRequest) -> Sequence[float]:
        return ()

    def propose(self, requests: Sequence[DraftRequest], depths: Sequence[int]) -> list[Draft]:
        return [Draft()]


def _share_drafts(drafter: Drafter, ranks: Ranks) -> None:
    """Have it give every rank the drafts of rank 0, as a chain of the depth that was announced."""
    own = drafter.propose

    def propose(requests: Sequence[DraftRequest], depths: Sequence[int]) -> list[Draft]:
        [depth], [draft] = depths, cast(list[Draft], own(requests, depths))
        tokens = draft.first_chain().tokens
        if tokens is None or len(tokens) < depth:
            tokens = mx.array([*draft.first_chain().ids, *[0] * depth][:depth], mx.uint32)
        return [Draft.chain(ranks.from_first(tokens))]

    drafter.propose, drafter.can_branch = propose, False  # type: ignore[method-assign]


class _WatchedScheduler(Scheduler):
    """Ends this process if another rank dies while this one waits for it."""

    def step(self) -> Iterator[tuple[Request, Response | Exception]]:
        outputs = super().step()
        while True:
            with watchdog().waiting():
                output = next(outputs, None)
            if output is None:
                return
            yield output

    def close(self) -> None:
        with watchdog().waiting():
            super().close()
            # A pass may still be running. It must not outlive a rank, or mix with later messages.
            mx.synchronize()
            mx.synchronize(mx.default_stream(mx.cpu))


def in_lockstep(
    group: mx.distributed.Group,
    target: Target,
    tokenizer: Any,
    read_call: Callable[[], tuple[list[int], Options]],
) -> tuple[Scheduler, Request]:
    """The scheduler and the request for a model that is split. Every rank must call it.

    `read_call` checks the caller's arguments. What one rank refuses, all do.
    """
    ranks = Ranks(group)
    controller = _SharedController(target, ranks)
    with ranks.together(_DIFFERENT_REQUESTS) as notes:
        prompt, options = read_call()
        if options.prefix_cache is not None:  # each rank's would forget at its own times
            raise MTPError(_NO_PREFIX_CACHE)
        own = options if ranks.first else replace(options, depth=0)
        request = Request(target, tokenizer, prompt, own, broadcast=controller.broadcast)
        shared = [getattr(options, name) for name in _SHARED]
        limits = request.reply.max_tokens, request.offset, options.prompt_cache is None
        notes.same = prompt, shared, limits, request.sampler.stateful, sorted(request.reply.end_ids)
        notes.told = request.stats.mtp_off, [*request.drafters], sorted(request.layers)
    request.stats.mtp_off, names, layers = notes.told
    request.drafters = {name: request.drafters.get(name) or _Listener(name) for name in names}
    for drafter in request.drafters.values():
        _share_drafts(drafter, ranks)
    controller.listening = bool(names)
    request.layers = set(layers)  # only rank 0 reads them, but computing them takes every rank
    return _WatchedScheduler(target, controller=controller), request
