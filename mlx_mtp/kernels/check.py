"""Checks each case of a kernel against the reference, before its first use on this machine."""

import faulthandler
import fcntl
import logging
import re
import threading
import uuid
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path
from typing import BinaryIO

import mlx.core as mx

from ..errors import first_line
from .backend import Backend, Launch, Op, Undecided
from .cases import Case
from .examples import Arguments, listed, renewed
from .profile import Profile

log = logging.getLogger("mlx_mtp")

HANG_SECONDS = 60  # far above the slowest compilation
# A compiler's complaint about a line. Any other error may be the machine's, and may pass.
_DIAGNOSTIC = re.compile(r"^.*\d\)?: error.*$", re.MULTILINE)


class Checker:
    """Becomes a backend's `check`. One wrong answer, crash or hang bars a kernel in every case."""

    def __init__(self, backend: Backend) -> None:
        self.profile, self.backend = Profile(backend), backend
        self.failed: set[str] = set()  # for now, through errors that may pass
        self._warned: set[str] = set()
        for op in _crashed(self.profile.path):
            self.profile.bar(op, "its check crashed or hung an earlier run")
        backend.check = self
        backend.forget_choices()

    def __call__(self, op: Op, case: Case, launch: Launch, args: Arguments) -> bool:
        profile = self.profile
        if op.name not in profile.barred and not profile.is_right(case, launch):
            self._try(op, case, launch, args)
        if op.name in profile.barred and op.name not in self._warned:
            self._warned.add(op.name)
            self.backend.forget_choices()
            log.warning(
                "Using stock MLX in place of the %s kernel, as %s. Please report this with the "
                "output of 'mlx_mtp doctor'; to check again, delete %s.",
                *(op.name, profile.barred[op.name], profile.path),
            )
        return op.name not in profile.barred and profile.is_right(case, launch)

    def _try(self, op: Op, case: Case, launch: Launch, args: Arguments) -> None:
        mx.synchronize()  # so that the kernel is not blamed for what was queued before it
        try:
            example = op.example(*args)
            try:
                mx.eval(example, [x.state for x in example if hasattr(x, "update_and_fetch")])
            except ValueError:
                raise Undecided from None
            with _marked(self.profile.path, op.name):
                own_case = op.case(*example) or case
                mx.eval(outputs := op.run(self.backend, own_case, launch, *renewed(example)))
            right = op.agrees(op.reference, listed(outputs), example)
        except (RuntimeError, MemoryError) as error:
            if complaint := _DIAGNOSTIC.search(str(error)):
                self.profile.bar(op.name, f"it does not compile ({complaint[0].strip()})")
            else:
                self.failed.add(op.name)
                log.info("The %s kernel could not be checked now: %s.", op.name, first_line(error))
            return
        if right:
            self.profile.add_right(case, launch)
        else:
            self.profile.bar(op.name, "it gave a wrong answer")


def _crashed(profile: Path) -> list[str]:
    """The operations that crashed or hung in processes that have died since the last call."""
    ops: list[str] = []
    for marker in profile.parent.glob(f"{profile.stem}.*.running"):
        with suppress(OSError), marker.open(errors="replace") as file:
            name, written, evidence = file.read().partition("\n")
            if written:  # an empty marker may be one that its owner has yet to lock
                fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)  # fails while its owner lives
                marker.unlink()  # fails if its owner has just finished
                ops += [name] if evidence else []
    return ops


@contextmanager
def _marked(profile: Path, op: str) -> Iterator[None]:
    """Keep a marker beside the profile, which only the death of this process leaves behind.

    Its first line names the operation. Only a crash or a hang adds to it, so a kill from outside,
    such as SIGHUP or the system's when memory runs out, blames no kernel.
    """
    marker = profile.with_suffix(f".{uuid.uuid4().hex[:8]}.running")
    with ExitStack() as stack:
        with suppress(OSError):
            marker.parent.mkdir(parents=True, exist_ok=True)
            file = stack.enter_context(marker.open("wb", buffering=0))
            stack.callback(marker.unlink, missing_ok=True)
            fcntl.flock(file, fcntl.LOCK_EX)  # the system releases it when the process ends
            file.write(f"{op}\n".encode())
            stack.enter_context(_reporting_faults(file))
        yield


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
