"""Tells a kernel's faults from trouble that is not its own, even when the process dies."""

import faulthandler
import fcntl
import re
import threading
import uuid
from collections.abc import Collection, Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path
from typing import BinaryIO

from ...errors import first_line

HANG_SECONDS = 60  # far above the slowest compilation
# The machine is short of memory, or another program has upset the GPU.
_PASSING = re.compile(r"insufficient memory|out ?of ?memory|malloc|victim", re.IGNORECASE)


class KernelError(Exception):
    """Says why an operation's kernel is not to be used."""


class Inconclusive(Exception):
    """A check could not be made now, through no fault of the kernel's."""


def is_passing(error: Exception) -> bool:
    return isinstance(error, Inconclusive | MemoryError) or bool(_PASSING.search(repr(error)))


@contextmanager
def blaming(profile: Path, ops: Collection[str]) -> Iterator[None]:
    """Hold an error, a crash or a hang in the block against the kernels of `ops`, if any."""
    try:
        with _marked(profile, ops):
            yield
    except OSError:
        raise  # no kernel's doing: a signal's handler may raise TimeoutError, for one
    except Exception as error:  # whatever a compiler or a driver raises
        if not ops or is_passing(error):
            raise Inconclusive from error
        lines = str(error).splitlines()
        cause = next((line.strip() for line in lines if "error:" in line), first_line(error))
        raise KernelError(f"it did not run ({cause})") from error


def collect_crashes(profile: Path) -> list[str]:
    """The operations that crashed or hung in processes that have died since the last call."""
    ops: list[str] = []
    for marker in profile.parent.glob(f"{profile.stem}.*.running"):
        with suppress(OSError), marker.open(errors="replace") as file:
            names, written, evidence = file.read().partition("\n")
            if written:  # an empty marker may be one that its owner has yet to lock
                fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)  # fails while its owner lives
                marker.unlink()  # fails if its owner has just finished
                ops += names.split() if evidence else []
    return ops


@contextmanager
def _marked(profile: Path, ops: Collection[str]) -> Iterator[None]:
    """Keep a marker beside the profile, which only the death of this process leaves behind.

    Its first line names the operations. Only a crash or a hang adds to it, so a kill from outside,
    such as SIGHUP or the system's when memory runs out, blames no kernel.
    """
    marker = profile.with_suffix(f".{uuid.uuid4().hex[:8]}.running")
    with ExitStack() as stack:
        with suppress(OSError):
            marker.parent.mkdir(parents=True, exist_ok=True)
            file = stack.enter_context(marker.open("wb", buffering=0))
            stack.callback(marker.unlink, missing_ok=True)
            fcntl.flock(file, fcntl.LOCK_EX)  # the system releases it when the process ends
            file.write(f"{' '.join(ops)}\n".encode())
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
