"""Where mlx_mtp keeps its own files, and how it reads, writes and recognises any file."""

import fcntl
import hashlib
import os
import shutil
import tempfile
from collections.abc import Iterable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path

from .errors import MTPError

SCRATCH_PREFIX = ".mlx_mtp-partial-"
SAMPLED_BLOCKS, BLOCK_BYTES = 1024, 16384


def cache_folder() -> Path:
    """The folder for what can be made again, such as compiled kernels."""
    if folder := os.environ.get("MLX_MTP_CACHE"):
        return Path(folder)
    return Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "mlx_mtp"


@contextmanager
def atomic_path(path: Path) -> Iterator[Path]:
    """Yield a path to write to. It replaces `path` only if the block ends without an error.

    The yielded path is alone in a scratch folder, which may take other temporary files too.
    """
    with _scratch_folder(path.parent) as scratch:
        yield scratch / path.name
        (scratch / path.name).replace(path)


@contextmanager
def atomic_folder(path: Path) -> Iterator[Path]:
    """Yield a new folder. It becomes `path`, unless something with content has appeared there."""
    path.parent.mkdir(parents=True, exist_ok=True)
    with atomic_path(path) as partial:
        partial.mkdir()
        yield partial


@contextmanager
def _scratch_folder(parent: Path) -> Iterator[Path]:
    """A hidden folder that stays locked while it is in use, which tells it from a killed run's."""
    remove_abandoned(parent)
    while True:
        scratch = Path(tempfile.mkdtemp(prefix=SCRATCH_PREFIX, dir=parent))
        try:
            handle = os.open(scratch, os.O_RDONLY)
        except FileNotFoundError:
            continue
        try:
            with suppress(OSError):  # where folders cannot be locked, none counts as abandoned
                fcntl.flock(handle, fcntl.LOCK_EX)
            if scratch.exists():  # another process may have removed it before it was locked
                yield scratch
                return
        finally:
            shutil.rmtree(scratch, ignore_errors=True)
            os.close(handle)


def remove_abandoned(folder: Path) -> None:
    """Delete what processes that were killed while writing have left in `folder`."""
    for scratch in folder.glob(f"{SCRATCH_PREFIX}*"):
        with suppress(OSError), _locked(scratch):
            shutil.rmtree(scratch)


@contextmanager
def locked_folder(folder: Path) -> Iterator[None]:
    """Make the folder, and refuse at once if another process has it."""
    folder.mkdir(parents=True, exist_ok=True)
    with ExitStack() as stack:
        try:
            stack.enter_context(_locked(folder))
        except BlockingIOError:
            raise MTPError(f"another run is using {folder}; wait for it, or stop it") from None
        remove_abandoned(folder)
        yield


@contextmanager
def _locked(folder: Path) -> Iterator[None]:
    handle = os.open(folder, os.O_RDONLY)
    try:
        fcntl.flock(handle, fcntl.LOCK_EX | fcntl.LOCK_NB)
        yield
    finally:
        os.close(handle)


def read_small_text(path: Path, limit: int = 1_000_000) -> str:
    """A UTF-8 file that people edit, with or without a byte order mark."""
    with path.open("rb") as file:
        data = file.read(limit + 1)
    if len(data) > limit:
        raise MTPError(f"{path} is over {readable_size(limit)}; check that it is the right file")
    try:
        return data.decode("utf-8-sig")
    except UnicodeDecodeError as error:
        line = error.object.count(b"\n", 0, error.start) + 1
        raise MTPError(f"{path}, line {line} is not UTF-8 text; save the file as UTF-8") from None


def fingerprint(files: Iterable[Path]) -> str:
    """A digest of the files' contents, which a copy or a move leaves unchanged.

    Of a file over 16 MB it reads evenly spaced blocks, so that a model takes a moment.
    """
    digest = hashlib.sha256()
    for path in files:
        size = path.stat().st_size
        digest.update(size.to_bytes(8))
        with path.open("rb", buffering=0) as file:
            for start in range(0, size, max(BLOCK_BYTES, size // SAMPLED_BLOCKS)):
                file.seek(start)
                digest.update(file.read(BLOCK_BYTES))
    return digest.hexdigest()[:16]


def weights_fingerprint(folder: Path) -> str:
    """The fingerprint of a folder that holds a model or its adapters."""
    return fingerprint(sorted([*folder.glob("*config.json"), *folder.glob("*.safetensors")]))


def readable_size(count: int) -> str:
    unit, name = (1e9, "GB") if count >= 1e9 else (1e6, "MB") if count >= 1e6 else (1e3, "kB")
    return f"{count / unit:,.1f} {name}"
