"""The prefix cache: earlier requests' caches, so that a prompt is read only from where it is new.

Keys and values can be trimmed to any token. Recurrent states and sliding windows cannot, so a
model that has them resumes only at a snapshot. Snapshots are taken at breakpoints, where later
prompts are expected to part from this one.
"""

import math
from collections.abc import Iterable, Mapping, Sequence
from concurrent.futures import Future
from dataclasses import replace
from pathlib import Path
from typing import Any, NamedTuple

import mlx.core as mx
import numpy as np

from ..errors import require_number
from .copies import DrafterCache, arrays_of, first_tokens
from .disk import DiskCache
from .entry import MAX_SNAPSHOTS, MIN_HIT, Prefix, Snapshot, shared_length, thinned
from .rollback import Caches

MAX_PREFIXES = 64  # each is compared with every prompt
MAX_OPENER = 16  # tokens that open a reply, and that a template may drop from the next prompt


class Hit(NamedTuple):
    prefix: Prefix | None = None
    length: int = 0  # tokens that need not be read
    shared: int = 0  # the most tokens that any prefix has in common with the prompt


class PrefixCache:
    """Pass one as `prefix_cache` to each call. It holds at most `max_bytes`, snapshots included.

    What it holds is never written to, so no failure of a later generation can spoil it. With a
    `path`, it also keeps up to `max_disk_bytes` in that folder, for later processes.
    """

    def __init__(
        self,
        max_bytes: int = 8 * 2**30,
        path: str | Path | None = None,
        max_disk_bytes: int = 32 * 2**30,
    ) -> None:
        require_number("max_bytes", max_bytes, 0)
        require_number("max_disk_bytes", max_disk_bytes, 0)
        self.disk = None if path is None else DiskCache(Path(path).expanduser(), max_disk_bytes)
        self.max_bytes, self.max_prefixes = max_bytes, MAX_PREFIXES
        self._prefixes: list[Prefix] = []  # the oldest first

    @property
    def nbytes(self) -> int:
        snapshots = {s for prefix in self._prefixes for s in prefix.snapshots.values()}
        return sum(p.kv_bytes for p in self._prefixes) + sum(s.nbytes for s in snapshots)

    @property
    def keeps_anything(self) -> bool:
        return self.max_bytes > 0 or self.disk is not None

    def flush(self) -> None:
        """Wait until what is on its way to the disk is there. Python's exit waits for it too."""
        if self.disk:
            self.disk.flush()

    def shrink(self, max_bytes: int) -> None:
        """Forget the oldest texts until no more than `max_bytes` are held in memory."""
        while self._prefixes and self.nbytes > max_bytes:
            del self._prefixes[0]

    def find(self, kind: tuple[Any, ...], prompt: np.ndarray, others: Iterable[Prefix] = ()) -> Hit:
        """The longest hit, among the prefixes held and these `others`."""
        shares = {
            prefix: shared_length(prefix.tokens, prompt)
            for prefix in (*self._prefixes, *others)
            if prefix.kind == kind
        }
        ranks = {p: (p.hit_length(n, len(prompt)), p.is_continued(n)) for p, n in shares.items()}
        if not ranks:
            return Hit()
        best = max(ranks, key=ranks.__getitem__)
        return Hit(best, ranks[best][0], max(shares.values()))

    def take(self, kind: tuple[Any, ...], prompt: np.ndarray, others: Sequence[Prefix]) -> Hit:
        """`find`. A prefix that the prompt continues leaves, and its memory is reused."""
        prefix, *_ = hit = self.find(kind, prompt, others)
        if prefix in self._prefixes and prefix.is_continued(shared_length(prefix.tokens, prompt)):
            self._prefixes.remove(prefix)
        return hit

    def drop(self, tokens: np.ndarray, file: str | None) -> None:
        """Forget the prefix with this very array of tokens, and its file."""
        self._prefixes = [prefix for prefix in self._prefixes if prefix.tokens is not tokens]
        if file and self.disk:
            self.disk.drop(file)

    def put(self, prefix: Prefix | None) -> None:
        if prefix and self.disk:
            self.disk.write(prefix)
        while prefix and prefix.nbytes > self.max_bytes:
            prefix = prefix.smaller(self.max_bytes)
        if prefix:
            mx.eval(prefix.kv_arrays)
            self._prefixes = [*self._prefixes, prefix][-self.max_prefixes :]
            self.shrink(self.max_bytes)


