"""One thread runs the models, for several requests at once, behind a bounded queue."""

import asyncio
import logging
import time
from collections import defaultdict, deque
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from queue import Empty, SimpleQueue
from threading import Thread
from typing import NamedTuple, TypeVar

import mlx.core as mx

from ..api import device_stream
from ..background import clear_cache, computing, in_background
from ..engine import Request, Response, Stats
from ..errors import first_line
from ..loading.tuning import resume_check
from ..machine import memory_bytes, release_memory
from .failures import STOPPING, Failure, as_failure
from .job import Job
from .metrics import Metrics
from .output import OutputProcessor
from .planner import Plan
from .pool import Model, ModelPool

log = logging.getLogger(__name__)

IDLE_SECONDS = 2  # an agent's next request tends to come sooner
POLL_SECONDS = 0.02  # between looks at a load, or at memory that another model holds
INTAKE_SECONDS = 0.1  # between two steps, for turning waiting prompts into requests
PLANNERS = 8  # requests that are parsed, rendered and tokenised at once
QUEUE_SHARE = 1 / 8  # of the machine's memory, for the requests that are open
CHOICE_BYTES, BODY_COPIES, TOKEN_BYTES = 2**15, 6, 40  # what such a request holds, roughly
Result = TypeVar("Result")


class Arrival(NamedTuple):
    job: Job
    model: Model
    plans: deque[Plan]  # those that have yet to begin


class Generation(NamedTuple):
    job: Job
    model: Model
    processor: OutputProcessor


class Worker:
    """The event loop's side."""

    def __init__(self, pool: ModelPool, max_queue: int | None) -> None:
        self.pool, self.metrics, self._max_queue = pool, Metrics(pool.names), max_queue
        self._planners = asyncio.Semaphore(PLANNERS)
        self._thread = _ModelThread(pool, self.metrics)
        self._jobs: set[Job] = set()
        self._stopping = False
        self._thread.start()

    @property
    def generations(self) -> dict[Request, Generation]:
        return self._thread.generations.copy()

    @property
    def backlog(self) -> list[Arrival]:
        return self._thread.backlog.copy()

    @contextmanager
    def job(self, body_bytes: int, generates: bool) -> Iterator[Job]:
        """A place in the queue. Leaving it stops the generation."""
        if self._stopping:
            raise Failure(*STOPPING)
        job = Job(CHOICE_BYTES + BODY_COPIES * body_bytes, generates)
        self._require_room(job)
        self._jobs.add(job)
        try:
            yield job
        finally:
            self._jobs.remove(job)
            job.close()

    def _require_room(self, job: Job) -> None:
        others = [other for other in self._jobs if other is not job and not other.ended]
        if others and sum(each.size for each in (job, *others)) > QUEUE_SHARE * memory_bytes():
            message = f"{len(others):,} requests fill the queue's memory; try again"
            raise Failure(429, message, "queue_full")
        waiting = sum(other.generates for other in others) - self.pool.parallel
        if job.generates and self._max_queue is not None and waiting >= self._max_queue:
            message = f"{self._max_queue} requests are waiting; try again, or raise --max-queue"
            raise Failure(429, message, "queue_full")

    async def plan(self, work: Callable[[], Result]) -> Result:
        """Run parsing, rendering or tokenising on a thread, so that no other request waits."""

        def release(done: asyncio.Future[Result]) -> None:
            done.exception()  # or asyncio would log that of a request whose client has left
            self._planners.release()

        await self._planners.acquire()
        (future := asyncio.wrap_future(in_background(work))).add_done_callback(release)
        return await asyncio.shield(future)

    async def acquire(self, job: Job, name: str | None) -> Model:
        """The model of that name, which stays loaded until the job ends."""
        model, _ = self.pool.find(name)
        if not self.pool.claim(model, job):
            self._thread.wake()
        await job.granted()
        return model

    def start(self, job: Job, model: Model, plans: list[Plan]) -> None:
        prompts = {id(plan.prompt): len(plan.prompt.ids) for plan in plans}
        job.choices = len(plans)
        job.size += CHOICE_BYTES * len(plans) + TOKEN_BYTES * sum(prompts.values())
        self._thread.arrivals.put(Arrival(job, model, deque(plans)))

    def stop(self) -> None:
        self._stopping = True
        for job in self._jobs:
            job.fail(Failure(*STOPPING))

    def join(self) -> None:
        self._thread.stop()
        self._thread.join()


