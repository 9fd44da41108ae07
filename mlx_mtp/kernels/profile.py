"""What is known of one backend on one machine. It is kept in the cache folder."""

import fcntl
import functools
import hashlib
import json
from contextlib import suppress
from pathlib import Path
from typing import Any, NamedTuple

import mlx.core as mx

from .. import machine
from ..files import atomic_path, cache_folder
from .backend import Backend, Launch, Plan
from .cases import Case

FORMAT_VERSION = 3


class Timing(NamedTuple):
    """Of one model's pass."""

    plan: Plan  # the fastest that was tried
    seconds: float | None  # None once they have proved wrong
    thorough: bool  # whether every launch setting was tried


class Profile:
    """Any number of processes may use one. Where it cannot be stored, it lasts for this process."""

    def __init__(self, backend: Backend) -> None:
        self._subject = {
            "format": FORMAT_VERSION,
            "chip": machine.chip(),
            "system": machine.system(),  # it brings Apple's compiler
            "mlx": mx.__version__,  # type: ignore[attr-defined]
            "backend": backend.name,
            "sources": f"{backend.version}-{_launch_code_version()}",
        }
        name = hashlib.sha256(json.dumps(self._subject).encode()).hexdigest()[:16]
        self.path = cache_folder() / "profiles" / f"{name}.json"
        self.right, self.barred, self.timings = self._read()

    def is_right(self, case: Case, launch: Launch) -> bool:
        return _key(case, launch) in self.right

    def add_right(self, case: Case, launch: Launch) -> None:
        self.right.add(_key(case, launch))
        self._save()

    def bar(self, op: str, why: str) -> None:
        self.barred[op] = why
        self._save()

    def add_timing(self, key: str, timing: Timing, lasting: bool) -> None:
        self.timings[key] = timing
        if lasting:
            self._save({key: timing})

    def forget_times(self, prefix: str) -> None:
        """Of the timings whose keys begin so. Their plans stay until a thorough search."""
        plans = {key: own.plan for key, own in self.timings.items() if key.startswith(prefix)}
        untimed = {key: Timing(plan, None, thorough=False) for key, plan in plans.items()}
        self.timings |= untimed
        self._save(untimed)

    def _save(self, new: dict[str, Timing] | None = None) -> None:
        """Add this process's findings to whatever others have stored meanwhile."""
        with suppress(OSError):
            self.path.parent.mkdir(parents=True, exist_ok=True)
            with self.path.with_suffix(".lock").open("w") as lock:
                fcntl.flock(lock, fcntl.LOCK_EX)
                right, barred, timings = self._read()
                content: dict[str, Any] = {
                    "right": sorted(right | self.right),
                    "barred": barred | self.barred,
                    "timings": {key: t._asdict() for key, t in (timings | (new or {})).items()},
                }
                with atomic_path(self.path) as partial:
                    partial.write_text(json.dumps(self._subject | content, indent=1))

    def _read(self) -> tuple[set[str], dict[str, str], dict[str, Timing]]:
        try:
            content = json.loads(self.path.read_bytes())
            timings = {key: _timing(**fields) for key, fields in content["timings"].items()}
            return set(map(str, content["right"])), dict(content["barred"]), timings
        except (OSError, ValueError, KeyError, TypeError, AttributeError, RecursionError):
            return set(), {}, {}  # missing or damaged: the checks run again


def _timing(plan: Any, seconds: Any, thorough: Any) -> Timing:
    if seconds is not None and not 0 < seconds < 1e6:
        raise ValueError(seconds)
    plan = {op: abs(int(index)) for op, index in plan.items()}
    return Timing(plan, seconds, bool(thorough))


def _key(case: Case, launch: Launch) -> str:
    return " ".join(map(str, (*case, launch))).replace("mlx.core.", "")


@functools.cache
def _launch_code_version() -> str:
    paths = sorted(Path(__file__).parent.rglob("*.py"))
    return hashlib.sha256(b"".join(path.read_bytes() for path in paths)).hexdigest()[:8]
