"""Finds the GGUF that a user names, here or on the Hub, and the head files that go with it."""

import logging
import os
import re
from collections.abc import Callable, Collection
from contextlib import suppress
from pathlib import Path, PurePosixPath
from tempfile import TemporaryDirectory

import huggingface_hub as hub

from ...errors import MTPError
from ..downloads import download_file
from ..hub import unstorable
from ..names import folder_of, is_repo_name, repo_of
from ..repo import Repo, Unreachable, explained
from .file import PART, Gguf, Table, is_gguf, joined, part_names, read_gguf, read_table

log = logging.getLogger("mlx_mtp")

DEFAULT_QUANT = "Q4_K_M"  # as in llama.cpp
# The amounts of a remote file to read, until its tables have ended.
TABLE_BYTES = (1 << 20, 16 << 20, 128 << 20)

# Projectors, calibration data, drafters, and the "._" files that macOS leaves on other disks.
_NOT_A_MODEL = re.compile(r"mmproj|imatrix|(^|/)((mtp|dflash\d?|eagle3|dspark)-|\._)", re.I)
_HEAD = re.compile(r"(^|/)mtp-[^/]*\.gguf$", re.I)
_QUANT_ONWARDS = re.compile(r"([-._](ud-|i1-)?([it]?q\d|b?f16|f32|mxfp4).*)?\.gguf$")


def names_gguf(name: str | Path) -> bool:
    """Whether `name` is a GGUF, a folder of them, REPO:QUANT, or a repo whose name ends in GGUF."""
    path = _local(name)
    if path.is_dir():
        return not any(path.glob("*.safetensors")) and any(map(is_gguf, path.glob("*.*")))
    repo, colon, _ = str(name).partition(":")
    return is_gguf(path) or (is_repo_name(repo) and (bool(colon) or repo.lower().endswith("-gguf")))


def find_gguf(
    name: str | Path, revision: str | None = None, vet: Callable[[Gguf], None] | None = None
) -> Path:
    """The first part of the GGUF, downloaded if need be. `vet` may refuse it before a download."""
    found = _find(name, revision)
    if isinstance(found, Path):
        return found
    repo, file = found
    try:
        if not _is_downloaded(repo, file):
            if vet:
                vet(_remote(repo, file))
            log.info("Fetching %s of %s...", file, repo)
        path = _download(repo, file)
        heads = _heads_for(file, repo.files)
        if heads and not read_gguf(path).has_head:
            _download(repo, heads[0])
        return path
    except Exception as error:  # the Hub's HTTP client raises kinds of its own
        raise unstorable(repo.name, error) or explained(repo.name, revision, error) from None


def preview_gguf(name: str | Path) -> tuple[Gguf, Gguf | None]:
    """The GGUF's tables, without a download. For one on the Hub, those of its head file too."""
    found = _find(name, None)
    if isinstance(found, Path):
        return read_gguf(found), None
    repo, file = found
    if _is_downloaded(repo, file):
        return read_gguf(_download(repo, file)), None
    model, heads = _remote(repo, file), _heads_for(file, repo.files)
    return model, _remote(repo, heads[0]) if heads and not model.has_head else None


def heads_beside(path: Path) -> list[Path]:
    """The `mtp-*.gguf` files that may be this model's, the likeliest first."""
    root = folder_of(path)
    found = root.glob("**/*.gguf" if repo_of(root) else "*.gguf")
    files = [file.relative_to(root).as_posix() for file in found]
    return [root / file for file in _heads_for(path.relative_to(root).as_posix(), files)]


def _local(name: str | Path) -> Path:
    return Path(os.path.expanduser(name))  # noqa: PTH111 (Path's own raises on an unknown user)


def _find(name: str | Path, revision: str | None) -> Path | tuple[Repo, str]:
    path = _local(name).absolute()
    if path.is_file():
        return read_gguf(path).path
    if path.is_dir():
        return path / _choose(name, [file.name for file in path.iterdir()], "")
    owner, _, wanted = str(name).partition(":")
    if owner.lower().endswith(".gguf") or not is_repo_name(owner):
        raise MTPError(
            f"{name} is neither a file nor a Hub name; check the path, or write REPO:QUANT"
        )
    try:
        repo = Repo(owner, revision)
    except Unreachable:
        if revision or not (cached := _cached(owner)):
            raise
        return cached[_choose(f"the downloaded part of {owner}", cached, wanted)]
    return repo, _choose(owner, repo.files, wanted)


