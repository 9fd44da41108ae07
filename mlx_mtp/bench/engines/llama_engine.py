"""llama.cpp, through its own server on loopback. Only the server can speculate."""

import json
import time
from contextlib import closing, suppress
from http.client import HTTPConnection, HTTPException
from subprocess import TimeoutExpired
from typing import Any

from ...errors import MTPError, first_line
from ...presets.keys import MTP_NAMES
from .base import Job, Outcome
from .child import Child, llama_environment
from .gguf_files import Gguf
from .llama_build import LOOPBACK, Build, listening
from .llama_settings import request

START_SECONDS, REPLY_SECONDS = 900, 3600


class LlamaEngine:
    def __init__(self, build: Build, gguf: Gguf, flags: list[str]) -> None:
        self.weight_bytes, self.notes = gguf.size, list[str]()
        self._must_draft = any(flag in MTP_NAMES for flag in flags)
        address = listening()
        self._port = int(address[-1])
        command = [str(build.server), "--model", str(gguf.path), *flags, *address]
        self.child = Child(command, llama_environment())
        try:
            self._wait_until_loaded()
        except BaseException:
            self.child.close()
            raise

    def run(self, job: Job) -> Outcome:
        try:
            status, reply = self._call("POST", "/completion", request(job), REPLY_SECONDS)
        except (OSError, HTTPException, ValueError) as error:
            self._check_alive(1)
            raise MTPError(f"llama-server did not answer ({first_line(error)}); rerun") from None
        if status != 200:
            reason = reply.get("error", {}).get("message", status)
            raise MTPError(f"llama-server refused ({reason}); check that the GGUF is this model")
        timings = reply["timings"]
        if timings["prompt_n"] != len(job.ids):
            raise MTPError("llama-server did not read the whole prompt afresh; update llama.cpp")
        if self._must_draft and job.tokens > 3 and not timings.get("draft_n"):
            raise MTPError("llama-server made no MTP drafts; update it, or use a GGUF with a head")
        # Not its tokens per second, in which some builds count the first token but not its time.
        seconds = timings["prompt_ms"] / 1000, timings["predicted_ms"] / 1000
        drafts = timings.get("draft_n", 0), timings.get("draft_n_accepted", 0)
        return Outcome(reply["tokens"], *seconds, *drafts)

    def _wait_until_loaded(self) -> None:
        deadline = time.monotonic() + START_SECONDS
        while time.monotonic() < deadline:
            self._check_alive(0.1)
            with suppress(OSError, HTTPException, ValueError):
                if self._call("GET", "/health", None, 5)[0] == 200:
                    return
        raise MTPError(f"llama-server did not load in {START_SECONDS} s; try it by hand")

    def _check_alive(self, seconds: float) -> None:
        with suppress(TimeoutExpired):
            self.child.process.wait(seconds)
            raise self.child.failure("llama-server")

    def _call(self, method: str, path: str, body: Any, seconds: float) -> tuple[int, Any]:
        with closing(HTTPConnection(LOOPBACK, self._port, timeout=seconds)) as connection:
            connection.request(method, path, body and json.dumps(body))
            response = connection.getresponse()
            return response.status, json.loads(response.read().decode(errors="replace"))
