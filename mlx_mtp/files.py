"""Where mlx_mtp keeps its own files, how it writes any file, and how it states a size."""

import fcntl
import json
import os
import shutil
import uuid
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from .errors import MTPError


def cache_folder() -> Path:
    """The folder for what can be made again, such as compiled kernels."""
    if folder := os.environ.get("MLX_MTP_CACHE"):
        return Path(folder)
    return Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "mlx_mtp"


@contextmanager
def atomic_path(path: Path) -> Iterator[Path]:
    """Yield a path to write to. It replaces `path` only if the block ends without an error."""
    partial = _hidden_beside(path)
    try:
        yield partial
        partial.replace(path)
    finally:
        partial.unlink(missing_ok=True)


@contextmanager
def atomic_folder(path: Path) -> Iterator[Path]:
    """Yield a new folder. It becomes `path` only if the block ends without an error."""
    partial = _hidden_beside(path)
    partial.mkdir(parents=True)
    try:
        yield partial
        partial.rename(path)  # which fails, should something with content have appeared there
    finally:
        shutil.rmtree(partial, ignore_errors=True)


@contextmanager
def locked_folder(folder: Path) -> Iterator[None]:
    """Make the folder, and refuse at once if another process has it."""
    folder.mkdir(parents=True, exist_ok=True)
    handle = os.open(folder, os.O_RDONLY)
    try:
        try:
            fcntl.flock(handle, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            raise MTPError(f"another run is using {folder}; wait for it, or stop it") from None
        yield
    finally:
        os.close(handle)


def _hidden_beside(path: Path) -> Path:
    """In the same folder, so that renaming it is atomic."""
    return path.with_name(f".{uuid.uuid4().hex[:8]}.{path.name}")


def read_small_text(path: Path, limit: int = 1_000_000) -> str:
    """A file that people edit, in whichever form of Unicode their editor saved it."""
    with path.open("rb") as file:
        data = file.read(limit + 1)
    if len(data) > limit:
        raise MTPError(f"{path} is over {readable_size(limit)}; check that it is the right file")
    return data.decode(json.detect_encoding(data), errors="replace")


def readable_size(count: int) -> str:
    unit, name = (1e9, "GB") if count >= 1e9 else (1e6, "MB") if count >= 1e6 else (1e3, "kB")
    return f"{count / unit:,.1f} {name}"