class PrefixTracker:
    """One request's side of the prefix cache: where it resumes, and the snapshots on its way."""

    def __init__(
        self,
        store: PrefixCache,
        kind: tuple[Any, ...],
        caches: Caches,
        prompt: Sequence[int],
        breakpoints: Sequence[int],
    ) -> None:
        self.store, self.kind, self._caches = store, kind, caches
        self.prompt = np.array(prompt, np.int32)
        self._breakpoints = [point for point in breakpoints if MIN_HIT <= point < len(prompt)]
        openers = [point for point in self._breakpoints if point >= len(prompt) - MAX_OPENER]
        self._continuation = max(openers, default=len(prompt) - 1)
        self._breakpoints.append(len(prompt) - 1)
        self._keeps_snapshots = not caches.trimmable and store.keeps_anything
        self._snapshots: dict[int, Snapshot] = {}
        self._snapshot_room = math.inf  # bytes
        self._reading: Future[Prefix | None] | None = None
        self._source: tuple[np.ndarray, str | None] | None = None  # of the prefix that it took

    def fetch(self) -> bool:
        """Whether `resume` can begin. If the disk has a better prefix, it is read meanwhile."""
        damaged = self._reading and self._reading.done() and not self._stored
        if self.store.disk and (damaged or not self._reading):
            least = self.store.find(self.kind, self.prompt).length + MIN_HIT
            self._reading = self.store.disk.read(self.kind, self.prompt, least)
        return self._reading is None or self._stored is not None

    @property
    def _stored(self) -> Prefix | None:
        return self._reading.result() if self._reading and self._reading.done() else None

    def distrust(self) -> bool:
        """Drop the prefix that it resumed from, if there is one."""
        if self._source:
            self.store.drop(*self._source)
        return self._source is not None

    def resume(
        self, others: Sequence[Prefix], owners: Mapping[str, object]
    ) -> tuple[int, dict[int, mx.array], Mapping[str, DrafterCache]]:
        """Fill the caches. Returns their length, the last token's states and the drafters'.

        `owners` has the weights of each drafter whose cache is wanted.
        """
        if (disk := self.store.disk) and (stored := self._stored):
            drafters = {
                name: replace(cache, owner=owners[name])
                for name, cache in stored.drafters.items()
                if owners.get(name) and disk.digest(owners[name]) == cache.owner
            }
            others, self._reading = [*others, replace(stored, drafters=drafters)], None
        prefix, length, shared = self.store.take(self.kind, self.prompt, others)
        if shared - length >= MIN_HIT:  # where one prompt has parted, others will
            self._breakpoints.append(shared)
        if prefix is None or length <= 0:
            return 0, {}, {}
        self._source = prefix.tokens, prefix.file
        if self._keeps_snapshots:
            self._snapshots = {at: s for at, s in prefix.snapshots.items() if at <= length}
        snapshot = prefix.snapshots.get(length, Snapshot([], {}))
        self._caches.restore(
            [first_tokens(cache, length) for cache in prefix.kv], snapshot.states, length
        )
        return length, snapshot.hidden, prefix.drafters

    def next_breakpoint(self, position: int) -> float:
        """Where the prefill's next chunk has to end."""
        points = self._breakpoints if self._keeps_snapshots else ()
        return min((point for point in points if point > position), default=math.inf)

    def take_snapshot(self, length: int, hidden: dict[int, mx.array]) -> None:
        """Call between passes. It does nothing for a model that needs no snapshots."""
        if not self._keeps_snapshots or length in self._snapshots or length < MIN_HIT:
            return
        self._snapshots[length] = self._snapshot(hidden)
        self.fit_snapshots(self._snapshot_room)

    def fit_snapshots(self, room: float) -> int:
        """Hold no more than so many bytes of them, from now on. Returns the bytes held."""
        self._snapshot_room = room
        size = max((snapshot.nbytes for snapshot in self._snapshots.values()), default=0) or 1
        most = min(MAX_SNAPSHOTS, max(3, self.store.max_bytes // 2 // size), room / size)
        while len(self._snapshots) > max(0, most):
            self._snapshots = thinned(self._snapshots, self._breakpoints)
        return size * len(self._snapshots)

    def prefix(
        self,
        tokens: Sequence[int],
        hidden: dict[int, mx.array],
        drafters: Mapping[str, DrafterCache],
        quantised_at: int,
    ) -> Prefix:
        """The caches as they are now. Call between passes, with the tokens that they hold."""
        self.take_snapshot(len(tokens), hidden)
        snapshots = dict(self._snapshots)
        if not (self._caches.trimmable or len(tokens) in snapshots):
            snapshots[len(tokens)] = self._snapshot(hidden)
        return Prefix(
            self.kind,
            np.array(tokens, np.int32),
            self._caches.kv(),
            drafters,
            snapshots,
            self._breakpoints,
            self._continuation,
            quantised_at,
        )

    def _snapshot(self, hidden: dict[int, mx.array]) -> Snapshot:
        # Copies, since a slice would keep a whole prefill chunk alive.
        own = {layer: mx.contiguous(states) for layer, states in hidden.items()}
        snapshot = Snapshot(self._caches.states(), own)
        mx.eval(arrays_of(snapshot.states), [*own.values()])
        return snapshot
