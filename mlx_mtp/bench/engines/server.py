"""An engine's HTTP server, in a child process on loopback."""

import json
import socket
import time
from collections.abc import Callable, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing, suppress
from dataclasses import dataclass
from http.client import HTTPConnection, HTTPException
from subprocess import TimeoutExpired
from typing import Any, NamedTuple

from ...errors import MTPError, first_line
from .child import Child

LOOPBACK = "127.0.0.1"
START_SECONDS, REPLY_SECONDS = 900, 3600

Json = dict[str, Any]


@dataclass(frozen=True)
class Job:
    prompts: list[list[int]]  # one for each client. They are all sent at once
    max_tokens: int
    ends: list[int]  # the model's end tokens
    options: dict[str, Any]  # sampling and cache keywords of `stream_generate`

    @property
    def context(self) -> int:
        """The most tokens that one request may hold."""
        return max(map(len, self.prompts)) + self.max_tokens


class Engine(NamedTuple):
    """How to start a server, and how to give it a job."""

    name: str
    command: Sequence[str]
    env: Mapping[str, str]
    route: str
    bodies: Callable[[Job], list[Json]]


class Server:
    """Making one starts it on a free port, and waits until its model is loaded."""

    def __init__(self, engine: Engine) -> None:
        address = listening()
        self._engine, self._name, self._port = engine, engine.name, int(address[-1])
        self.child = Child([*engine.command, *address], engine.env)
        try:
            self._wait_until_loaded()
        except BaseException:
            self.child.close()
            raise

    def run(self, job: Job) -> list[Json]:
        """A reply for each prompt. A server that takes a batch in one request answers a list."""
        bodies = self._engine.bodies(job)
        pool = ThreadPoolExecutor(len(bodies))
        try:
            answers = list(pool.map(self.post, bodies))
        finally:
            pool.shutdown(wait=False)  # Ctrl-C must not wait for the replies
        return answers[0] if isinstance(answers[0], list) else answers

    def post(self, body: Json) -> Any:
        try:
            status, reply = self._call("POST", self._engine.route, json.dumps(body), REPLY_SECONDS)
        except (OSError, HTTPException, ValueError) as error:
            self._check_alive(1)
            raise MTPError(f"{self._name} did not answer ({first_line(error)}); rerun") from None
        if status != 200:
            reason = reply.get("error", {}).get("message", status)
            raise MTPError(f"{self._name} refused ({reason}); check its model and the options")
        return reply

    def _wait_until_loaded(self) -> None:
        deadline = time.monotonic() + START_SECONDS
        while time.monotonic() < deadline:
            self._check_alive(0.05)
            with suppress(OSError, HTTPException, ValueError):
                if self._call("GET", "/health", None, 5)[0] == 200:
                    return
        raise MTPError(f"{self._name} did not load in {START_SECONDS} s; try it by hand")

    def _check_alive(self, seconds: float) -> None:
        with suppress(TimeoutExpired):
            self.child.process.wait(seconds)
            raise self.child.failure(self._name)

    def _call(self, method: str, path: str, body: str | None, seconds: float) -> tuple[int, Any]:
        with closing(HTTPConnection(LOOPBACK, self._port, timeout=seconds)) as connection:
            connection.request(method, path, body, {"Content-Type": "application/json"})
            response = connection.getresponse()
            return response.status, json.loads(response.read())


def listening() -> list[str]:
    """Flags for a free port on loopback. The port comes last."""
    with socket.create_server((LOOPBACK, 0)) as probe:
        return ["--host", LOOPBACK, "--port", str(probe.getsockname()[1])]
