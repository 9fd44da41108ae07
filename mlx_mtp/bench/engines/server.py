"""An HTTP server in a child process, on loopback."""

import json
import socket
import time
from collections.abc import Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing, suppress
from functools import partial
from http.client import HTTPConnection, HTTPException
from pathlib import Path
from subprocess import TimeoutExpired
from typing import Any

from ...errors import MTPError, first_line
from .child import Child

LOOPBACK = "127.0.0.1"
START_SECONDS, REPLY_SECONDS = 900, 3600

Json = dict[str, Any]


class Server:
    """Making one starts it on a free port, and waits until its model is loaded."""

    def __init__(self, name: str, command: Sequence[str | Path], env: Mapping[str, str]) -> None:
        address = listening()
        self._name, self._port = name, int(address[-1])
        self.child = Child([*command, *address], env)
        try:
            self._wait_until_loaded()
        except BaseException:
            self.child.close()
            raise

    def post_together(self, path: str, bodies: list[Json]) -> tuple[list[Json], float]:
        """The answers to requests that are sent at once, and the seconds until the last."""
        pool = ThreadPoolExecutor(len(bodies))
        try:
            began = time.perf_counter()
            return list(pool.map(partial(self._post, path), bodies)), time.perf_counter() - began
        finally:
            pool.shutdown(wait=False)  # Ctrl-C must not wait for the replies

    def _post(self, path: str, body: Json) -> Json:
        try:
            status, reply = self._call("POST", path, json.dumps(body), REPLY_SECONDS)
        except (OSError, HTTPException, ValueError) as error:
            self._check_alive(1)
            raise MTPError(f"{self._name} did not answer ({first_line(error)}); rerun") from None
        if status != 200:
            reason = reply.get("error", {}).get("message", status)
            raise MTPError(f"{self._name} refused ({reason}); check that it has the same model")
        return reply

    def _wait_until_loaded(self) -> None:
        deadline = time.monotonic() + START_SECONDS
        while time.monotonic() < deadline:
            self._check_alive(0.1)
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
