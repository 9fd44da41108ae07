"""Turns a folder or a Hub name into a folder on this machine."""

import errno
import logging
import os
import warnings
from collections.abc import Callable, Sequence
from pathlib import Path

import huggingface_hub as hub
from huggingface_hub import errors
from huggingface_hub.utils import filter_repo_objects, validate_repo_id
from mlx_lm.utils import DEFAULT_ALLOW_PATTERNS

from ..errors import MTPError, first_line
from .config import Config
from .folder import Folder
from .names import SIDE_FILES
from .repo import Repo, explained

log = logging.getLogger("mlx_mtp")

# Given a model's config and the size of its weights (0 if unknown) before they are downloaded.
Vet = Callable[[Config, int], object]


def model_files() -> list[str]:
    """What to download of a model's repo: what mlx-lm does, and the side files that it skips."""
    return [*DEFAULT_ALLOW_PATTERNS, *SIDE_FILES]


def local_path(name: str | Path) -> Path | None:
    """`name` if it exists here, and None if it is a Hub name."""
    name = str(name)
    path = Path(os.path.expanduser(name))  # noqa: PTH111 (Path's own raises on an unknown user)
    if name and path.exists():
        return path
    if not is_repo_name(name):
        raise MTPError(
            f"{name!r} is neither a folder nor a Hub name; check the path, or write owner/model"
        )
    return None


def is_repo_name(name: str) -> bool:
    try:
        validate_repo_id(name)
    except errors.HFValidationError:
        return False
    return True


def locate(
    name: str | Path, patterns: Sequence[str], revision: str | None = None, vet: Vet | None = None
) -> Path:
    """`name` if it exists here, else the Hub's cached copy of the files that match `patterns`."""
    if path := local_path(name):
        return path
    name = str(name)
    try:
        return _download(Repo(name, revision), patterns, vet)
    except Exception as error:  # the Hub's HTTP client raises kinds of its own
        if refusal := unstorable(name, error):
            raise refusal from None
        if cached := downloaded(name, revision):
            return cached
        raise explained(name, revision, error) from None


def unstorable(name: str, error: Exception) -> MTPError | None:
    """The message for a download that failed on this machine's side."""
    if getattr(error, "errno", None) not in (errno.ENOSPC, errno.EDQUOT, errno.EACCES, errno.EROFS):
        return None
    return MTPError(
        f"cannot store {name} in {hub.constants.HF_HUB_CACHE} ({first_line(error)}); "
        "make room there, or set HF_HOME to another folder"
    )


def downloaded(name: str, revision: str | None = None) -> Path | None:
    """The repo's folder in the Hub's cache, if it has any weights."""
    for file in ("config.json", "mtp.safetensors"):
        if isinstance(path := hub.try_to_load_from_cache(name, file, revision=revision), str):
            folder = Path(path).parent
            if any(folder.glob("*.safetensors")):
                return folder
    return None


def repo_of(folder: Path) -> str | None:
    """The repo that a folder in the Hub's cache is a copy of."""
    parent = folder.absolute().parent
    kind, _, name = parent.parent.name.partition("--")
    name = name.replace("--", "/")
    return name if (kind, parent.name) == ("models", "snapshots") and is_repo_name(name) else None


def _download(repo: Repo, patterns: Sequence[str], vet: Vet | None) -> Path:
    # File by file: `snapshot_download` needs an endpoint that some mirrors lack.
    repo.require_weights()
    files = list(filter_repo_objects(repo.files, allow_patterns=list(patterns)))
    paths = {f: hub.try_to_load_from_cache(repo.name, f, revision=repo.commit) for f in files}
    missing = [file for file in files if not isinstance(paths[file], str)]
    if missing:
        log.info("Fetching %s...", repo)
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Not enough free disk space")  # an error will say so
        for file in sorted(missing, key=lambda file: file != "config.json"):
            if vet and file != "config.json" and "config.json" in paths:
                config = Folder(Path(str(paths["config.json"])).parent).json("config.json")
                vet(config, sum(repo.size(shard) or 0 for shard in repo.shards()))
                vet = None
            paths[file] = hub.hf_hub_download(repo.name, file, revision=repo.revision)
    return Path(str(paths[files[0]])).parents[files[0].count("/")]
