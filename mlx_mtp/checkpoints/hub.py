"""Turns a folder or a Hub name into a folder on this machine."""

import errno
import logging
import warnings
from collections.abc import Callable, Sequence
from pathlib import Path

import huggingface_hub as hub
from huggingface_hub.utils import filter_repo_objects
from mlx_lm.utils import DEFAULT_ALLOW_PATTERNS

from ..errors import MTPError, first_line
from .config import Config
from .downloads import download_file
from .folder import Folder, check_weights
from .mtplx import PAIR, bundled_part, model_in
from .names import SIDE_FILES, is_shard, local_path
from .ngram_table import ngram_table_bytes
from .repo import Repo, explained

log = logging.getLogger("mlx_mtp")

TOKENIZER_FILES = ("tokenizer.json", "vocab.json", "*.model", "*.tiktoken")

# Given a model's config and the size of its weights (0 if unknown) before they are downloaded.
Vet = Callable[[Config, int], object]


def model_files() -> list[str]:
    """What to download of a model's repo: what mlx-lm does, and the side files that it skips."""
    return [*DEFAULT_ALLOW_PATTERNS, *SIDE_FILES]


def locate(
    name: str | Path, patterns: Sequence[str], revision: str | None = None, vet: Vet | None = None
) -> Path:
    """`name` if it exists here, else the Hub's cached copy of the files that match `patterns`."""
    if path := local_path(name):
        return model_in(Folder(path)).path
    name, repo = str(name), None
    try:
        repo = Repo(name, revision)
        return _download(repo, patterns, vet)
    except Exception as error:  # the Hub's HTTP client raises kinds of its own
        failure = unstorable(name, error) or explained(name, revision, error)
    # A partial download would fail later, with a message that hides this cause.
    cached = downloaded(name, revision)
    needs_tokenizer = "tokenizer.model" in patterns
    if cached is None or _completeness(cached) < (True, needs_tokenizer):
        raise failure
    if repo is not None:
        log.warning("warning: using an earlier download, since %s", failure)
    return cached


def unstorable(name: str, error: Exception) -> MTPError | None:
    """The message for a download that failed on this machine's side."""
    if getattr(error, "errno", None) not in (errno.ENOSPC, errno.EDQUOT, errno.EACCES, errno.EROFS):
        return None
    return MTPError(
        f"cannot store {name} in {hub.constants.HF_HUB_CACHE} ({first_line(error)}); "
        "make room there, or set HF_HOME to another folder"
    )


def hub_cache(name: str) -> Path:
    return Path(hub.constants.HF_HUB_CACHE, f"models--{name.replace('/', '--')}")


def downloaded(name: str, revision: str | None = None) -> Path | None:
    """The repo's folder in the Hub's cache, if it has any weights.

    An update that was cut short leaves `main` at a partial snapshot. An older one may be whole.
    """
    root = hub_cache(name)
    refs = {
        ref.relative_to(root / "refs").as_posix(): ref.read_text().strip()
        for ref in root.glob("refs/**/*")
        if ref.is_file()
    }
    commit = refs.get(revision or "main", revision)
    snapshots = [root / "snapshots" / commit] if commit else []
    if commit and revision in (None, "main"):
        older = (path for path in root.glob("snapshots/*") if path.name not in refs.values())
        snapshots += sorted(older, key=lambda path: -path.stat().st_mtime)
    folders = (model_in(Folder(snapshot)).path for snapshot in snapshots)
    return max(
        (f for f in folders if any(f.glob("*.safetensors"))), key=_completeness, default=None
    )


def _completeness(path: Path) -> tuple[bool, bool, bool]:
    """Whether a download has its config and all its shards, a tokenizer, and a side file."""
    folder = Folder(path)
    try:
        check_weights(folder)
    except MTPError:
        return False, False, False
    has_tokenizer = any(any(path.glob(pattern)) for pattern in TOKENIZER_FILES)
    return folder.has("config.json"), has_tokenizer, any(map(folder.has, SIDE_FILES))


def _download(repo: Repo, patterns: Sequence[str], vet: Vet | None) -> Path:
    # File by file: `snapshot_download` needs an endpoint that some mirrors lack.
    model, assistant = model_in(repo), bundled_part(repo, "assistant")
    model.require_weights()
    files = [
        part.prefix + file
        for part in filter(None, (assistant, model))
        for file in filter_repo_objects(part.files, allow_patterns=list(patterns))
    ]
    files += [PAIR] * (model is not repo)
    config_file = f"{model.prefix}config.json"
    paths = {f: hub.try_to_load_from_cache(repo.name, f, revision=repo.commit) for f in files}
    missing = [file for file in paths if not isinstance(paths[file], str)]
    if missing:
        log.info("Fetching %s...", repo)
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Not enough free disk space")  # an error will say so
        # The shards come last, so that a download that has them all lacks nothing else.
        for file in sorted(
            missing, key=lambda f: (f != config_file, is_shard(f.removeprefix(model.prefix)))
        ):
            if vet and file != config_file and config_file in paths:
                config = Folder(Path(str(paths[config_file])).parent).json("config.json")
                size = sum(map(model.size, model.shards()))
                vet(config, max(0, size - ngram_table_bytes(model)))
                vet = None
            paths[file] = download_file(repo, file)
    return Path(str(paths[files[0]])).parents[files[0].count("/")] / model.prefix
