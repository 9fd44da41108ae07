"""mlx_mtp or stock mlx-lm, through the process in `worker`."""

import json
import os
import sys
from contextlib import suppress
from dataclasses import asdict, replace
from pathlib import Path
from typing import Any

from ... import device
from ...errors import MTPError
from .base import Job, Outcome
from .child import Child


class MlxEngine:
    """`name` says which of the two. `loading` holds keywords of `mlx_mtp.load`."""

    def __init__(
        self, name: str, path: Path, depth: int | str, threads: int | None, loading: dict[str, Any]
    ) -> None:
        self._name = name
        # With -P, it imports from where we do, and not a random.py that lies in the user's folder.
        env = os.environ | {"PYTHONPATH": os.pathsep.join(sys.path)}
        env["TRANSFORMERS_VERBOSITY"] = "error"
        if threads:
            env |= dict.fromkeys(("MLX_MTP_THREADS", "OMP_NUM_THREADS"), str(threads))
        setup = json.dumps({"engine": name, "path": str(path), "depth": depth, **loading})
        command = [sys.executable, "-P", "-m", f"{__package__}.worker", device.current(), setup]
        self.child = Child(command, env, talks=True)
        try:
            loaded = self._answer()
        except BaseException:
            self.child.close()
            raise
        self.weight_bytes: int = loaded["weight_bytes"]
        self.notes: list[str] = loaded["notes"]

    def run(self, job: Job) -> Outcome:
        outcome = Outcome(**self._ask("run", asdict(job)))
        return replace(outcome, acceptance=[(right, made) for right, made in outcome.acceptance])

    def verify_ms(self, options: dict[str, Any]) -> list[tuple[int, float]]:
        """The time of a pass, by its tokens."""
        return [(tokens, ms) for tokens, ms in self._ask("curve", {"options": options})]

    def _ask(self, verb: str, arguments: dict[str, Any]) -> Any:
        with suppress(BrokenPipeError):  # the missing answer will say why
            print(json.dumps([verb, arguments]), file=self.child.process.stdin, flush=True)
        return self._answer()

    def _answer(self) -> Any:
        assert self.child.process.stdout
        if not (line := self.child.process.stdout.readline()).endswith("\n"):
            raise self.child.failure(self._name)
        error, answer = json.loads(line)
        if error:
            raise MTPError(error)
        return answer
