"""A process that cannot outlive this one."""

import os
import shlex
import subprocess
import threading
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path
from subprocess import DEVNULL, PIPE
from tempfile import TemporaryFile

import psutil

from ...errors import MTPError

# Its input closes when we die, even by SIGKILL, which no handler of ours would see.
_WATCHDOG = 'read _; kill -s KILL -- "-$0"'
SAMPLE_SECONDS = 0.1


class Child:
    """With `talks`, its standard input and output are pipes. All else that it prints is logged."""

    def __init__(
        self, command: Sequence[str | Path], env: Mapping[str, str], talks: bool = False
    ) -> None:
        self.command = shlex.join(map(str, command))
        self._log = TemporaryFile("a+", errors="backslashreplace")  # noqa: SIM115 (see `close`)
        try:
            # In a session of its own, so that Ctrl-C reaches only us.
            self.process = subprocess.Popen(
                command,
                stdin=PIPE if talks else DEVNULL,
                stdout=PIPE if talks else self._log,
                stderr=self._log,
                env=env,
                text=True,
                start_new_session=True,
            )
        except OSError as error:
            self._log.close()
            raise MTPError(
                f"{command[0]} does not start ({error.strerror}); reinstall it"
            ) from None
        watch = ["/bin/sh", "-c", _WATCHDOG, str(self.process.pid)]
        self._watchdog = subprocess.Popen(watch, stdin=PIPE, stderr=DEVNULL, start_new_session=True)

    def close(self) -> None:
        self._watchdog.communicate()
        self.process.kill()
        with suppress(BrokenPipeError):
            self.process.communicate()
        self._log.close()

    def output(self) -> str:
        self._log.seek(0)
        return self._log.read()

    def failure(self, name: str) -> MTPError:
        """Why it ended, in its own words."""
        lines = [line.strip() for line in self.output().splitlines() if line.strip()]
        errors = [line for line in lines if "error" in line.lower()] or lines[-1:] or ["no message"]
        status = self.process.wait()
        return MTPError(f"{name} ended with status {status} ({errors[0][:300]}); try it by hand")

    @contextmanager
    def watching_memory(self) -> Iterator[Callable[[], int]]:
        """Yields a function that gives the most resident bytes seen since the block began."""
        seen, done = [0], threading.Event()

        def peak() -> int:
            with suppress(psutil.Error):
                seen.append(psutil.Process(self.process.pid).memory_info().rss)
            return max(seen)

        def watch() -> None:
            while not done.wait(SAMPLE_SECONDS):
                peak()

        threading.Thread(target=watch, daemon=True).start()
        try:
            yield peak
        finally:
            done.set()


def output_of(command: Sequence[str | Path], seconds: float | None = 120) -> str:
    """What a llama.cpp tool prints, until it ends or the time is up."""
    child = Child(command, llama_environment())
    try:
        with suppress(subprocess.TimeoutExpired):
            child.process.wait(seconds)
        return child.output()
    finally:
        child.close()


def llama_environment() -> dict[str, str]:
    """Without its variables and the user's config.ini, which the recorded command would hide."""
    kept = {name: value for name, value in os.environ.items() if not name.startswith("LLAMA_")}
    return kept | {"XDG_CONFIG_HOME": os.devnull}
