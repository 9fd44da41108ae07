"""The prefix cache's copy on disk, which outlives the process and may be shared by several.

An entry is a small file that holds a text's tokens and names its data files. A data file holds the
keys and values of a span of tokens, or one snapshot. An entry takes over the files of the entry
that it has most in common with, so a conversation that grows writes each token once.

All files are NumPy archives, whose checksums show damage. Nobody takes a lock, so no process waits
for another. An entry that cannot be read, for whatever reason, is deleted.
"""

import hashlib
import io
import json
import logging
import math
import os
import secrets
import time
from collections import Counter, deque
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import suppress
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any
from weakref import WeakValueDictionary
from zipfile import ZipFile

import mlx.core as mx
import numpy as np

from ..background import in_background
from ..errors import MTPError, first_line
from ..files import SCRATCH_PREFIX, atomic_path
from .copies import DrafterCache, arrays_of, first_tokens
from .entry import MAX_SNAPSHOTS, Prefix, Snapshot, shared_length, thinned
from .packing import pack, unpack
from .weights import digest_of

log = logging.getLogger("mlx_mtp")

FORMAT_VERSION = 1  # each version has a folder of its own
SPAN = 2048  # the most tokens in a data file, so that a short hit reads little
MAX_PENDING = 4  # prefixes that wait to be written, and so stay in memory
WRITE_SECONDS = 600  # longer than any entry takes to write
TARGET = ""  # the model's own keys and values, among those of the drafters

Json = dict[str, Any]
Packed = tuple[Any, list[np.ndarray]]


@dataclass(frozen=True)
class _Entry:
    outline: Prefix  # with no arrays: enough to tell what a prompt would gain
    # For the model and each drafter: its `owner`, the positions `first` and `end`, the `layout` of
    # its caches, their `spans` as (file, start, end), and the file of any other `states`.
    series: dict[str, Json]
    snapshots: dict[int, str]
    files: frozenset[str] = frozenset()  # all the data files that it names


@dataclass(frozen=True)
class _Pending:
    """A prefix on its way to the disk. Its arrays are NumPy's, which need no device."""

    kind: str
    outline: Prefix
    series: dict[str, tuple[Json, list[np.ndarray], Packed | None]]
    snapshots: dict[int, Packed]

    @property
    def nbytes(self) -> int:
        return sum(a.nbytes for _, arrays in self.snapshots.values() for a in arrays) + sum(
            array[..., : facts["end"] - facts["first"], :].nbytes
            for facts, arrays, _ in self.series.values()
            for array in arrays
        )


