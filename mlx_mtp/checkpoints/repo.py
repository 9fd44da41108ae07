"""Reads parts of a Hub repo's files without downloading them."""

import time
from collections.abc import Iterator
from contextlib import contextmanager
from copy import copy
from typing import Any

import huggingface_hub as hub
from huggingface_hub import errors
from huggingface_hub.utils import build_hf_headers, hf_raise_for_status, http_stream_backoff

from ..errors import MTPError, first_line
from .config import Config
from .folder import Checkpoint, parse_json
from .header import Header, parse_header
from .names import is_shard, stays_inside

TIMEOUT_SECONDS = 15
MAX_JSON_BYTES = 64_000_000
RETRIES, MAX_WAIT_SECONDS = 2, 5
BUSY = (429, 500, 502, 503, 504)


class NoSuchRepo(MTPError):
    """The Hub answers alike for a repo that does not exist and for one that is private."""


class Unreachable(MTPError):
    """The network failed, not the repo."""

    def __init__(self, name: str, cause: str, cure: str) -> None:
        super().__init__(f"{name} is not downloaded and {cause}; {cure}")
        self.cause = cause


class RangeIgnored(MTPError):
    """The server offers only whole files."""


class Repo(Checkpoint):
    """A checkpoint on the Hub. Making one asks for its list of files."""

    def __init__(self, name: str, revision: str | None = None) -> None:
        self.name, self.revision = name, revision
        self._parent, self.prefix = self, ""
        self._texts: dict[str, bytes] = {}  # of the JSON files, which many steps ask for
        try:
            info = _listing(name, revision)
        except Exception as error:  # the Hub's HTTP client raises kinds of its own
            raise explained(name, revision, error) from None
        self.commit = info.sha
        self.files = {s.rfilename: s.size for s in info.siblings or () if stays_inside(s.rfilename)}

    def __str__(self) -> str:
        return self.name

    @property
    def repo(self) -> str:
        return self.name

    @property
    def parent(self) -> "Repo":
        return self._parent

    def subfolder(self, name: str) -> "Repo":
        inner, start = copy(self), f"{name}/"
        inner._parent, inner.prefix = self, self.prefix + start
        inner.files = {
            file.removeprefix(start): size
            for file, size in self.files.items()
            if file.startswith(start)
        }
        return inner

    def shards(self) -> list[str]:
        return sorted(filter(is_shard, self.files))

    def has(self, file: str) -> bool:
        return file in self.files

    def size(self, file: str) -> int:
        return self.files[file] or 0

    def require_weights(self) -> None:
        if not self.shards():
            gguf = any(file.endswith(".gguf") for file in self.files)
            cure = f"name one of its GGUFs, as {self}:QUANT" if gguf else "name a repo that has one"
            raise MTPError(f"{self} holds no safetensors checkpoint; {cure}")

    def json(self, file: str) -> Config:
        if not self.has(file):
            return {}
        if (key := self.prefix + file) not in self._texts:
            self._texts[key] = self.read(file, MAX_JSON_BYTES)
        return parse_json(self._texts[key], f"{file} of {self}")

    def header(self, file: str) -> Header:
        try:
            return parse_header(lambda a, b: b"".join(self.span(file, a, b, 8)), self.size(file))
        except MTPError:
            raise
        except ValueError as error:
            raise MTPError(f"{file} of {self} is damaged ({error}); name another repo") from None

    def read(self, file: str, limit: int) -> bytes:
        content = bytearray()
        with self._get(file, {}) as response:
            for chunk in response.iter_bytes():
                content += chunk
                if len(content) > limit:
                    raise MTPError(f"{file} of {self} is over {limit:,} bytes; name another repo")
        return bytes(content)

    def span(self, file: str, start: int, end: int, spare: int) -> Iterator[bytes]:
        """Bytes `start` up to `end`. If the server ignores the range, up to `spare` are skipped."""
        headers = {"Range": f"bytes={start}-{end - 1}", "Accept-Encoding": "identity"}
        with self._get(file, headers) as response:
            ranged = response.headers.get("Content-Range", "").startswith(f"bytes {start}-")
            if not ranged and (response.status_code != 200 or start > spare):
                raise RangeIgnored(
                    f"the server of {self} does not send parts of files; "
                    f"run 'hf download {self}', which takes all of it, or name a head with --head"
                )
            at = start if ranged else 0
            for chunk in response.iter_bytes():
                yield chunk[max(start - at, 0) : max(end - at, 0)]
                at += len(chunk)
                if at >= end + ranged:  # a range is read to its end, which keeps the connection
                    break
            if at < end:
                raise EOFError(f"{file} ended early")

    @contextmanager
    def _get(self, file: str, headers: dict[str, str]) -> Iterator[Any]:
        try:
            with http_stream_backoff(
                "GET",
                hub.hf_hub_url(self.name, self.prefix + file, revision=self.revision),
                headers=build_hf_headers() | headers,
                timeout=hub.constants.HF_HUB_DOWNLOAD_TIMEOUT,
                max_retries=RETRIES,
                retry_on_exceptions=(),
            ) as response:
                hf_raise_for_status(response)
                # Checked, not pinned in the address: some mirrors serve only named revisions.
                commit = (*response.history, response)[0].headers.get("X-Repo-Commit")
                if commit and self.commit and commit != self.commit:
                    raise MTPError(f"{self} changed while it was being read; run this again")
                yield response
        except Exception as error:
            raise explained(self.name, self.revision, error) from None


