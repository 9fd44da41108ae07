"""One thread runs the models, for several requests at once, behind a bounded queue."""

import asyncio
import logging
import time
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, suppress
from queue import Empty, SimpleQueue
from threading import Thread
from typing import NamedTuple, TypeVar

import mlx.core as mx

from ..api import device_stream
from ..engine import Request, Response
from ..errors import first_line
from ..loading.tuning import resume_check
from .failures import STOPPING, Failure, as_failure
from .job import Job
from .metrics import Metrics
from .output import OutputProcessor
from .planner import Plan
from .pool import Model, ModelPool

log = logging.getLogger(__name__)

IDLE_SECONDS = 2  # an agent's next request tends to come sooner
POLL_SECONDS = 0.02  # between looks at a download, or at memory that another model holds
ARRIVALS_PER_STEP = 8  # each costs time by its prompt, during which the streams stall
Result = TypeVar("Result")


class Generation(NamedTuple):
    job: Job
    model: Model
    processor: OutputProcessor


class Worker:
    """The event loop's side."""

    def __init__(self, pool: ModelPool, max_queue: int) -> None:
        self.pool, self.metrics, self._max_queue = pool, Metrics(pool.names), max_queue
        # Planning has a thread too, so that a refusal waits for no generation and blocks no stream.
        self._planning = ThreadPoolExecutor(1, "planning")
        self._thread = _ModelThread(pool, self.metrics)
        self._jobs: dict[Job, bool] = {}  # whether each has a place in the queue
        self._stopping = False
        self._thread.start()

    @property
    def generations(self) -> dict[Request, Generation]:
        return self._thread.generations.copy()

    @contextmanager
    def job(self, generates: bool = True) -> Iterator[Job]:
        """One that `generates` takes a place in the queue. Leaving it stops the generation."""
        if self._stopping:
            raise Failure(*STOPPING)
        places = sum(queued and not job.ended for job, queued in self._jobs.items())
        if generates and places >= self.pool.parallel + self._max_queue:
            message = f"{self._max_queue} requests are waiting; try again, or raise --max-queue"
            raise Failure(429, message, "queue_full")
        self._jobs[job := Job()] = generates
        try:
            yield job
        finally:
            del self._jobs[job]
            job.fail(Failure(499, "the client left"))

    async def prepare(self, job: Job, work: Callable[[], Result]) -> Result:
        """Runs parsing, rendering or tokenising on the planning thread."""

        def unless_failed() -> Result:
            if job.failure:
                raise job.failure
            return work()

        return await asyncio.wrap_future(self._planning.submit(unless_failed))

    async def acquire(self, job: Job, name: str | None) -> Model:
        """The model of that name, which stays loaded until the job ends."""
        model, _ = self.pool.find(name)
        if not self.pool.claim(model, job):
            self._thread.wake()
        await job.granted()
        return model

    def start(self, job: Job, model: Model, plans: list[Plan]) -> None:
        job.choices = len(plans)
        for plan in plans:
            self._thread.arrivals.put((job, model, plan))

    def stop(self) -> None:
        self._stopping = True
        for job in self._jobs:
            job.fail(Failure(*STOPPING))

    def join(self) -> None:
        self._planning.shutdown()
        self._thread.stop()
        self._thread.join()


class _ModelThread(Thread):
    """Steps each busy model in turn. Between steps it takes arrivals in, and drops ended jobs."""

    def __init__(self, pool: ModelPool, metrics: Metrics) -> None:
        super().__init__(name="model")
        self.arrivals: SimpleQueue[tuple[Job, Model, Plan] | None] = SimpleQueue()
        self.generations: dict[Request, Generation] = {}  # the oldest first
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
                    self._run_until_idle()
                    mx.clear_cache()
        finally:
            for _, loaded in self._pool.loaded():
                loaded.scheduler.close()
            self.generations.clear()
            mx.clear_streams()  # or the interpreter's exit may abort in their destructors

    def _wait(self) -> None:
        """For an arrival. If none comes soon, the kernels' check goes on until one does."""
        with suppress(Empty):
            return self._take(self.arrivals.get(timeout=IDLE_SECONDS))
        self._resume_checks()
        return self._take(self.arrivals.get())

    def _resume_checks(self) -> None:
        try:
            for _, loaded in self._pool.loaded():
                resume_check(loaded.engine.model, lambda: not self.arrivals.empty())
        except Exception as error:  # the server works without the kernels that are left
            log.warning("The check of the kernels stopped: %s.", first_line(error))

    def _run_until_idle(self) -> None:
        while not self._stopping:
            for _ in range(min(self.arrivals.qsize(), ARRIVALS_PER_STEP)):
                self._take(self.arrivals.get())
            self._drop_ended()
            self._pool.serve_claims()
            if not (self.generations or self._pool.claims):
                return
            if not self._step():
                time.sleep(POLL_SECONDS)

    def _step(self) -> bool:
        """Returns whether any model could run."""
        busy = [*dict.fromkeys(each.model for each in self.generations.values())]
        ran = sum(map(self._step_model, busy))
        self._pool.step_waits = ran < len(busy)
        if len(busy) > 1 and not ran:  # each needs the memory of another's weights
            message = f"there is no memory for this beside {busy[0].name}'s request; try again"
            for job in busy[-1].jobs:
                job.fail(Failure(503, message))
        return ran > 0

    def _step_model(self, model: Model) -> bool:
        if not self._pool.make_way(model):
            return False
        for request, response in model.require().scheduler.step():
            self._hand_over(request, response)
        model.last_used = time.monotonic()
        return True

    def _take(self, arrival: tuple[Job, Model, Plan] | None) -> None:
        if arrival:  # one that has ended already is dropped, and logged, before the next step
            job, model, plan = arrival
            try:
                loaded = model.require()
                processor = OutputProcessor(loaded.planner, plan)
                own = {"prompt_progress_callback": processor.prefill_callback(job.put)}
                request = loaded.engine.request(plan.prompt, plan.keywords | own)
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
                    said = f"{processor.plan.model}: cancelled after {request.generated} tokens"
                    log.info("%s %s", time.strftime("%X"), said)
                with request.isolated():
                    request.close()
                self._forget(request, "error" if request.error else "cancelled")
        for _, loaded in self._pool.loaded():
            if not loaded.scheduler.busy:
                loaded.scheduler.close()

    def _forget(self, request: Request, outcome: str) -> None:
        name = self.generations.pop(request).processor.plan.model
        self._metrics.count_request(name, request.recorder.stats, outcome)
