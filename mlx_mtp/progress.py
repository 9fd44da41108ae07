"""Where a progress bar is drawn."""

import sys
import time
from typing import Any

SECONDS_BETWEEN_LINES = 30


def progress_file() -> Any:
    """tqdm's `file`. A terminal or a notebook gets redraws, and a pipe gets occasional lines."""
    return sys.stderr if sys.stderr.isatty() or "ipykernel" in sys.modules else _Lines()


class _Lines:
    def __init__(self) -> None:
        self._due = 0.0

    def write(self, text: str) -> None:
        if (line := text.strip()) and time.monotonic() >= self._due:
            self._due = time.monotonic() + SECONDS_BETWEEN_LINES
            print(line, file=sys.stderr, flush=True)

    def flush(self) -> None:
        """Each line is flushed as it is written."""
