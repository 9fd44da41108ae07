"""The prefix cache's copy on disk, which outlives the process and may be shared by several.

An entry is a small file that holds a text's tokens and names its data files. A data file holds the
keys and values of a span of tokens, or one snapshot. An entry takes over the files of the entry
that it has most in common with, so a conversation that grows writes each token once.

All files are NumPy archives, whose checksums show damage. They are written whole and then renamed,
with the folder locked. Readers take no lock: an entry that loses a file is a damaged one.
"""

import fcntl
import hashlib
import json
import logging
import os
import secrets
from collections import Counter, deque
from collections.abc import Iterator, Mapping
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, suppress
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any
from zipfile import BadZipFile

import numpy as np

from ..errors import MTPError, first_line
from ..files import atomic_path
from .copies import DrafterCache, first_tokens
from .entry import MAX_SNAPSHOTS, Prefix, Snapshot, shared_length, thinned
from .packing import pack, unpack
from .weights import digest_of

log = logging.getLogger("mlx_mtp")

FORMAT_VERSION = 1  # each version has a folder of its own
SPAN = 2048  # the most tokens in a data file, so that a short hit reads little
MAX_PENDING = 4  # prefixes that wait to be written, and so stay in memory
TARGET = ""  # the model's own keys and values, among those of the drafters

_DAMAGE = OSError, BadZipFile, EOFError, ValueError, LookupError, TypeError, AttributeError

Json = dict[str, Any]
Packed = tuple[Any, list[np.ndarray]]


@dataclass(frozen=True)
class _Entry:
    outline: Prefix  # with no arrays: enough to tell what a prompt would gain
    # For the model and each drafter: its `owner`, the positions `first` and `end`, the `layout` of
    # its caches, their `spans` as (file, start, end), and the file of any other `states`.
    series: dict[str, Json]
    snapshots: dict[int, str]

    @property
    def files(self) -> set[str]:
        spans = {span[0] for series in self.series.values() for span in series["spans"]}
        states = {series["states"] for series in self.series.values() if series["states"]}
        return spans | states | set(self.snapshots.values())


@dataclass(frozen=True)
class _Pending:
    """A prefix on its way to the disk. Its arrays are NumPy's, which need no device."""

    kind: str
    outline: Prefix
    series: dict[str, tuple[Json, list[np.ndarray], Packed | None]]
    snapshots: dict[int, Packed]


