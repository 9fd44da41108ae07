"""One thread runs the model, for one request at a time, behind a bounded queue."""

import asyncio
import logging
import time
from collections import deque
from collections.abc import Callable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import contextmanager, suppress

from .failures import Failure, as_failure
from .planner import Plan, Planner
from .steps import Step, steps

log = logging.getLogger(__name__)

_STOPPING = 503, "the server is shutting down; try again later"


class _Cancelled(Exception):
    pass


class Job:
    """Carries a request's steps to the event loop, which is woken only when it asks to be."""

    def __init__(self) -> None:
        self._loop, self._woken = asyncio.get_running_loop(), asyncio.Event()
        self._steps: deque[Step] = deque()
        self._eager = False
        self.future: Future[None] | None = None
        self.failure: Failure | None = None
        self.ended = False

    def put(self, step: Step) -> None:
        self._steps.append(step)
        self.ended = self.ended or step.ending is not None
        if self._eager or self.ended:
            self._eager = False
            self._loop.call_soon_threadsafe(self._woken.set)

    def fail(self, failure: Failure) -> None:
        """From either thread. It also stops the generation."""
        if not self.ended:
            self.failure, self.ended = failure, True
            self._loop.call_soon_threadsafe(self._woken.set)
            if self.future:
                self.future.cancel()

    def check(self) -> None:
        if self.failure:
            raise _Cancelled

    async def wait(self, seconds: float | None, for_step: bool = False) -> None:
        """Until the end, or for so long, or until there is a step."""
        self._woken.clear()
        self._eager = for_step
        if not (self.ended or (for_step and self._steps)):
            with suppress(TimeoutError):
                async with asyncio.timeout(seconds):
                    await self._woken.wait()
        self._eager = False

    def take(self) -> list[Step]:
        if self.failure:
            raise self.failure
        return [self._steps.popleft() for _ in range(len(self._steps))]


class Worker:
    def __init__(self, planner: Planner, max_queue: int) -> None:
        self.planner, self._max_queue = planner, max_queue
        # Planning has a thread too, so that a refusal waits for no generation and blocks no stream.
        self._planning = ThreadPoolExecutor(1, "planning")
        self._model = ThreadPoolExecutor(1, "model")
        self._jobs: set[Job] = set()
        self._stopping = False

    @contextmanager
    def job(self) -> Iterator[Job]:
        """A place in the queue. Leaving it stops the generation."""
        if self._stopping:
            raise Failure(*_STOPPING)
        if sum(not job.ended for job in self._jobs) > self._max_queue:
            message = f"{self._max_queue} requests are waiting; try again, or raise --max-queue"
            raise Failure(429, message, "queue_full")
        self._jobs.add(job := Job())
        try:
            yield job
        finally:
            self._jobs.remove(job)
            job.fail(Failure(499, "the client left"))

    async def start(self, job: Job, make: Callable[[bytes], Plan], body: bytes) -> Plan:
        def plan_unless_ended() -> Plan:
            if job.failure:
                raise job.failure
            return make(body)

        plan = await asyncio.wrap_future(self._planning.submit(plan_unless_ended))
        job.future = self._model.submit(self._run, job, plan)
        return plan

    def stop(self) -> None:
        self._stopping = True
        for job in self._jobs:
            job.fail(Failure(*_STOPPING))

    def join(self) -> None:
        self._planning.shutdown()
        self._model.shutdown()

    def _run(self, job: Job, plan: Plan) -> None:
        count = 0
        try:
            job.check()
            for step in steps(self.planner, plan, job.check):
                job.put(step)
                count += 1
        except _Cancelled:
            log.info(f"{time.strftime('%X')} {plan.model}: cancelled after {count} tokens")
        except Exception as error:
            job.fail(as_failure(error))
