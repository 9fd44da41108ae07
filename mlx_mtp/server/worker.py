"""One thread runs the model, for several requests at once, behind a bounded queue."""

import asyncio
import logging
import time
from collections import deque
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, suppress
from queue import Empty, SimpleQueue
from threading import Thread
from typing import TypeVar

import mlx.core as mx

from ..api import device_stream
from ..engine import Request, Response
from ..errors import first_line
from ..loading.tuning import resume_check
from .failures import STOPPING, Failure, as_failure
from .output import Output, OutputProcessor
from .planner import Plan, Planner

log = logging.getLogger(__name__)

IDLE_SECONDS = 2  # an agent's next request tends to come sooner
ARRIVALS_PER_STEP = 8  # each costs time by its prompt, during which the streams stall
Result = TypeVar("Result")


class Job:
    """Carries a request's outputs to the event loop, which is woken only when it asks to be."""

    def __init__(self) -> None:
        self._loop, self._woken = asyncio.get_running_loop(), asyncio.Event()
        self._outputs: deque[Output] = deque()
        self._eager = False
        self.failure: Failure | None = None
        self.choices = 1  # those that have yet to end
        self.ended = False

    def put(self, output: Output) -> None:
        self._outputs.append(output)
        self.choices -= output.ending is not None
        self.ended = self.ended or not self.choices
        if self._eager or self.ended:
            self._eager = False
            self._loop.call_soon_threadsafe(self._woken.set)

    def fail(self, failure: Failure) -> None:
        """From either thread. The model's thread drops the request before its next step."""
        if not self.ended:
            self.failure, self.ended = failure, True
            self._loop.call_soon_threadsafe(self._woken.set)

    async def wait(self, seconds: float | None, for_output: bool = False) -> None:
        """Until the end, or for so long, or until there is an output."""
        self._woken.clear()
        self._eager = for_output
        if not (self.ended or (for_output and self._outputs)):
            with suppress(TimeoutError):
                async with asyncio.timeout(seconds):
                    await self._woken.wait()
        self._eager = False

    def take(self) -> list[Output]:
        if self.failure:
            raise self.failure
        return [self._outputs.popleft() for _ in range(len(self._outputs))]


class Worker:
    def __init__(self, planner: Planner, parallel: int, max_queue: int) -> None:
        self.planner, self.parallel, self._max_queue = planner, parallel, max_queue
        # Planning has a thread too, so that a refusal waits for no generation and blocks no stream.
        self._planning = ThreadPoolExecutor(1, "planning")
        self._model = _ModelThread(planner, parallel)
        self._jobs: set[Job] = set()
        self._stopping = False
        self._model.start()

    @contextmanager
    def job(self) -> Iterator[Job]:
        """A place in the queue. Leaving it stops the generation."""
        if self._stopping:
            raise Failure(*STOPPING)
        if sum(not job.ended for job in self._jobs) >= self.parallel + self._max_queue:
            message = f"{self._max_queue} requests are waiting; try again, or raise --max-queue"
            raise Failure(429, message, "queue_full")
        self._jobs.add(job := Job())
        try:
            yield job
        finally:
            self._jobs.remove(job)
            job.fail(Failure(499, "the client left"))

    async def prepare(self, work: Callable[[], Result]) -> Result:
        """Runs parsing, rendering or tokenising on the planning thread."""
        return await asyncio.wrap_future(self._planning.submit(work))

    def start(self, job: Job, plans: list[Plan]) -> None:
        job.choices = len(plans)
        for plan in plans:
            self._model.arrivals.put((job, plan))

    def stop(self) -> None:
        self._stopping = True
        for job in self._jobs:
            job.fail(Failure(*STOPPING))

    def join(self) -> None:
        self._planning.shutdown()
        self._model.arrivals.put(None)
        self._model.join()


class _ModelThread(Thread):
    """Steps the scheduler. Between steps it takes arrivals in, and drops the jobs that ended."""

    def __init__(self, planner: Planner, parallel: int) -> None:
        super().__init__(name="model")
        self.arrivals: SimpleQueue[tuple[Job, Plan] | None] = SimpleQueue()  # None ends it
        self._planner, self._scheduler = planner, planner.engine.scheduler(parallel)
        self._jobs: dict[Request, tuple[Job, OutputProcessor]] = {}

    def run(self) -> None:
        try:
            with mx.stream(device_stream()):
                while self._take(self._wait()) and self._run_until_idle():
                    mx.clear_cache()
        finally:
            self._scheduler.close()
            self._jobs.clear()
            mx.clear_streams()  # or the interpreter's exit may abort in their destructors

    def _wait(self) -> tuple[Job, Plan] | None:
        """The next arrival. If none comes soon, the kernels' check goes on until one does."""
        with suppress(Empty):
            return self.arrivals.get(timeout=IDLE_SECONDS)
        try:
            resume_check(self._planner.engine.model, lambda: not self.arrivals.empty())
        except Exception as error:  # the server works without the kernels that are left
            log.warning("The check of the kernels stopped: %s.", first_line(error))
        return self.arrivals.get()

    def _run_until_idle(self) -> bool:
        """Returns False if it is told to end."""
        while True:
            for _ in range(min(self.arrivals.qsize(), ARRIVALS_PER_STEP)):
                if not self._take(self.arrivals.get()):
                    return False
            for request, (job, processor) in list(self._jobs.items()):
                if job.ended:
                    self._drop(request, job, processor)
            if not self._jobs:
                self._scheduler.close()
                return True
            for request, response in self._scheduler.step():
                self._hand_over(request, response)

    def _take(self, arrival: tuple[Job, Plan] | None) -> bool:
        if arrival:  # one that has ended already is dropped, and logged, before the next step
            job, plan = arrival
            try:
                request = self._planner.engine.request(plan.prompt, plan.keywords)
                self._jobs[request] = job, OutputProcessor(self._planner, plan)
                self._scheduler.add(request)
            except Exception as error:
                job.fail(as_failure(error))
        return arrival is not None

    def _hand_over(self, request: Request, response: Response | Exception) -> None:
        if request not in self._jobs:
            return
        job, processor = self._jobs[request]
        with request.isolated():
            if isinstance(response, Response):
                if (output := processor.process(response)).ending:
                    request.close()  # first, so that the client's next turn finds its prefix
                    del self._jobs[request]
                job.put(output)
        if request.error:
            job.fail(as_failure(request.error))

    def _drop(self, request: Request, job: Job, processor: OutputProcessor) -> None:
        del self._jobs[request]
        if not request.error:
            said = f"{processor.plan.model}: cancelled after {request.generated} tokens"
            log.info("%s %s", time.strftime("%X"), said)
        with request.isolated():
            request.close()