class DiskCache:
    def __init__(self, path: Path, max_bytes: int) -> None:
        self.folder, self.max_bytes = path / f"prefixes-v{FORMAT_VERSION}", max_bytes
        try:
            path.mkdir(parents=True, exist_ok=True)
            self.folder.mkdir(mode=0o700, exist_ok=True)
            (self.folder / "lock").touch(mode=0o600)
        except OSError as error:
            why = error.strerror or first_line(error)
            raise MTPError(f"cannot keep a cache in {path} ({why}); name another folder") from None
        self.written_bytes = 0
        self._entries: dict[str, _Entry] = {}  # by file name; a file never changes
        self._digests: dict[int, tuple[object, str]] = {}
        self._pending: deque[_Pending] = deque(maxlen=MAX_PENDING)
        self._writer = ThreadPoolExecutor(1, "cache writer")
        self._warned = False

    def read(
        self, kind: tuple[Any, ...], prompt: np.ndarray, least: int, owners: Mapping[str, object]
    ) -> Prefix | None:
        """The stored prefix that spares `prompt` the most, if that is at `least` so many tokens."""
        hits = []
        for name, entry in self._scan(_kind_name(kind)).items():
            shared = shared_length(entry.outline.tokens, prompt)
            hits.append((entry.outline.hit_length(shared, len(prompt)), name, entry))
        for length, name, entry in sorted(hits, key=lambda hit: -hit[0]):
            if length < least:
                break
            try:
                prefix = replace(self._load(entry, length, owners), kind=kind)
                os.utime(self.folder / name)
                return prefix
            except _DAMAGE:
                with suppress(OSError):
                    (self.folder / name).unlink()
        return None

    def write(self, prefix: Prefix) -> None:
        """Returns at once. If the writer falls behind, the oldest prefix that waits is left out."""
        caches = {TARGET: DrafterCache(None, len(prefix.tokens), prefix.kv, []), **prefix.drafters}
        try:
            series = {name: self._packed(cache) for name, cache in caches.items()}
            snapshots = {
                at: pack([s.states, [*s.hidden.items()]]) for at, s in prefix.snapshots.items()
            }
        except TypeError as error:
            return self._warn(error)
        outline = replace(prefix, kind=(), kv=[], drafters={}, snapshots={})
        self._pending.append(_Pending(_kind_name(prefix.kind), outline, series, snapshots))
        self._writer.submit(self._write_next)
        return None

    def flush(self) -> None:
        self._writer.submit(lambda: None).result()

    def _packed(self, cache: DrafterCache) -> tuple[Json, list[np.ndarray], Packed | None]:
        first = cache.length - max((layer.offset for layer in cache.kv), default=0)
        layout, arrays = pack(cache.kv)
        owner = None if cache.owner is None else self._digest(cache.owner)
        facts = {"owner": owner, "first": first, "end": cache.length, "layout": layout}
        return facts, arrays, pack(cache.states) if cache.states else None

    def _digest(self, owner: object) -> str:
        if id(owner) not in self._digests:
            self._digests[id(owner)] = owner, digest_of(owner)
        return self._digests[id(owner)][1]

    def _load(self, entry: _Entry, length: int, owners: Mapping[str, object]) -> Prefix:
        """As much of the entry as a hit of `length` needs."""
        caches = {}
        for name, series in entry.series.items():
            owner, end = owners.get(name), min(length, series["end"])
            foreign = name != TARGET and (not owner or self._digest(owner) != series["owner"])
            if foreign or (series["states"] and end < series["end"]) or end < series["first"]:
                continue
            parts = [
                [array[..., : min(stop, end) - start, :] for array in self._open(file)[1]]
                for file, start, stop in series["spans"]
                if start < end
            ]
            if parts or not series["spans"]:
                joined = [np.concatenate(layer, axis=-2) for layer in zip(*parts, strict=True)]
                kv = [
                    first_tokens(c, end - series["first"]) for c in unpack(series["layout"], joined)
                ]
                states = unpack(*self._open(series["states"])) if series["states"] else []
                caches[name] = DrafterCache(owner, end, kv, states)
        snapshots = {}
        if entry.snapshots:
            states, hidden = unpack(*self._open(entry.snapshots[length]))
            snapshots[length] = Snapshot(states, dict(hidden))
        return replace(
            entry.outline, kv=caches.pop(TARGET).kv, drafters=caches, snapshots=snapshots
        )

    def _scan(self, kind: str = "") -> dict[str, _Entry]:
        """The entries that are there now and can be read, of one kind or of all."""
        names = [path.name for path in self.folder.glob("*.entry")]
        known = {name: entry for name in names if (entry := self._entries.get(name))}
        for name in names:
            if name not in known and name.startswith(kind):
                with suppress(*_DAMAGE):
                    facts, [tokens] = self._open(name)
                    snapshots = {int(at): file for at, file in facts["snapshots"].items()}
                    stubs = dict.fromkeys(snapshots, Snapshot([], {}))
                    outline = Prefix((), tokens, [], {}, stubs, *facts["places"])
                    known[name] = _Entry(outline, facts["series"], snapshots)
        self._entries = known
        return {name: entry for name, entry in known.items() if name.startswith(kind)}

    def _open(self, name: str) -> Packed:
        with np.load(self.folder / Path(name).name) as archive:
            arrays = [archive[f"arr_{index}"] for index in range(len(archive.files) - 1)]
            return json.loads(archive["facts"].tobytes()), arrays

    # The rest runs on the writer's thread.

    def _write_next(self) -> None:
        if not self._pending:
            return
        pending = self._pending.popleft()
        try:
            with self._locked():
                try:
                    self._store(pending)
                finally:
                    self._evict()
        except OSError as error:
            self._warn(error)

    def _store(self, new: _Pending) -> None:
        tokens, packed = new.outline.tokens, [*new.snapshots.values()]
        size = sum(a.nbytes for _, arrays in packed for a in arrays)
        size += sum(
            a[..., : f["end"] - f["first"], :].nbytes
            for f, arrays, _ in new.series.values()
            for a in arrays
        )
        if size > self.max_bytes:
            return
        entries = self._scan(new.kind)
        shares = {name: shared_length(e.outline.tokens, tokens) for name, e in entries.items()}
        alike = [
            n for n, e in entries.items() if e.outline.quantised_at == new.outline.quantised_at
        ]
        parent, shared = _Entry(new.outline, {}, {}), 0
        if name := max(alike, key=shares.__getitem__, default=None):
            parent, shared = entries[name], shares[name]

        series = {}
        for name, (facts, arrays, states) in new.series.items():
            # A head's entry depends on the token after it.
            spans = _reusable(parent.series.get(name), facts, shared - (name != TARGET))
            for start in range(spans[-1][2] if spans else facts["first"], facts["end"], SPAN):
                end, first = min(start + SPAN, facts["end"]), facts["first"]
                part = [array[..., start - first : end - first, :] for array in arrays]
                spans.append((self._save(".data", None, part), start, end))
            series[name] = facts | {
                "spans": spans,
                "states": states and self._save(".data", *states),
            }
        snapshots = {at: file for at, file in parent.snapshots.items() if at <= shared}
        for at in new.snapshots.keys() - snapshots.keys():
            snapshots[at] = self._save(".data", *new.snapshots[at])
        while len(snapshots) > MAX_SNAPSHOTS:
            snapshots = thinned(snapshots, new.outline.breakpoints)
        places = [*new.outline.breakpoints], new.outline.continuation, new.outline.quantised_at
        facts = {"series": series, "snapshots": snapshots, "places": places}
        self._save(".entry", facts, [tokens], new.kind)
        for name in alike:
            if entries[name].outline.is_continued(shares[name]):
                (self.folder / name).unlink(missing_ok=True)

    def _save(self, suffix: str, facts: Any, arrays: list[np.ndarray], kind: str = "") -> str:
        path = self.folder / f"{kind}{secrets.token_hex(12)}{suffix}"
        with atomic_path(path) as partial:
            partial.touch(mode=0o600)
            with partial.open("wb") as file:
                text = json.dumps(facts, default=int).encode()
                np.savez(file, *arrays, facts=np.frombuffer(text, np.uint8))
                self.written_bytes += file.tell()
        return path.name

    def _evict(self) -> None:
        """Delete the files that no entry names, then the entries that were used longest ago."""
        entries = self._scan()
        stats = {p.name: p.stat() for p in self.folder.iterdir() if p.suffix in (".entry", ".data")}
        names = sorted(entries.keys() & stats.keys(), key=lambda name: stats[name].st_mtime_ns)
        files = {name: {name, *entries[name].files} & stats.keys() for name in names}
        users = Counter(file for own in files.values() for file in own)
        size = sum(stats[file].st_size for file in users)
        for name in names:
            if size <= self.max_bytes:
                break
            users.subtract(files[name])
            size -= sum(stats[file].st_size for file in files[name] if not users[file])
        for file in stats:
            if not users[file]:
                (self.folder / file).unlink(missing_ok=True)

    @contextmanager
    def _locked(self) -> Iterator[None]:
        with (self.folder / "lock").open("a") as lock:
            fcntl.flock(lock, fcntl.LOCK_EX)
            yield

    def _warn(self, error: Exception) -> None:
        if not self._warned:
            self._warned = True
            why = first_line(error)
            log.warning("warning: a prefix was not saved in %s (%s).", self.folder.parent, why)


def _kind_name(kind: tuple[Any, ...]) -> str:
    """Begins the names of the entries for these weights and KV settings."""
    weights, *settings = kind
    return hashlib.sha256(f"{weights.digest} {settings}".encode()).hexdigest()[:24] + "-"


def _reusable(old: Json | None, new: Json, shared: int) -> list[tuple[str, int, int]]:
    """The spans of an earlier entry that hold the start of a new one's keys and values."""
    if old is None or (old["owner"], old["first"]) != (new["owner"], new["first"]):
        return []
    end = min(shared, new["end"])
    return [(file, start, min(stop, end)) for file, start, stop in old["spans"] if start < end]
