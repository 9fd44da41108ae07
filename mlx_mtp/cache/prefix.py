"""The prefix cache: earlier requests' caches, so that a prompt is read only from where it is new.

Keys and values can be trimmed to any token. Recurrent states and sliding windows cannot, so a
model that has them resumes only at a snapshot. Snapshots are taken at breakpoints, where later
prompts are expected to part from this one.
"""

import math
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any, NamedTuple

import mlx.core as mx
import numpy as np

from ..errors import require_number
from .copies import DrafterCache, arrays_of, detached, first_tokens
from .rollback import Caches

MAX_PREFIXES = 64  # each is compared with every prompt
MAX_SNAPSHOTS = 8  # of one text
MIN_HIT = 16  # tokens; fewer are read in about the time of one
MAX_OPENER = 16  # tokens that open a reply, and that a template may drop from the next prompt


def shared_length(first: np.ndarray, second: np.ndarray) -> int:
    size = min(len(first), len(second))
    differ = np.flatnonzero(first[:size] != second[:size])
    return int(differ[0]) if len(differ) else size


def snapshot_limit(max_bytes: int, size: int) -> int:
    """How many snapshots of this size one text may have."""
    return min(MAX_SNAPSHOTS, max(3, max_bytes // 2 // max(1, size)))


@dataclass(frozen=True, eq=False)
class Snapshot:
    """The caches that cannot be trimmed, at one token."""

    states: list[Any]
    hidden: dict[int, mx.array]  # of that token, which a drafter pairs with the next one

    @cached_property
    def nbytes(self) -> int:
        return sum(array.nbytes for array in arrays_of(self.states))


@dataclass(frozen=True, eq=False)
class Prefix:
    """One text's caches."""

    kind: tuple[Any, ...]  # the weights and the KV format
    tokens: np.ndarray
    kv: list[Any]  # the caches that can be trimmed
    drafters: Mapping[str, DrafterCache]
    snapshots: dict[int, Snapshot]  # by the tokens before each; none if all caches are in `kv`
    breakpoints: Sequence[int]
    continuation: int  # a prompt that shares so many tokens carries its conversation on
    quantised_at: int = 0  # the entries before this were plain when they were used

    @property
    def kv_arrays(self) -> list[mx.array]:
        return arrays_of(self.kv) + [a for cache in self.drafters.values() for a in cache.arrays]

    @cached_property
    def kv_bytes(self) -> int:
        return sum(array.nbytes for array in self.kv_arrays)

    @property
    def nbytes(self) -> int:
        return self.kv_bytes + sum(snapshot.nbytes for snapshot in self.snapshots.values())

    def hit_length(self, shared: int, size: int) -> int:
        """The tokens that a prompt of `size` can skip. Its last one must run, for the logits."""
        if self.snapshots:
            hit = max((at for at in self.snapshots if at <= min(shared, size - 1)), default=0)
        else:
            hit = shared - 1  # a head's last entry depends on the token after it
        return hit if hit >= self.quantised_at else 0

    def smaller(self, max_bytes: int) -> "Prefix | None":
        """Less a snapshot, if the whole text would fit with two, or else less its end."""
        places = sorted(self.snapshots)
        if len(places) > 2 and self.kv_bytes + 2 * self.snapshots[places[-1]].nbytes <= max_bytes:
            return replace(self, snapshots=_thinned(self.snapshots, self.breakpoints))
        length = places[-2:][0] if places else len(self.tokens) * 7 // 8
        if not self.quantised_at < length < len(self.tokens):
            return None
        drafters = {name: cache.until(length) for name, cache in self.drafters.items()}
        return replace(
            self,
            tokens=self.tokens[:length],
            kv=[detached(first_tokens(cache, length)) for cache in self.kv],
            drafters={name: cache.detached() for name, cache in drafters.items() if cache},
            snapshots={at: snapshot for at, snapshot in self.snapshots.items() if at <= length},
        )


def _thinned(snapshots: dict[int, Snapshot], breakpoints: Sequence[int]) -> dict[int, Snapshot]:
    """Less the snapshot that saves least. Breakpoints go last, and old ones lie ever wider."""
    *places, end = sorted(snapshots)
    wanted = {max((at for at in snapshots if at <= point), default=0) for point in breakpoints}
    worth = {
        at: (at in wanted, (at - before) / (end - before))
        for before, at in zip([0, *places], places, strict=False)
    }
    least = min(worth, key=worth.__getitem__)
    return {at: snapshot for at, snapshot in snapshots.items() if at != least}


class Hit(NamedTuple):
    prefix: Prefix | None = None
    length: int = 0  # tokens that need not be read
    shared: int = 0  # the most tokens that any prefix has in common with the prompt


class PrefixCache:
    """Pass one as `prefix_cache` to each call. It holds at most `max_bytes`, snapshots included.

    What it holds is never written to, so no failure of a later generation can spoil it.
    """

    def __init__(self, max_bytes: int = 8 * 2**30) -> None:
        require_number("max_bytes", max_bytes, 0)
        self.max_bytes = max_bytes
        self._prefixes: list[Prefix] = []  # the oldest first

    @property
    def nbytes(self) -> int:
        snapshots = {s for prefix in self._prefixes for s in prefix.snapshots.values()}
        return sum(p.kv_bytes for p in self._prefixes) + sum(s.nbytes for s in snapshots)

    def shrink(self, max_bytes: int) -> None:
        """Forget the oldest texts until no more than `max_bytes` are held."""
        while self._prefixes and self.nbytes > max_bytes:
            del self._prefixes[0]

    def find(self, kind: tuple[Any, ...], prompt: np.ndarray, others: Iterable[Prefix] = ()) -> Hit:
        """The longest hit, among the prefixes held and these `others`."""
        shares = {
            prefix: shared_length(prefix.tokens, prompt)
            for prefix in (*self._prefixes, *others)
            if prefix.kind == kind
        }
        ranks = {p: (p.hit_length(n, len(prompt)), _continues(p, n)) for p, n in shares.items()}
        if not ranks:
            return Hit()
        best = max(ranks, key=ranks.__getitem__)
        return Hit(best, ranks[best][0], max(shares.values()))

    def take(self, kind: tuple[Any, ...], prompt: np.ndarray, others: Iterable[Prefix]) -> Hit:
        """`find`. A prefix that the prompt continues leaves, so that its memory is reused."""
        prefix = (hit := self.find(kind, prompt, others)).prefix
        if prefix in self._prefixes and _continues(prefix, shared_length(prefix.tokens, prompt)):
            self._prefixes.remove(prefix)
        return hit

    def put(self, prefix: Prefix | None) -> None:
        while prefix and prefix.nbytes > self.max_bytes:
            prefix = prefix.smaller(self.max_bytes)
        if prefix:
            mx.eval(prefix.kv_arrays)
            self._prefixes = [*self._prefixes, prefix][-MAX_PREFIXES:]
            self.shrink(self.max_bytes)


def _continues(prefix: Prefix, shared: int) -> bool:
    return shared >= min(prefix.continuation, len(prefix.tokens))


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
        self._keeps_snapshots = not caches.trimmable and store.max_bytes > 0
        self._snapshots: dict[int, Snapshot] = {}

    def resume(
        self, others: Iterable[Prefix]
    ) -> tuple[int, dict[int, mx.array], Mapping[str, DrafterCache]]:
        """Fill the caches. Returns their length, the last token's states and the drafters'."""
        prefix, length, shared = self.store.take(self.kind, self.prompt, others)
        if shared - length >= MIN_HIT:  # where one prompt has parted, others will
            self._breakpoints.append(shared)
        if prefix is None or length <= 0:
            return 0, {}, {}
        if self._keeps_snapshots:
            self._snapshots = {at: s for at, s in prefix.snapshots.items() if at <= length}
        snapshot = prefix.snapshots.get(length, Snapshot([], {}))
        self._caches.restore([first_tokens(cache, length) for cache in prefix.kv], snapshot.states)
        return length, snapshot.hidden, prefix.drafters

    def next_breakpoint(self, position: int) -> float:
        """Where the prefill's next chunk has to end."""
        points = self._breakpoints if self._keeps_snapshots else ()
        return min((point for point in points if point > position), default=math.inf)

    def take_snapshot(self, length: int, hidden: dict[int, mx.array]) -> None:
        """Call between passes. It does nothing for a model that needs no snapshots."""
        if not self._keeps_snapshots or length in self._snapshots or length < MIN_HIT:
            return
        self._snapshots[length] = snapshot = self._snapshot(hidden)
        if len(self._snapshots) > snapshot_limit(self.store.max_bytes, snapshot.nbytes):
            self._snapshots = _thinned(self._snapshots, self._breakpoints)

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
