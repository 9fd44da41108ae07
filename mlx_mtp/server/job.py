"""One HTTP request's place in the server, which the event loop and the model's thread share."""

import asyncio
import time
from collections import deque
from collections.abc import Callable, Coroutine
from contextlib import suppress
from typing import Any

from .failures import Failure, as_failure
from .output import Output


class Job:
    """Carries a request's outputs to the event loop, which is woken only when it asks to be."""

    def __init__(self, size: int, generates: bool) -> None:
        self.size, self.generates = size, generates  # the bytes that it holds while it waits
        self._loop, self._woken = asyncio.get_running_loop(), asyncio.Event()
        self._outputs: deque[Output] = deque()
        self._eager = self._granted = False
        self._task: asyncio.Task[Any] | None = None
        self.arrived = time.monotonic()
        self.failure: Failure | None = None
        self.choices = 1  # those that have yet to end
        self.ended = False

    async def unless_failed(
        self, work: Coroutine[Any, Any, Any], seconds: float | None = None
    ) -> Any:
        """The result of `work`, whose failure is the job's. After `seconds` it goes on alone."""

        def finished(task: asyncio.Task[Any]) -> None:
            if not task.cancelled() and isinstance(error := task.exception(), Exception):
                self.fail(as_failure(error))
            self._woken.set()

        def succeeded() -> bool:
            return task.done() and not task.exception()

        self._task = task = asyncio.create_task(work)
        task.add_done_callback(finished)
        await self._until(succeeded, seconds)
        if succeeded():
            return task.result()
        if self.failure:
            raise self.failure
        return None

    def close(self) -> None:
        self.fail(Failure(499, "the client left"))
        if self._task:
            self._task.cancel()

    def grant(self) -> None:
        """Its model is loaded, and stays so until this job ends."""
        self._granted = True
        self._wake()

    async def granted(self) -> None:
        await self._until(lambda: self._granted)
        if self.failure:
            raise self.failure

    def put(self, output: Output) -> None:
        self._outputs.append(output)
        self.choices -= output.ending is not None
        self.ended = self.ended or not self.choices
        if self._eager or self.ended:
            self._eager = False
            self._wake()

    def fail(self, failure: Failure) -> None:
        """From either thread. The model's thread drops the request before its next step."""
        if not self.ended:
            self.failure, self.ended = failure, True
            self._wake()

    async def wait(self, seconds: float | None, for_output: bool = False) -> None:
        """Until the end, or for so long, or until there is an output."""
        self._eager = for_output
        await self._until(lambda: for_output and bool(self._outputs), seconds)
        self._eager = False

    def take(self) -> list[Output]:
        if self.failure:
            raise self.failure
        return [self._outputs.popleft() for _ in range(len(self._outputs))]

    async def _until(self, ready: Callable[[], bool], seconds: float | None = None) -> None:
        with suppress(TimeoutError):
            async with asyncio.timeout(seconds):
                while not (self.ended or ready()):
                    await self._woken.wait()
                    self._woken.clear()

    def _wake(self) -> None:
        with suppress(RuntimeError):  # the loop has closed
            self._loop.call_soon_threadsafe(self._woken.set)
