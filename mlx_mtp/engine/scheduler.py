"""Continuous batching: requests join and leave between steps, and host and device overlap."""

import math
import time
from collections import deque
from collections.abc import Iterable, Iterator
from contextlib import ExitStack
from itertools import chain, islice
from operator import attrgetter
from traceback import clear_frames

from mlx_lm.generate import BatchStats

from ..cache import MIN_HIT, shared_length
from ..models import Target
from .controller import Choice, Controller
from .memory import MemoryBudget
from .prefill import Prefill
from .request import Request
from .stats import Response
from .step import step

ADMISSION_LOOKAHEAD = 512  # tokens of each reply that must fit before another request joins
PREFILL_SECONDS = 0.5  # between two steps
TILE, FIRST_CHUNK = 64, 512  # tokens: a GPU multiplies whole tiles of rows
SHARED_CHUNK = 256  # tokens; a prompt that shares a larger one would wait too long for its reply
OLDEST_FIRST_EVERY = 4  # steps; otherwise a stream of short prompts could starve a long one

Outputs = Iterator[tuple[Request, Response | Exception]]


class Scheduler:
    """Runs up to `max_requests` at once, in the order of their arrival.

    If it is `interactive`, the running requests go on decoding while a chunk of a prompt is read.
    With `memory`, a request waits until it fits, and the newest is preempted if the running ones
    outgrow the budget.
    """

    def __init__(
        self,
        target: Target,
        max_requests: int = 1,
        *,
        max_prefills: int | None = None,
        interactive: bool = False,
        memory: MemoryBudget | None = None,
        controller: Controller | None = None,
        stats: BatchStats | None = None,
    ) -> None:
        self.target, self._controller = target, controller or Controller(target)
        self._max_requests, self._max_prefills = max_requests, max_prefills
        self._interactive, self._memory = interactive, memory
        self._max_chunk = FIRST_CHUNK if interactive else math.inf
        self._stats = stats or BatchStats()
        self.waiting: deque[Request] = deque()
        self.running: list[Request] = []
        self._unmade: Iterator[Request] = iter(())
        self._prefills: dict[Request, Prefill] = {}  # the chunks that are partly read
        self._awaited: dict[Request, int] = {}  # where a prefill must halt for a waiting request
        self._steps = 0
        # The last cycle's batch and end, if nothing but the consumer has taken time since.
        self._last_cycle: tuple[list[Request], float] | None = None
        self._pause = 0.0

    @property
    def busy(self) -> bool:
        return not all(map(attrgetter("finished"), chain(self.running, self.waiting)))

    def add(self, request: Request) -> None:
        """To take it out again, close it."""
        self.waiting.append(request)

    def add_lazily(self, requests: Iterable[Request]) -> None:
        """Take each only when its turn is near, so that a long list costs no more than a batch."""
        self._unmade = chain(self._unmade, requests)
        self._top_up()

    def step(self) -> Outputs:
        """Read some of a prompt, and run one cycle. Yields the responses, and any errors."""
        self._admit()
        self._top_up()
        members, began = [*self.running], time.perf_counter()
        if prefilled := self._prefill():
            self._last_cycle = None
            self._stats.prompt_time += time.perf_counter() - began
        for request in self._decoding:
            with request.isolated():
                request.follow_model()
        batch = self._decoding
        if batch and (self._interactive or not self._prefills):
            yield from self._decode(batch)
        elif not prefilled:
            time.sleep(0.002)  # all wait for another thread, which reads the disk or an image
        self.running = self._live
        if not self.running:
            self._forget_batch()
        yield from ((request, request.error) for request in members if request.error)

    def close(self) -> None:
        """End every request at the last token that it handed over."""
        requests = [*self.running, *self.waiting]
        self.running, self.waiting, self._unmade, self._awaited = [], deque(), iter(()), {}
        self._forget_batch()
        with ExitStack() as closing:  # all of them, even if one raises
            for request in reversed(requests):
                closing.callback(request.close)

    @property
    def _live(self) -> list[Request]:
        return [request for request in self.running if not request.finished]

    @property
    def _decoding(self) -> list[Request]:
        halted = self._prefills.keys() | self._awaited.keys()
        return [
            request for request in self._live if not (request.prefill_left or request in halted)
        ]

    def _forget_batch(self) -> None:
        self._prefills, self._last_cycle = {}, None
        self._controller.release()

    def _fail(self, requests: Iterable[Request], error: Exception) -> None:
        """An error of a pass itself is every member's."""
        if self._memory:  # the pass's arrays count as free now, so the traceback must not hold them
            clear_frames(error.__traceback__)
        for request in requests:
            request.fail(error)

    def _decode(self, batch: list[Request]) -> Outputs:
        """One cycle. A plain one leaves its tokens in flight, and sends those of the one before.

        So the device always has a pass queued while the host works, as in mlx-lm.
        """
        timed, began = False, (entered := time.perf_counter())
        if self._last_cycle and self._last_cycle[0] == batch:
            timed, began = True, self._last_cycle[1]
        in_flight = any(request.reply.in_flight for request in batch)
        try:
            choices = self._controller.choose(batch)
            if in_flight and _drafts(choices):  # which have to follow known tokens
                if any(request.reply.in_flight for request in batch):
                    for request in batch:
                        request.reply.wait()
                    choices = self._controller.choose(batch)
                # The last pass's time is no part of this cycle's.
                began, self._pause, in_flight = time.perf_counter(), 0.0, False
            outcomes = step(self.target, batch, choices)
            responses = [request.responses(overlap=not _drafts(choices)) for request in batch]
            # A plain cycle takes a pass's time only if one was running at its start and at its end.
            timed &= _drafts(choices) or (in_flight and any(r.reply.in_flight for r in batch))
        except Exception as error:
            self._fail(batch, error)
            return
        self._last_cycle = batch, (ended := time.perf_counter())
        self._controller.observe(choices, outcomes, ended - began if timed else None, self._pause)
        self._stats.decode_time += ended - entered
        self._stats.generation_steps += 1
        for request in batch:
            if request.cycle:
                request.cycle.ms = 1000 * (ended - began - self._pause * (began < entered))
        self._pause = 0.0
        for request, own in zip(batch, responses, strict=True):
            with request.isolated():
                for response in own:
                    sent = time.perf_counter()
                    yield request, response
                    self._pause += time.perf_counter() - sent

    def _prefill(self) -> bool:
        """Go on with one chunk, if there is any to read. Short prompts go before long ones."""
        self._prefills = {r: own for r, own in self._prefills.items() if r in own.requests}
        readers = [r for r in self._live if r.prefill_left or r in self._prefills]
        self._steps += 1
        if self._steps % OLDEST_FIRST_EVERY and (self._interactive or not self._prefills):
            readers.sort(key=attrgetter("prefill_left"))
        elif not self._interactive:
            readers.sort(key=lambda request: request not in self._prefills)
        chunks: dict[Request, int] = {}
        for request in readers:
            if request not in self._prefills:
                self._add_chunk(request, chunks)
            elif not chunks:
                self._advance(self._prefills[request])
                return True
        if chunks:
            self._advance(Prefill(self.target, chunks))
        return bool(chunks)

    def _add_chunk(self, request: Request, chunks: dict[Request, int]) -> None:
        """The first request reads a whole chunk. Others join it if all of their prompt fits."""
        shared = SHARED_CHUNK if self._interactive else request.options.prefill_step_size
        if chunks and sum(chunks.values(), request.prefill_left) > shared:
            return
        limit = min(self._max_chunk, self._awaited.get(request, math.inf) - request.position)
        with request.isolated():
            if limit >= 1 and len(chunks) != self._max_prefills:
                request.follow_model()
                if size := request.next_chunk(int(min(limit, request.prefill_left))):
                    chunks[request] = size

    def _advance(self, prefill: Prefill) -> None:
        requests, done = prefill.requests, True
        try:
            done = prefill.advance(PREFILL_SECONDS)
        except Exception as error:
            self._fail(prefill.requests, error)
        self._prefills = {r: own for r, own in self._prefills.items() if own is not prefill}
        self._prefills |= {} if done else dict.fromkeys(requests, prefill)
        if done and self._interactive and prefill.tokens > TILE:
            # A chunk may be as large as lets one layer take half of the time between two steps.
            fitting = prefill.tokens * PREFILL_SECONDS / 2 / max(prefill.longest_stage, 1e-9)
            self._max_chunk = max(2 * TILE, min(fitting, 2**20) // TILE * TILE)

    def _top_up(self) -> None:
        self.waiting += islice(self._unmade, max(0, self._max_requests - len(self.waiting)))

    def _admit(self) -> None:
        memory = self._memory
        self.running = self._live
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
            if leader and leader.position < shared and leader.prefill_left:
                self._awaited[leader] = min(shared, self._awaited.get(leader, shared))
                continue
            if leader in self._prefills:  # its caches are in mid-pass
                if shared > self._prefills[leader].tokens:
                    continue
                leader = None
            if request.reuse.tracker and not request.reuse.tracker.fetch():
                fetching.append(request)
                continue
            self.waiting.remove(request)
            self.running.append(request)
            with request.isolated():
                request.start([leader.reuse.share(leader)] if leader else [])
        if memory:  # only now, or the very prefix that a request needs might go
            memory.make_way([*self.running, *fetching])

    def _leader(self, request: Request) -> tuple[Request | None, int]:
        """The running request that spares this one the most prefill, and the tokens they share."""
        own = request.reuse.tracker
        if own is None:
            return None, 0
        shares = {
            other: shared_length(own.prompt[:-1], theirs.prompt[:-1])
            for other in self.running
            if (theirs := other.reuse.tracker) and not other.finished
            if theirs.store is own.store and theirs.kind == own.kind
        }
        leader = max(shares, key=shares.__getitem__, default=None)
        if leader is None or shares[leader] < own.store.find(own.kind, own.prompt).length + MIN_HIT:
            return None, 0
        return leader, shares[leader]


def _drafts(choices: Iterable[Choice]) -> bool:
    return any(choice.drafter for choice in choices)
