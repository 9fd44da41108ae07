"""Finds the GGUF that a user names, here or on the Hub, and reads what is in it."""

import re
from collections import Counter
from collections.abc import Collection
from dataclasses import dataclass
from pathlib import Path

import gguf
import huggingface_hub as hub

from ...checkpoints.hub import is_repo_name
from ...checkpoints.repo import Repo, Unreachable, explained
from ...errors import MTPError, first_line

DEFAULT_QUANT = "Q4_K_M"  # as in llama.cpp
_PART = re.compile(r"-\d{5}-of-\d{5}\.gguf$")
# Projectors, calibration data, drafters, and the "._" files that macOS leaves on other disks.
_NOT_A_MODEL = re.compile(r"mmproj|imatrix|(^|/)((mtp|dflash\d?|eagle3|dspark)-|\._)", re.I)


@dataclass(frozen=True)
class Gguf:
    parts: list[Path]  # one, unless it is split
    size: int  # of its tensors
    kind: str  # the type that holds most of them, such as Q4_K
    architecture: str
    has_head: bool
    is_head: bool  # with no model around it
    width: int | None  # of its embeddings

    @property
    def path(self) -> Path:
        return self.parts[0]


def read_gguf(path: Path) -> Gguf:
    parts = [path.with_name(name) for name in _parts(path.name, _names_in(path.parent))]
    try:
        readers = list(map(gguf.GGUFReader, parts))
        architecture = readers[0].fields["general.architecture"].contents()
        tensors = [tensor for reader in readers for tensor in reader.tensors]
        sizes = Counter[str]()
        for tensor in tensors:
            sizes[tensor.tensor_type.name] += int(tensor.n_bytes)
        kind = sizes.most_common(1)[0][0]
    except (ValueError, IndexError, KeyError, OverflowError) as error:
        raise MTPError(
            f"{path} is not a whole GGUF file ({first_line(error)}); "
            "download it again, or update the gguf package if its types are new"
        ) from None
    width = next((int(t.shape[0]) for t in tensors if t.name == "token_embd.weight"), None)
    has_head = any(".nextn." in t.name for t in tensors)
    is_head = has_head and not any(t.name.startswith("blk.0.") for t in tensors)
    return Gguf(parts, sizes.total(), kind, architecture, has_head, is_head, width)


def find_gguf(name: str) -> Path:
    """`name` is a file, a folder, or REPO[:QUANT or file name]."""
    path = Path(name).expanduser().absolute()
    if path.is_file():
        return path
    if path.is_dir():
        return path / _choose(name, _names_in(path), "")
    repo, _, wanted = name.partition(":")
    if repo.lower().endswith(".gguf") or not is_repo_name(repo):
        raise MTPError(f"{name} is neither a file nor a Hub name; name the GGUF with --gguf")
    try:
        files = Repo(repo).files
    except Unreachable:
        if not (cached := _cached(repo)):
            raise
        return cached[_choose(f"the downloaded part of {repo}", cached, wanted)]
    try:
        parts = _parts(_choose(repo, files, wanted), files)
        return [Path(hub.hf_hub_download(repo, part)) for part in parts][0]  # noqa: RUF015
    except Exception as error:  # the Hub's HTTP client raises kinds of its own
        raise explained(repo, None, error) from None


def _cached(repo: str) -> dict[str, Path]:
    """The repo's GGUF files in the Hub's cache, by name. A later download beats an earlier one."""
    snapshots = Path(hub.constants.HF_HUB_CACHE, f"models--{repo.replace('/', '--')}", "snapshots")
    folders = sorted(snapshots.glob("*"), key=lambda folder: folder.stat().st_mtime)
    found = ((folder, file) for folder in folders for file in folder.rglob("*.gguf"))
    return {file.relative_to(folder).as_posix(): file for folder, file in found if file.is_file()}


def _choose(place: str, files: Collection[str], wanted: str) -> str:
    models = [
        file
        for file in sorted(files)
        if file.lower().endswith(".gguf")
        and _parts(file, files)[0] == file
        and not _NOT_A_MODEL.search(file)
    ]
    quant = re.compile(rf"(^|[-./]){re.escape(wanted or DEFAULT_QUANT)}($|[-.])", re.IGNORECASE)
    fitting = models if len(models) == 1 and not wanted else list(filter(quant.search, models))
    if len(fitting) != 1:
        choice = ", ".join(fitting or models) or "another place's files"
        raise MTPError(
            f"{place} has no single {wanted or DEFAULT_QUANT} GGUF; "
            f"give --gguf a path, or REPO:FILE, with one of {choice}"
        )
    return fitting[0]


def _parts(file: str, files: Collection[str]) -> list[str]:
    whole = _PART.sub("", file)
    return [file] if whole == file else sorted(f for f in files if _PART.sub("", f) == whole)


def _names_in(folder: Path) -> list[str]:
    return [path.name for path in folder.iterdir()]