def _listing(name: str, revision: str | None) -> hub.ModelInfo:
    """The Hub's client retries a download when the Hub is busy, but not this request."""
    attempt = 0
    while True:
        try:
            return hub.model_info(
                name, revision=revision, timeout=TIMEOUT_SECONDS, files_metadata=True
            )
        except errors.HfHubHTTPError as error:
            if error.response.status_code not in BUSY or attempt == RETRIES:
                raise
            asked = error.response.headers.get("Retry-After", "")
            time.sleep(min(int(asked) if asked.isdecimal() else 2**attempt, MAX_WAIT_SECONDS))
        attempt += 1


def explained(name: str, revision: str | None, error: Exception) -> MTPError:
    if isinstance(error, errors.LocalEntryNotFoundError) and isinstance(error.__cause__, Exception):
        error = error.__cause__  # the Hub's client words all failures of a download alike
    if isinstance(error, MTPError):
        return error
    if isinstance(error, errors.GatedRepoError):
        return MTPError(f"{name} is gated; accept its terms on the Hub, then run 'hf auth login'")
    if isinstance(error, errors.RevisionNotFoundError):
        return MTPError(f"{name} has no revision {revision!r}; check its branches on the Hub")
    if isinstance(error, errors.RemoteEntryNotFoundError):
        file = error.response.url.path.rpartition("/")[2]
        return MTPError(f"the Hub lists {file} in {name}, but does not send it; try again later")
    status = error.response.status_code if isinstance(error, errors.HfHubHTTPError) else None
    if status == 429:
        cause = "the Hub refuses so many requests (HTTP 429)"
        return Unreachable(name, cause, "wait a few minutes, or run 'hf auth login' for more")
    if status in BUSY:
        return Unreachable(name, f"the Hub has a fault (HTTP {status})", "try again later")
    if status in (401, 403, 404):
        return NoSuchRepo(
            f"{name} is not a folder here, and the Hub has no such model open to you; "
            "check the name, or run 'hf auth login' if it is private"
        )
    if isinstance(error, errors.OfflineModeIsEnabled):
        return Unreachable(name, "HF_HUB_OFFLINE is set", "unset it to fetch it")
    cause = f"the Hub cannot be reached ({first_line(error)})"
    return Unreachable(name, cause, "check the network, or name a local folder")