class _ModelThread(Thread):
    """Steps each busy model in turn. Between steps it takes arrivals in, and drops ended jobs."""

    def __init__(self, pool: ModelPool, metrics: Metrics) -> None:
        super().__init__(name="model")
        self.arrivals: SimpleQueue[Arrival | None] = SimpleQueue()
        self.backlog: list[Arrival] = []  # the oldest first
        self.generations: dict[Request, Generation] = {}
        self._pool, self._metrics, self._stopping = pool, metrics, False

    def wake(self) -> None:
        self.arrivals.put(None)

    def stop(self) -> None:
        self._stopping = True
        self.wake()

    def run(self) -> None:
        try:
            with mx.stream(device_stream()):
                while not self._stopping:
                    self._wait()
                    try:
                        self._run_until_idle()
                    except Exception as error:  # or the server would never answer again
                        self._fail_all(as_failure(error))
                    clear_cache()
        finally:
            for _, loaded in self._pool.loaded():
                loaded.scheduler.close()
            self.generations.clear()
            mx.clear_streams()  # or the interpreter's exit may abort in their destructors

    def _wait(self) -> None:
        """For an arrival. If none comes soon, the kernels' check goes on until one does."""
        with suppress(Empty):
            return self._queue(self.arrivals.get(timeout=IDLE_SECONDS))
        release_memory()
        self._resume_checks()
        return self._queue(self.arrivals.get())

    def _resume_checks(self) -> None:
        try:
            for _, loaded in self._pool.loaded():
                resume_check(loaded.engine.model, lambda: not self.arrivals.empty())
        except Exception as error:  # the server works without the kernels that are left
            log.warning("The check of the kernels stopped: %s.", first_line(error))

    def _run_until_idle(self) -> None:
        while not self._stopping:
            for _ in range(self.arrivals.qsize()):
                self._queue(self.arrivals.get())
            self._drop_ended()
            self._begin_next()
            self._pool.serve_claims()
            if not (self.generations or self.backlog or self._pool.busy):
                return
            if not self._step():
                time.sleep(POLL_SECONDS)

    def _fail_all(self, failure: Failure) -> None:
        jobs = [each.job for each in self.generations.values()] + [e.job for e in self.backlog]
        for job in jobs + [job for _, job in [*self._pool.claims]]:
            job.fail(failure)
        self.wake()

    def _step(self) -> bool:
        """Returns whether any model could run."""
        busy = [*dict.fromkeys(each.model for each in self.generations.values())]
        ran = sum(map(self._step_model, busy))
        self._pool.step_waits = ran < len(busy)
        # Each needs the memory of another's weights.
        if len(busy) > 1 and not (ran or self._pool.loading):
            message = f"there is no memory for this beside {busy[0].name}'s request; try again"
            for job in busy[-1].jobs:
                job.fail(Failure(503, message))
        return ran > 0

    def _step_model(self, model: Model) -> bool:
        if not self._pool.make_way(model):
            return False
        with computing():
            for request, response in model.require().scheduler.step():
                self._hand_over(request, response)
        model.last_used = time.monotonic()
        return True

    def _queue(self, arrival: Arrival | None) -> None:
        if arrival:
            self.backlog.append(arrival)

    def _begin_next(self) -> None:
        """A model runs `parallel` jobs. Their further choices take the places that are left."""
        deadline, parallel = time.monotonic() + INTAKE_SECONDS, self._pool.parallel
        running = defaultdict[Model, list[Job]](list)
        for each in self.generations.values():
            running[each.model].append(each.job)
        for job, model, plans in self.backlog:
            jobs = running[model]
            while plans and len(jobs if job in jobs else set(jobs)) < parallel:
                if job.ended or time.monotonic() > deadline:
                    break
                self._begin(job, model, plans.popleft())
                jobs.append(job)
        self.backlog = [arrival for arrival in self.backlog if arrival.plans]

    def _begin(self, job: Job, model: Model, plan: Plan) -> None:
        try:
            loaded, images = model.require(), plan.prompt.images
            processor = OutputProcessor(loaded.planner, plan)
            own = {
                "prompt_progress_callback": processor.prefill_callback(job.put),
                "prompt_logits_callback": processor.score if processor.scores_prompt else None,
                "images": images and images.copy(),
            }
            request = loaded.engine.request(plan.prompt, plan.keywords | own)
            request.reply.end_ids |= set(plan.end_ids)
            self.generations[request] = Generation(job, model, processor)
            loaded.scheduler.add(request)
        except Exception as error:
            job.fail(as_failure(error))

    def _hand_over(self, request: Request, response: Response | Exception) -> None:
        if request not in self.generations:
            return
        job, _, processor = self.generations[request]
        with request.isolated():
            if isinstance(response, Response):
                self._metrics.count_token(processor.plan.model, response, job.arrived)
                if (output := processor.process(response)).ending:
                    request.close()  # first, so that the client's next turn finds its prefix
                    self._forget(request, output.ending.reason)
                job.put(output)
        if request.error:
            job.fail(as_failure(request.error))

    def _drop_ended(self) -> None:
        for request, (job, _, processor) in list(self.generations.items()):
            if job.ended:
                if not request.error:
                    _log_cancelled(processor.plan, request.reply.sent)
                with request.isolated():
                    request.close()
                self._forget(request, "error" if request.error else "cancelled")
        for job, _, plans in self.backlog:
            while job.ended and plans:
                _log_cancelled(plan := plans.popleft(), 0)
                self._metrics.count_request(plan.model, Stats(""), "cancelled")
        for _, loaded in self._pool.loaded():
            if not loaded.scheduler.busy:
                loaded.scheduler.close()

    def _forget(self, request: Request, outcome: str) -> None:
        name = self.generations.pop(request).processor.plan.model
        self._metrics.count_request(name, request.stats, outcome)


def _log_cancelled(plan: Plan, tokens: int) -> None:
    log.info("%s %s: cancelled after %d tokens", time.strftime("%X"), plan.model, tokens)
