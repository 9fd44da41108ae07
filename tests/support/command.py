"""Runs the `mlx_mtp` command inside the test's process, which spares seconds of imports."""

import logging
import os
import sys
from tempfile import TemporaryFile
from typing import NamedTuple
from unittest.mock import patch

import pytest

from mlx_mtp.cli import main


class Result(NamedTuple):
    status: int
    out: str
    err: str

    def assert_refused(self, cause, cure):
        """It printed nothing but one line, with the cause and then the cure."""
        assert self.status in (1, 2) and not self.out
        (line,) = (line for line in self.err.splitlines() if not line.startswith("Fetching"))
        assert line.startswith("error: ") and cure in line.partition(cause)[2], line


def mlx_mtp(*arguments, stdin=b"", stdout=None):
    log = logging.getLogger("mlx_mtp")
    text = {"mode": "w+", "encoding": "utf-8", "errors": "backslashreplace"}
    with TemporaryFile() as source, TemporaryFile(**text) as out, TemporaryFile(**text) as err:
        source.write(stdin)
        source.seek(0)
        # A descriptor of its own, since on failure the command points it at the null device.
        with (
            os.fdopen(os.dup((stdout or out).fileno()), "w", encoding="utf-8") as sink,
            patch.multiple(sys, stdin=source, stdout=sink, stderr=err),
            patch.object(sys, "argv", ["mlx_mtp", *map(str, arguments)]),
            patch.multiple(log, handlers=[], propagate=True, level=log.level),
            patch.dict(os.environ),
            pytest.raises(SystemExit) as ended,
        ):
            main()
        log.setLevel(log.level)  # forgets which levels the command had enabled
        out.seek(0)
        err.seek(0)
        return Result(ended.value.code, out.read(), err.read())
