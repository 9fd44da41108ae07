"""The verdicts for one chip, MLX version and source version, kept in the cache folder."""

import faulthandler
import fcntl
import hashlib
import json
import threading
import uuid
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from typing import BinaryIO, NamedTuple

import mlx.core as mx

from ... import machine
from ...files import atomic_path, cache_folder
from ..backend import Backend, Case, Launch

FORMAT_VERSION = 1
HANG_SECONDS = 60  # for one call, far above the slowest compilation


class Verdict(NamedTuple):
    launch: Launch | None  # None where stock MLX is as fast
    speedup: float  # of the best launch, against stock
    timed: bool = True  # else the speed-up is that of the same call with fewer rows


class Profile:
    """Any number of processes may use one. Where it cannot be stored, it lasts for this process."""

    def __init__(self, backend: Backend) -> None:
        self._backend = backend
        self._subject = {
            "chip": machine.chip(),
            "system": machine.system(),  # it brings Apple's compiler
            "mlx": mx.__version__,  # type: ignore[attr-defined]
            "backend": backend.name,
            "sources": backend.version,
        }
        name = hashlib.sha256(json.dumps(self._subject).encode()).hexdigest()[:16]
        self.path = cache_folder() / "profiles" / f"{name}.json"
        self._verdicts, self.failures = self._read()  # a failure bars its operation in every case
        self._changed: set[str] = set()
        self._collect_crashes()

    def verdict(self, case: Case) -> Verdict | None:
        found = self._verdicts.get(_key(case))
        known = found and (found.launch is None or found.launch in self._backend.launches(case))
        return found if known else None

    def launch(self, case: Case) -> Launch | None:
        verdict = None if case.op in self.failures else self.verdict(case)
        return verdict.launch if verdict else None

    def set(self, case: Case, verdict: Verdict) -> None:
        self._verdicts[_key(case)] = verdict
        self._changed.add(_key(case))

    def save(self, strict: bool = False) -> None:
        """Add this process's findings to whatever others have stored meanwhile."""
        with suppress(*() if strict else (OSError,)):
            self.path.parent.mkdir(parents=True, exist_ok=True)
            with self.path.with_suffix(".lock").open("w") as lock:
                fcntl.flock(lock, fcntl.LOCK_EX)
                verdicts, failures = self._read()
                verdicts |= {key: self._verdicts[key] for key in self._changed}
                content = {
                    "format": FORMAT_VERSION,
                    **self._subject,
                    "failures": failures | self.failures,
                    "verdicts": {key: verdict._asdict() for key, verdict in verdicts.items()},
                }
                with atomic_path(self.path) as partial:
                    partial.write_text(json.dumps(content, indent=1))

    @contextmanager
    def risking(self, op: str) -> Iterator[None]:
        """Leave evidence against `op` if the block crashes this process, or hangs until killed.

        The marker's first line names the operation. Only a crash or a hang adds to it, so a kill
        from outside, such as SIGHUP or the system's when memory runs out, blames no kernel.
        """
        marker = self.path.with_suffix(f".{uuid.uuid4().hex[:8]}.running")
        with ExitStack() as stack:
            with suppress(OSError):
                marker.parent.mkdir(parents=True, exist_ok=True)
                file = stack.enter_context(marker.open("wb", buffering=0))
                stack.callback(marker.unlink, missing_ok=True)
                fcntl.flock(file, fcntl.LOCK_EX)  # the system releases it when the process ends
                file.write(f"{op}\n".encode())
                stack.enter_context(_reporting_faults(file))
            yield

    def _collect_crashes(self) -> None:
        for marker in self.path.parent.glob(f"{self.path.stem}.*.running"):
            with suppress(OSError), marker.open(errors="replace") as file:
                op, _, evidence = file.read().partition("\n")
                if op:  # an empty marker may be one that its owner has yet to lock
                    fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)  # fails while its owner lives
                    marker.unlink()  # fails if its owner has just finished
                if evidence:
                    self.failures[op] = "its check crashed or hung an earlier run"
                    self.save()

    def _read(self) -> tuple[dict[str, Verdict], dict[str, str]]:
        try:
            content = json.loads(self.path.read_bytes())
            if content["format"] == FORMAT_VERSION:
                verdicts = {
                    key: Verdict(
                        v["launch"] and tuple(v["launch"]), float(v["speedup"]), v["timed"]
                    )
                    for key, v in content["verdicts"].items()
                }
                return verdicts, {op: str(why) for op, why in content["failures"].items()}
        except (OSError, ValueError, KeyError, TypeError, AttributeError, RecursionError):
            pass  # missing or damaged: the checks run again
        return {}, {}


@contextmanager
def _reporting_faults(file: BinaryIO) -> Iterator[None]:
    """Write to `file` on a fatal signal such as SIGSEGV, or once the block counts as hung."""
    was_enabled = faulthandler.is_enabled()
    watchdog = threading.Timer(HANG_SECONDS, file.write, [b"hung\n"])
    try:
        faulthandler.enable(file, all_threads=False)
        watchdog.start()
        yield
    finally:
        watchdog.cancel()
        faulthandler.disable()
        if was_enabled:
            faulthandler.enable(2)  # Python does not tell which file it had; this is its default


def _key(case: Case) -> str:
    shape = str(case.shape).replace("mlx.core.", "")
    return f"{case.op} {shape} rows={case.tokens} context={case.context}"