def _is_downloaded(repo: Repo, file: str) -> bool:
    found = (
        hub.try_to_load_from_cache(repo.name, f, revision=repo.commit) for f in part_names(file)
    )
    return all(isinstance(path, str) for path in found)


def _download(repo: Repo, file: str) -> Path:
    paths = [download_file(repo, part) for part in part_names(file)]
    return Path(paths[0])


def _remote(repo: Repo, file: str) -> Gguf:
    """Its tensors cannot be read."""
    if missing := next((part for part in part_names(file) if not repo.has(part)), None):
        raise MTPError(f"{repo} lacks {missing}; choose another quantisation")
    parts = part_names(file)
    return joined(
        [Path(repo.name, part) for part in parts], [_remote_table(repo, p) for p in parts]
    )


def _remote_table(repo: Repo, file: str) -> Table:
    """The reader wants a whole file, so it gets the first bytes and a hole for the rest."""
    url = hub.hf_hub_url(repo.name, file, revision=repo.revision)
    size, have = repo.size(file) or hub.get_hf_file_metadata(url).size or 0, 0
    with TemporaryDirectory() as folder, (path := Path(folder, "table")).open("wb") as sparse:
        sparse.truncate(size)
        for end in sorted({min(size, limit) for limit in TABLE_BYTES}):
            sparse.writelines(repo.span(file, have, end, spare=have))
            sparse.flush()
            have = end
            with suppress(MTPError):
                if (table := read_table(path)).size <= end + 64:  # the tensors' alignment
                    return table
    raise MTPError(f"{file} of {repo} is not a GGUF that can be read; choose another")


def _cached(repo: str) -> dict[str, Path]:
    """The repo's GGUF files in the Hub's cache, by name. A later download beats an earlier one."""
    snapshots = Path(hub.constants.HF_HUB_CACHE, f"models--{repo.replace('/', '--')}", "snapshots")
    folders = sorted(snapshots.glob("*"), key=lambda folder: folder.stat().st_mtime)
    found = ((folder, file) for folder in folders for file in folder.rglob("*.gguf"))
    return {file.relative_to(folder).as_posix(): file for folder, file in found if file.is_file()}


def model_files_among(files: Collection[str]) -> list[str]:
    ggufs = (file for file in files if file.lower().endswith(".gguf"))
    return sorted({part_names(file)[0] for file in ggufs if not _NOT_A_MODEL.search(file)})


def _choose(place: str | Path, files: Collection[str], wanted: str) -> str:
    if wanted in files:  # which may be a head's file
        return part_names(wanted)[0]
    models = model_files_among(files)
    quant = re.compile(rf"(^|[-./]){re.escape(wanted or DEFAULT_QUANT)}($|[-.])", re.IGNORECASE)
    fitting = models if len(models) == 1 and not wanted else list(filter(quant.search, models))
    if len(fitting) != 1:
        choice = ", ".join(fitting or models) or "another place's files"
        raise MTPError(
            f"{place} has no single {wanted or DEFAULT_QUANT} GGUF; "
            f"give a file's path, or REPO:FILE, with one of {choice}"
        )
    return fitting[0]


def _heads_for(model: str, files: Collection[str]) -> list[str]:
    """Where several models lie together, a head must bear its model's name, as shapes may agree."""
    alone = {model_name(file) for file in model_files_among(files)} <= {model_name(model)}
    heads = sorted(filter(_HEAD.search, files))
    own = [head for head in heads if model_name(head) == model_name(model)] or heads * alone
    # Of a head's quantisations, the model's own is best, and then the smallest that loses nothing.
    quant = _plain(model).removeprefix(model_name(model))
    return sorted(
        own, key=lambda head: (not _plain(head).endswith(quant), "q8_0" not in head.lower())
    )


def _plain(file: str) -> str:
    return PART.sub(".gguf", PurePosixPath(file).name).lower()


def model_name(file: str) -> str:
    """The model's name, without its quantisation or the words that mark a head."""
    return re.sub(r"^mtp-|-(mtp|assistant)\b", "", _QUANT_ONWARDS.sub("", _plain(file)))
