"""Continuous batching: requests join and leave between steps."""

import math
import time
from collections import deque
from collections.abc import Iterable, Iterator
from itertools import chain, islice
from operator import attrgetter

from mlx_lm.generate import BatchStats

from ..cache import MIN_HIT, shared_length
from ..models import Target
from .memory import MemoryBudget
from .request import Request
from .speculator import Speculator
from .stats import Response
from .step import step

ADMISSION_LOOKAHEAD = 512  # tokens of each reply that must fit before another request joins
FIRST_CHUNK, MIN_CHUNK = 64, 8  # tokens of prefill in a step, before any is timed and at least
ATTENTION_SCALE = 4096  # a context at which attention is taken to cost what the weights do
OLDEST_FIRST_EVERY = 4  # steps; otherwise a stream of short prompts could starve a long one


class Scheduler:
    """Runs up to `max_requests` at once, in the order of their arrival.

    With `step_seconds`, prefill is cut into chunks that take about so long, which is the longest
    that a running stream stalls or a hang-up goes unheard. With `memory`, a request waits until it
    fits, and the newest is preempted if the running ones outgrow the budget.
    """

    def __init__(
        self,
        target: Target,
        max_requests: int = 1,
        *,
        max_prefills: int | None = None,
        step_seconds: float | None = None,
        memory: MemoryBudget | None = None,
        speculator: Speculator | None = None,
        stats: BatchStats | None = None,
    ) -> None:
        self.target, self._speculator = target, speculator or Speculator(target)
        self._max_requests, self._max_prefills = max_requests, max_prefills
        self._step_seconds, self._memory = step_seconds, memory
        self._prefill_budget = math.inf if step_seconds is None else FIRST_CHUNK
        self._stats = stats or BatchStats()
        self.waiting: deque[Request] = deque()
        self.running: list[Request] = []
        self._unmade: Iterator[Request] = iter(())
        self._steps = 0
        self._awaited: dict[Request, int] = {}  # where a prefill must halt for a waiting request

    @property
    def busy(self) -> bool:
        return not all(map(attrgetter("finished"), chain(self.running, self.waiting)))

    def add(self, request: Request) -> None:
        """To take it out again, close it."""
        if not self.busy:
            self._speculator.controller.restart()
        self.waiting.append(request)

    def add_lazily(self, requests: Iterable[Request]) -> None:
        """Take each only when its turn is near, so that a long list costs no more than a batch."""
        self._unmade = chain(self._unmade, requests)
        self._top_up()

    def step(self) -> Iterator[tuple[Request, Response | Exception]]:
        """Run one pass. Yields each token's response, and the error of any request that failed."""
        self._admit()
        self._top_up()
        for request in self.running:
            with request.isolated():
                request.follow_model()
        batch, work = self._next_batch()
        if not batch:
            time.sleep(0.002)  # all wait for another thread, which reads the disk or an image
        began = time.perf_counter()
        try:
            for output in step(self.target, self._speculator, batch) if batch else ():
                handed_over = time.perf_counter()
                yield output
                self._speculator.pause(time.perf_counter() - handed_over)
        except Exception as error:  # of the pass itself, which is every member's
            for request in batch:
                if not request.finished:
                    request.fail(error)
        self._fit_prefill_budget(work, seconds := time.perf_counter() - began)
        if work:
            self._stats.prompt_time += seconds
        elif batch:
            self._stats.decode_time += seconds
            self._stats.generation_steps += 1
        failed = [(request, request.error) for request in self.running if request.error]
        self.running = [request for request in self.running if not request.finished]
        yield from failed

    def close(self) -> None:
        """End every request at the last token that it handed over."""
        requests = [*self.running, *self.waiting]
        self.running, self.waiting, self._unmade, self._awaited = [], deque(), iter(()), {}
        self._speculator.release()
        for request in requests:
            request.close()

    def _top_up(self) -> None:
        self.waiting += islice(self._unmade, max(0, self._max_requests - len(self.waiting)))

    def _admit(self) -> None:
        memory = self._memory
        self.running = [request for request in self.running if not request.finished]
        while memory and len(self.running) > 1 and not memory.holds(self.running):
            newest = self.running[-1]
            with newest.isolated():
                newest.preempt()
            if newest.finished:
                break
            self.waiting.appendleft(self.running.pop())
        self._awaited.clear()
        fetching: list[Request] = []  # those whose prefix is being read from the disk
        for request in list(self.waiting):
            if len(self.running) >= self._max_requests:
                break
            if request.finished:
                self.waiting.remove(request)
                continue
            joined = [*self.running, *fetching, request]
            if memory and len(joined) > 1 and not memory.holds(joined, ADMISSION_LOOKAHEAD):
                break
            leader, shared = self._leader(request)
            if leader and leader.context.position < shared and leader.context.prefill_left:
                self._awaited[leader] = min(shared, self._awaited.get(leader, shared))
                continue
            if request.context.tracker and not request.context.tracker.fetch():
                fetching.append(request)
                continue
            self.waiting.remove(request)
            self.running.append(request)
            self._speculator.add(request)
            with request.isolated():
                request.start([leader.context.prefix()] if leader else [])
        if memory:  # only now, or the very prefix that a request needs might go
            memory.make_way([*self.running, *fetching])

    def _leader(self, request: Request) -> tuple[Request | None, int]:
        """The running request that spares this one the most prefill, and the tokens they share."""
        own = request.context.tracker
        if own is None:
            return None, 0
        shares = {
            other: shared_length(own.prompt[:-1], theirs.prompt[:-1])
            for other in self.running
            if (theirs := other.context.tracker) and not other.finished
            if theirs.store is own.store and theirs.kind == own.kind
        }
        leader = max(shares, key=shares.__getitem__, default=None)
        if leader is None or shares[leader] < own.store.find(own.kind, own.prompt).length + MIN_HIT:
            return None, 0
        return leader, shares[leader]

    def _next_batch(self) -> tuple[list[Request], float]:
        """The next pass's requests, and its prefill work. Short prompts go before long ones."""
        live = [request for request in self.running if not request.finished]
        for request in live:
            request.chunk = 0
        batch = [request for request in live if not request.context.prefill_left]
        prefilling = [request for request in live if request.context.prefill_left]
        self._steps += 1
        if self._steps % OLDEST_FIRST_EVERY:
            prefilling.sort(key=lambda request: request.context.prefill_left)
        tokens, work = 0, 0.0
        for request in prefilling[: self._max_prefills]:
            position = request.context.position
            weight = 1 + position / ATTENTION_SCALE
            affordable = (self._prefill_budget - work) / weight
            limit = min(
                affordable if tokens else max(MIN_CHUNK, affordable),
                request.options.prefill_step_size - tokens,
                self._awaited.get(request, math.inf) - position,
            )
            if limit >= 1:
                with request.isolated():
                    request.chunk = request.context.next_chunk(int(limit))
                    tokens, work = tokens + request.chunk, work + request.chunk * weight
                    batch += [request] * bool(request.chunk)
        return batch, work

    def _fit_prefill_budget(self, work: float, seconds: float) -> None:
        """A short chunk's time is mostly that of any pass, so it can only raise the budget."""
        if self._step_seconds is None or not work:
            return
        fitting = min(4 * work, work * self._step_seconds / max(seconds, 1e-9))
        if seconds > self._step_seconds or fitting > self._prefill_budget:
            self._prefill_budget = fitting
