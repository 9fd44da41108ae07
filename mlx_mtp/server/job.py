"""One HTTP request's place in the server, which the event loop and the model's thread share."""

import asyncio
import time
from collections import deque
from contextlib import suppress

from .failures import Failure
from .output import Output


class Job:
    """Carries a request's outputs to the event loop, which is woken only when it asks to be."""

    def __init__(self) -> None:
        self._loop, self._woken = asyncio.get_running_loop(), asyncio.Event()
        self._outputs: deque[Output] = deque()
        self._eager = self._granted = False
        self.arrived = time.monotonic()
        self.failure: Failure | None = None
        self.choices = 1  # those that have yet to end
        self.ended = False

    def grant(self) -> None:
        """Its model is loaded, and stays so until this job ends."""
        self._granted = True
        self._wake()

    async def granted(self) -> None:
        while not (self._granted or self.ended):
            await self._woken.wait()
            self._woken.clear()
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
        with suppress(TimeoutError):
            async with asyncio.timeout(seconds):
                while not (self.ended or (for_output and self._outputs)):
                    await self._woken.wait()
                    self._woken.clear()
        self._eager = False

    def take(self) -> list[Output]:
        if self.failure:
            raise self.failure
        return [self._outputs.popleft() for _ in range(len(self._outputs))]

    def _wake(self) -> None:
        self._loop.call_soon_threadsafe(self._woken.set)
