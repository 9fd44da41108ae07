"""Copies a head's bytes, and no others, from a repo's files into one file in our cache."""

import hashlib
import logging
import os
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import replace
from pathlib import Path
from typing import BinaryIO

from huggingface_hub.utils import WeakFileLock, tqdm

from ..errors import MTPError, first_line
from ..files import cache_folder, readable_size
from ..progress import progress_file
from .downloads import Download, listed
from .folder import Folder
from .head_file import PREFIX
from .header import encode_header
from .layouts import Layout, in_file
from .repo import RangeIgnored, Repo, Unreachable

log = logging.getLogger("mlx_mtp")

HEAD_FILE = "head.safetensors"
ATTEMPTS = 3


def folder_for(repo: str) -> Path:
    """`repo` is a valid Hub name, which holds neither `..` nor `--`."""
    return cache_folder() / "heads" / "v1" / repo.replace("/", "--")


def fetched(repo: str) -> Layout | None:
    """The head from `repo` in our cache. A damaged one counts as none, and is fetched again."""
    with suppress(MTPError, OSError):
        layout = in_file(Folder(folder_for(repo)), HEAD_FILE, {})
        return layout and replace(layout, source=repo)
    return None


@contextmanager
def writing_to(folder: Path) -> Iterator[None]:
    try:
        folder.mkdir(parents=True, exist_ok=True)
        yield
    except OSError as error:
        raise MTPError(
            f"cannot write to {folder} ({first_line(error)}); "
            "make room there, or set MLX_MTP_CACHE to another folder"
        ) from None


def fetch(layout: Layout) -> Layout:
    """The same head, in our cache."""
    repo = layout.checkpoint
    assert isinstance(repo, Repo)
    folder = folder_for(repo.name)
    entries = {PREFIX + name: entry for _, name, entry in layout.entries()}
    header = encode_header(entries, layout.facts.as_metadata(layout.source, repo.commit))
    with writing_to(folder), WeakFileLock(folder / "lock"):
        held = fetched(repo.name)  # another process may have had the lock first
        if held is None or _first_bytes(folder / HEAD_FILE, len(header)) != header:
            # The header names the commit, so only a part of these same bytes is resumed.
            part = folder / f"{hashlib.sha256(header).hexdigest()[:16]}.part"
            for stale in set(folder.glob("*.part")) - {part}:
                stale.unlink()
            _complete(part, header, repo, layout)
            part.replace(folder / HEAD_FILE)
        result = in_file(Folder(folder), HEAD_FILE, {})
    assert result is not None
    return result


def _first_bytes(path: Path, count: int) -> bytes:
    with path.open("rb") as stream:
        return stream.read(count)


def _complete(part: Path, header: bytes, repo: Repo, layout: Layout) -> None:
    if not part.exists() or part.stat().st_size < len(header):
        part.write_bytes(header)
    log.info("Fetching the MTP head (%s) from %s...", readable_size(layout.size), repo)
    done = part.stat().st_size - len(header)
    style = {"desc": "MTP head", "unit": "B", "unit_scale": True, "file": progress_file()}
    with (
        listed(Download(repo.name, HEAD_FILE, layout.size, done)) as bar_class,
        bar_class(total=layout.size, initial=done, **style) as bar,
        part.open("ab") as out,
    ):
        for attempt in range(1, ATTEMPTS + 1):
            try:
                _append(out, out.tell() - len(header), repo, layout, bar)
                break
            except RangeIgnored:
                part.unlink()  # such a server cannot resume it
                raise
            except Unreachable:
                if attempt == ATTEMPTS:
                    raise
        out.flush()
        os.fsync(out.fileno())


def _append(out: BinaryIO, done: int, repo: Repo, layout: Layout, bar: tqdm) -> None:
    for file, start, end in _spans(layout):
        if start + done < end:
            for chunk in repo.span(file, start + done, end, spare=layout.headers[file].size):
                bar.update(out.write(chunk))
        done = max(done - (end - start), 0)


def _spans(layout: Layout) -> list[tuple[str, int, int]]:
    """Neighbouring tensors share a request: an MoE head has hundreds."""
    spans: list[tuple[str, int, int]] = []
    for file, _, entry in layout.entries():
        joins = spans and spans[-1][::2] == (file, entry.start)
        spans.append((file, spans.pop()[1] if joins else entry.start, entry.end))
    return spans
