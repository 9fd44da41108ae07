"""What the check found for one chip, MLX version and source version, kept in the cache folder."""

import fcntl
import functools
import hashlib
import json
from collections.abc import Iterable
from contextlib import suppress
from typing import NamedTuple

import mlx.core as mx

from ... import machine
from ...files import atomic_path, cache_folder
from ..backend import Backend, Case, Launch
from .faults import collect_crashes

FORMAT_VERSION = 2


class TuneResult(NamedTuple):
    launch: Launch | None  # None where stock MLX is as fast
    speedup: float  # of the best launch, against stock
    timed: bool = True  # else the speed-up is that of a like case


class Profile:
    """Any number of processes may use one. Where it cannot be stored, it lasts for this process.

    Without a `model` it holds what kernels do alone, and with one what they do in that model.
    """

    def __init__(self, backend: Backend, model: str = "") -> None:
        self._backend, self.model = backend, model
        self._subject = {
            "chip": machine.chip(),
            "system": machine.system(),  # it brings Apple's compiler
            "mlx": mx.__version__,  # type: ignore[attr-defined]
            "backend": backend.name,
            "sources": backend.version,
            "model": model,
        }
        name = hashlib.sha256(json.dumps(self._subject).encode()).hexdigest()[:16]
        self.path = cache_folder() / "profiles" / f"{name}.json"
        self._results, self.failures = self._read()  # a failure bars its operation in every case
        self._changed: set[str] = set()
        if crashed := collect_crashes(self.path):
            self.failures |= dict.fromkeys(crashed, "its check crashed or hung an earlier run")
            self.save()

    def result(self, case: Case) -> TuneResult | None:
        found = self._results.get(_key(case))
        known = found and (found.launch is None or found.launch in self._backend.launches(case))
        return found if known else None

    def launch(self, case: Case) -> Launch | None:
        result = None if case.op in self.failures else self.result(case)
        return result.launch if result else None

    def set(self, case: Case, result: TuneResult) -> None:
        self._results[_key(case)] = result
        self._changed.add(_key(case))

    def forget(self, cases: Iterable[Case]) -> None:
        for key in map(_key, cases):
            self._results.pop(key, None)
            self._changed.discard(key)

    def save(self, strict: bool = False) -> None:
        """Add this process's findings to whatever others have stored meanwhile."""
        with suppress(*() if strict else (OSError,)):
            self.path.parent.mkdir(parents=True, exist_ok=True)
            with self.path.with_suffix(".lock").open("w") as lock:
                fcntl.flock(lock, fcntl.LOCK_EX)
                results, failures = self._read()
                results |= {key: self._results[key] for key in self._changed}
                content = {
                    "format": FORMAT_VERSION,
                    **self._subject,
                    "failures": failures | self.failures,
                    "results": {key: result._asdict() for key, result in results.items()},
                }
                with atomic_path(self.path) as partial:
                    partial.write_text(json.dumps(content, indent=1))

    def _read(self) -> tuple[dict[str, TuneResult], dict[str, str]]:
        try:
            content = json.loads(self.path.read_bytes())
            if content["format"] == FORMAT_VERSION:
                results = {
                    key: TuneResult(
                        v["launch"] and tuple(v["launch"]), float(v["speedup"]), v["timed"]
                    )
                    for key, v in content["results"].items()
                }
                return results, {op: str(why) for op, why in content["failures"].items()}
        except (OSError, ValueError, KeyError, TypeError, AttributeError, RecursionError):
            pass  # missing or damaged: the checks run again
        return {}, {}


@functools.cache
def _key(case: Case) -> str:
    shape = str(case.shape).replace("mlx.core.", "")
    return f"{case.op} {shape} tokens={case.tokens} context={case.context}"
