"""One generation's dealings with the prefix cache."""

import math

import mlx.core as mx
import numpy as np

from ..cache import Caches, HeadCache, arrays_of, detached, first_rows
from ..models import Target
from .options import Options
from .prefix import Prefix, Snapshot, thinned

MAX_SNAPSHOTS = 8  # of one text
MIN_SAVING = 16  # tokens; fewer are read in about the time of one
MAX_OPENER = 16  # tokens that open a reply, and that a template may drop from the next prompt


def snapshot_limit(budget: int, size: int) -> int:
    """How many snapshots of this size one text may have."""
    return min(MAX_SNAPSHOTS, max(3, budget // 2 // max(1, size)))


class Reuse:
    def __init__(self, target: Target, caches: Caches, prompt: list[int], options: Options) -> None:
        assert options.prefix_cache is not None
        self._store, self._caches = options.prefix_cache, caches
        self._prompt = np.array(prompt, np.int32)
        # Results depend on the token at which the cache is quantised, so it is always this one.
        self._quantise_at = max(1, options.quantized_kv_start) if options.kv_bits else 0
        packing = (options.kv_bits, options.kv_group_size) if options.kv_bits else None
        model = target.attachment.learnt.setdefault("identity", object())
        self._kind = model, packing, self._quantise_at
        self._marks = [mark for mark in options.prefix_marks if MIN_SAVING <= mark < len(prompt)]
        openers = [mark for mark in self._marks if mark >= len(prompt) - MAX_OPENER]
        self._sequel = max(openers, default=len(prompt) - 1)
        self._marks.append(len(prompt) - 1)
        self._needs_snapshots = not caches.cuttable and self._store.max_bytes > 0
        self._snapshots: dict[int, Snapshot] = {}

    def resume(self) -> tuple[int, mx.array | None]:
        """Fill the caches. Returns their length, and a state that the head has yet to read."""
        prefix, reach, shared = self._store.take(self._kind, self._prompt)
        if shared - reach >= MIN_SAVING:  # where one prompt has parted, others will
            self._marks.append(shared)
        if prefix is None:
            return 0, None
        self._snapshots = {at: s for at, s in prefix.snapshots.items() if at <= reach}
        snapshot = self._snapshots.get(reach, Snapshot([], None))
        head = prefix.head.at(reach - (snapshot.hidden is not None))
        rows = [first_rows(cache, reach) for cache in prefix.rows]
        self._caches.restore(rows, snapshot.states, head)
        return reach, snapshot.hidden

    def next_halt(self, done: int) -> float:
        """Where the prefill's next chunk has to end."""
        halts = [self._quantise_at, *(self._marks if self._needs_snapshots else ())]
        return min((halt for halt in halts if halt > done), default=math.inf)

    def note(self, length: int, hidden: mx.array | None) -> None:
        """Take a snapshot between passes, if this model needs them."""
        if not self._needs_snapshots or length in self._snapshots or length < MIN_SAVING:
            return
        snapshot = Snapshot(self._caches.states(), hidden)
        mx.eval(arrays_of(snapshot.states), hidden)
        self._snapshots[length] = snapshot
        if len(self._snapshots) > snapshot_limit(self._store.max_bytes, snapshot.nbytes):
            self._snapshots = thinned(self._snapshots, self._marks)

    def save(self, tokens: list[int], hidden: mx.array | None) -> None:
        """Call between passes, with the tokens that the caches hold."""
        if len(tokens) < MIN_SAVING or not self._store.max_bytes:
            return
        self.note(len(tokens), hidden)
        caches = self._caches
        prefix = Prefix(
            self._kind,
            np.array(tokens, np.int32),
            caches.cuttable_rows(),
            HeadCache(caches.head.length, detached(caches.head.rows)),
            dict(self._snapshots),
            self._marks,
            self._sequel,
            self._quantise_at if caches.quantised else 0,
        )
        self._store.put(prefix)
