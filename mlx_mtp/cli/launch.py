"""What a command does under `mlx.launch`."""

import os
import time
from collections.abc import Iterator
from contextlib import contextmanager, redirect_stderr, redirect_stdout
from pathlib import Path
from typing import Any

import click

from ..errors import MTPError
from ..launch import launch_rank

DISTRIBUTED = ("generate",)  # every other command is refused
# mlx.launch ends all ranks when one fails, so an error of all must leave rank 0 time to print it.
DEFERENCE_SECONDS = 10


def require_distributed(command: str | None) -> None:
    if command not in DISTRIBUTED and launch_rank() is not None:
        raise MTPError(f"{command} cannot run distributed; run it without mlx.launch")


def for_this_rank(flags: dict[str, Any], trace: Path | None) -> Path | None:
    """Refuse the flags of `generate` that cannot work here. Returns the trace to write."""
    rank = launch_rank()
    if rank is not None and flags["prompt"] == "-":
        raise MTPError(
            "mlx.launch never ends standard input, so --prompt - would wait for ever; "
            'use --prompt "$(cat FILE)"'
        )
    if rank is not None and flags["prompt_cache_file"]:
        raise MTPError("a saved prompt cache cannot be split; leave out --prompt-cache-file")
    return None if rank else trace


@contextmanager
def first_rank_prints() -> Iterator[None]:
    """Another rank speaks only of a failure that rank 0 has not shared."""
    if not launch_rank():
        yield
        return
    try:
        with Path(os.devnull).open("w") as null, redirect_stdout(null), redirect_stderr(null):
            yield
    except (MTPError, click.UsageError, OSError):
        time.sleep(DEFERENCE_SECONDS)
        raise
