"""A process that cannot outlive this one."""

import os
import subprocess
from collections.abc import Mapping, Sequence
from contextlib import suppress
from pathlib import Path
from subprocess import DEVNULL, PIPE
from tempfile import TemporaryFile

from ...errors import MTPError

# Its input closes when we die, even by SIGKILL, which no handler of ours would see.
_WATCHDOG = 'read _; kill -s KILL -- "-$0"'


class Child:
    """All that it prints is logged."""

    def __init__(self, command: Sequence[str | Path], env: Mapping[str, str]) -> None:
        self._log = TemporaryFile("a+", errors="backslashreplace")  # noqa: SIM115 (see `close`)
        try:
            # In a session of its own, so that Ctrl-C reaches only us.
            self.process = subprocess.Popen(
                command,
                stdin=DEVNULL,
                stdout=self._log,
                stderr=self._log,
                env=env,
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
        self.process.wait()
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


def output_of(command: Sequence[str | Path], seconds: float | None = 120) -> str:
    """What a tool prints, until it ends or the time is up."""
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
