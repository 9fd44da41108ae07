"""Turns a folder or a Hub name into a folder on this machine."""

import errno
import logging
import os
import warnings
from collections.abc import Sequence
from pathlib import Path

import huggingface_hub as hub
from huggingface_hub import errors
from huggingface_hub.utils import filter_repo_objects, validate_repo_id

from ..errors import MTPError, first_line

log = logging.getLogger("mlx_mtp")

TIMEOUT_SECONDS = 15


def locate(name: str | Path, patterns: Sequence[str], revision: str | None = None) -> Path:
    """`name` if it exists here, else the Hub's cached copy of the files that match `patterns`."""
    name = str(name)
    path = Path(os.path.expanduser(name))  # noqa: PTH111 (Path's own raises on an unknown user)
    if name and path.exists():
        return path
    try:
        validate_repo_id(name)
    except errors.HFValidationError:
        raise MTPError(
            f"{name!r} is neither a folder nor a Hub name; check the path, or write owner/model"
        ) from None
    try:
        return _download(name, patterns, revision)
    except Exception as error:  # the Hub's HTTP client raises kinds of its own
        if getattr(error, "errno", None) in (errno.ENOSPC, errno.EDQUOT, errno.EACCES, errno.EROFS):
            raise MTPError(
                f"cannot store {name} in {hub.constants.HF_HUB_CACHE} ({first_line(error)}); "
                "make room there, or set HF_HOME to another folder"
            ) from None
        if cached := _cached(name, revision):
            return cached
        raise _explained(name, revision, error) from None


def _download(name: str, patterns: Sequence[str], revision: str | None) -> Path:
    # File by file: `snapshot_download` needs an endpoint that some mirrors lack.
    info = hub.model_info(name, revision=revision, timeout=TIMEOUT_SECONDS)
    listed = [sibling.rfilename for sibling in info.siblings or ()]
    files = list(filter_repo_objects(listed, allow_patterns=list(patterns)))
    if not files:
        raise MTPError(f"{name} holds no safetensors checkpoint; name a repo that has one")
    paths = {file: hub.try_to_load_from_cache(name, file, revision=info.sha) for file in files}
    missing = [file for file in files if not isinstance(paths[file], str)]
    if missing:
        log.info("Fetching %s...", name)
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Not enough free disk space")  # an error will say so
        for file in missing:
            paths[file] = hub.hf_hub_download(name, file, revision=revision)
    return Path(str(paths[files[0]])).parents[files[0].count("/")]


def _cached(name: str, revision: str | None) -> Path | None:
    for file in ("config.json", "mtp.safetensors"):
        if isinstance(path := hub.try_to_load_from_cache(name, file, revision=revision), str):
            folder = Path(path).parent
            if any(folder.glob("*.safetensors")):
                return folder
    return None


def _explained(name: str, revision: str | None, error: Exception) -> MTPError:
    if isinstance(error, MTPError):
        return error
    if isinstance(error, errors.GatedRepoError):
        return MTPError(f"{name} is gated; accept its terms on the Hub, then run 'hf auth login'")
    if isinstance(error, errors.RevisionNotFoundError):
        return MTPError(f"{name} has no revision {revision!r}; check its branches on the Hub")
    if isinstance(error, errors.HfHubHTTPError) and error.response.status_code in (401, 403, 404):
        return MTPError(
            f"{name} is not a folder here, and the Hub has no such model open to you; "
            "check the name, or run 'hf auth login' if it is private"
        )
    if isinstance(error, errors.OfflineModeIsEnabled):
        return MTPError(f"{name} is not downloaded and HF_HUB_OFFLINE is set; unset it to fetch it")
    return MTPError(
        f"{name} is not downloaded and the Hub cannot be reached ({first_line(error)}); "
        "check the network, or name a local folder"
    )