class DiskCache:
    def __init__(self, path: Path, max_bytes: int) -> None:
        self.folder, self.max_bytes = path / f"prefixes-v{FORMAT_VERSION}", max_bytes
        try:
            self._make_folder()
            with atomic_path(self.folder / "probe") as probe:
                probe.touch()
            self.drop("probe")
        except OSError as error:
            why = error.strerror or first_line(error)
            raise MTPError(f"cannot keep a cache in {path} ({why}); name another folder") from None
        self.written_bytes = 0
        self._entries: dict[str, _Entry] = {}  # by file name; a file never changes
        self._undeletable: set[str] = set()
        self._digests: dict[int, tuple[object, str]] = {}
        self._pending: deque[_Pending] = deque(maxlen=MAX_PENDING)
        self._reads = WeakValueDictionary[tuple[str, int], Future[Prefix | None]]()
        self._writer = ThreadPoolExecutor(1, "cache writer")
        self._warned = False

    def read(
        self, kind: tuple[Any, ...], prompt: np.ndarray, least: int
    ) -> Future[Prefix | None] | None:
        """Start reading the entry that spares `prompt` the most, if that is at `least` so much.

        The result is None if it was damaged. Its drafters' owners are digests.
        """
        hits = [
            (
                entry.outline.hit_length(shared_length(entry.outline.tokens, prompt), len(prompt)),
                name,
            )
            for name, entry in self._scan(_kind_name(kind)).items()
        ]
        length, name = max(hits, default=(0, ""))
        if length < least:
            return None
        if not (reading := self._reads.get((name, length))):  # requests that begin alike share it
            reading = self._reads[name, length] = in_background(
                lambda: self._load_or_drop(kind, name, length)
            )
        return reading

    def drop(self, name: str) -> None:
        """Delete a file. An entry that cannot be deleted is still not used again."""
        try:
            (self.folder / name).unlink(missing_ok=True)
        except OSError:
            self._undeletable.add(name)

    def digest(self, owner: object) -> str:
        """What the files know a drafter's weights by."""
        if id(owner) not in self._digests:
            self._digests[id(owner)] = owner, digest_of(owner)
        return self._digests[id(owner)][1]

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
        owner = None if cache.owner is None else self.digest(cache.owner)
        facts = {"owner": owner, "first": first, "end": cache.length, "layout": layout}
        return facts, arrays, pack(cache.states) if cache.states else None

    def _load_or_drop(self, kind: tuple[Any, ...], name: str, length: int) -> Prefix | None:
        try:
            prefix = replace(self._load(self._entry(name), length), kind=kind, file=name)
        except Exception:
            self.drop(name)
            return None
        with suppress(OSError):
            os.utime(self.folder / name)
        return prefix

    def _load(self, entry: _Entry, length: int) -> Prefix:
        """As much of the entry as a hit of `length` needs."""
        caches = {}
        for name, series in entry.series.items():
            end = min(length, series["end"])
            too_early = series["spans"] and end < series["first"]  # a model may have only states
            if too_early or (series["states"] and end < series["end"]):
                continue
            parts = [
                [array[..., : min(stop, end) - start, :] for array in self._open(file)[1]]
                for file, start, stop in series["spans"]
                if start < end
            ]
            if parts or not series["spans"]:
                joined = [np.concatenate(layer, axis=-2) for layer in zip(*parts, strict=True)]
                if any(array.shape[-2] != end - series["first"] for array in joined):
                    raise ValueError("the spans do not add up")
                del parts
                kv = [
                    first_tokens(c, end - series["first"]) for c in unpack(series["layout"], joined)
                ]
                states = unpack(*self._open(series["states"])) if series["states"] else []
                caches[name] = DrafterCache(series["owner"], end, kv, states)
        snapshots = {}
        if entry.snapshots:
            states, hidden = unpack(*self._open(entry.snapshots[length]))
            snapshots[length] = Snapshot(states, dict(hidden))
        kv = caches.pop(TARGET).kv
        prefix = replace(entry.outline, kv=kv, drafters=caches, snapshots=snapshots)
        states = [array for own in snapshots.values() for array in arrays_of(own.states)]
        mx.eval(prefix.kv_arrays, states, [own.hidden for own in snapshots.values()])
        return prefix

    def _scan(self, kind: str = "") -> dict[str, _Entry]:
        """The entries that are there now and can be read, of one kind or of all."""
        names = {name for name in self._names() if name.endswith(".entry")}
        known = {name: entry for name, entry in self._entries.items() if name in names}
        for name in names - known.keys():
            if name.startswith(kind):
                try:
                    known[name] = self._entry(name)
                except Exception:
                    self.drop(name)
        self._entries = known
        return {name: entry for name, entry in known.items() if name.startswith(kind)}

    def _names(self) -> set[str]:
        try:
            names = {file.name for file in os.scandir(self.folder) if file.is_file()}
        except OSError:
            return set()
        return names - self._undeletable

    def _entry(self, name: str) -> _Entry:
        facts, [tokens] = self._open(name)
        series, snapshots = facts["series"], {int(at): f for at, f in facts["snapshots"].items()}
        breakpoints, *others = facts["places"]
        stubs = dict.fromkeys(snapshots, Snapshot([], {}))
        places: Any = [*map(int, breakpoints)], *map(int, others)
        outline = Prefix((), tokens.astype(np.int32).reshape(-1), [], {}, stubs, *places)
        files = {span[0] for own in series.values() for span in own["spans"]}
        files |= {own["states"] for own in series.values() if own["states"]}
        return _Entry(outline, series, snapshots, frozenset(files | {*snapshots.values()}))

    def _open(self, name: str) -> Packed:
        with ZipFile(self.folder / Path(name).name) as archive:
            # Read whole, since `np.load` would skip the checksum if a damaged shape were smaller.
            arrays = {key: np.load(io.BytesIO(archive.read(key))) for key in archive.namelist()}
        facts = json.loads(arrays.pop("facts.npy").tobytes())
        return facts, [arrays[f"arr_{index}.npy"] for index in range(len(arrays))]

    def _make_folder(self) -> None:
        self.folder.parent.mkdir(parents=True, exist_ok=True)
        self.folder.mkdir(mode=0o700, exist_ok=True)

    # The rest runs on the writer's thread.

    def _write_next(self) -> None:
        if not self._pending:
            return
        new = self._pending.popleft()
        try:
            self._make_folder()  # its owner may have deleted it, to forget the conversations
            try:
                if new.nbytes <= self.max_bytes:
                    self._store(new)
            finally:
                self._evict()
        except Exception as error:
            self._warn(error)

    def _store(self, new: _Pending) -> None:
        """The entry comes last, so that a kill or a full disk leaves only data that none names."""
        present, tokens = self._names(), new.outline.tokens
        entries = {
            name: entry
            for name, entry in self._scan(new.kind).items()
            if entry.outline.quantised_at == new.outline.quantised_at and entry.files <= present
        }
        shares = {name: shared_length(e.outline.tokens, tokens) for name, e in entries.items()}
        parent, shared = _Entry(new.outline, {}, {}), 0
        if name := max(shares, key=shares.__getitem__, default=None):
            parent, shared = entries[name], shares[name]
        with atomic_path(self.folder / f"{new.kind}{secrets.token_hex(12)}.entry") as partial:
            self._save(partial, self._save_arrays(new, parent, shared), [tokens])
        for name, entry in entries.items():
            if entry.outline.is_continued(shares[name]):
                self.drop(name)

    def _save_arrays(self, new: _Pending, parent: _Entry, shared: int) -> Json:
        """Write what the `parent` lacks. Returns the new entry's facts."""

        def save(layout: Any, arrays: list[np.ndarray]) -> str:
            self._save(path := self.folder / f"{secrets.token_hex(12)}.data", layout, arrays)
            return path.name

        series = {}
        for name, (facts, arrays, states) in new.series.items():
            # A head's entry depends on the token after it.
            spans = _reusable(parent.series.get(name), facts, shared - (name != TARGET))
            for start in range(spans[-1][2] if spans else facts["first"], facts["end"], SPAN):
                end, first = min(start + SPAN, facts["end"]), facts["first"]
                part = [array[..., start - first : end - first, :] for array in arrays]
                spans.append((save(None, part), start, end))
            series[name] = facts | {"spans": spans, "states": states and save(*states)}
        snapshots = {at: file for at, file in parent.snapshots.items() if at <= shared}
        for at in new.snapshots.keys() - snapshots.keys():
            snapshots[at] = save(*new.snapshots[at])
        while len(snapshots) > MAX_SNAPSHOTS:
            snapshots = thinned(snapshots, new.outline.breakpoints)
        places = [*new.outline.breakpoints], new.outline.continuation, new.outline.quantised_at
        return {"series": series, "snapshots": snapshots, "places": places}

    def _save(self, path: Path, facts: Any, arrays: list[np.ndarray]) -> None:
        path.touch(mode=0o600)
        with path.open("wb") as file:
            text = json.dumps(facts, default=int).encode()
            np.savez(file, *arrays, facts=np.frombuffer(text, np.uint8))
            self.written_bytes += file.tell()

    def _evict(self) -> None:
        """Delete the files that no entry names, then the entries that were used longest ago."""
        stats = {}
        for name in self._names():
            with suppress(OSError):
                stats[name] = (self.folder / name).stat()
        # Another process may be writing an entry. Then the newest unnamed files may be its data.
        writing = any(self.folder.glob(f"{SCRATCH_PREFIX}*"))
        spared_since = time.time() - WRITE_SECONDS if writing else math.inf
        entries = self._scan()
        names = sorted(entries.keys() & stats.keys(), key=lambda name: stats[name].st_mtime_ns)
        files = {name: {name, *entries[name].files} & stats.keys() for name in names}
        users = Counter(file for own in files.values() for file in own)
        size = sum(stats[file].st_size for file in users)
        for name in names:
            if size <= self.max_bytes:
                break
            users.subtract(files[name])
            size -= sum(stats[file].st_size for file in files[name] if not users[file])
        named = {file for entry in entries.values() for file in entry.files}
        for file, stat in stats.items():
            unused = file not in named and stat.st_mtime < spared_since and file.endswith(".data")
            if not users[file] and (file in users or unused):
                self.drop(file)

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
