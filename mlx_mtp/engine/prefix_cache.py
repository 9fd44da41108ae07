"""Keeps the caches of earlier generations, so that a prompt is read only from where it is new."""

from typing import Any, NamedTuple

import mlx.core as mx
import numpy as np

from ..cache import arrays_of
from ..errors import require_number
from .prefix import Prefix

MAX_PREFIXES = 64  # each is compared with every prompt


class Match(NamedTuple):
    prefix: Prefix | None = None
    reach: int = 0  # tokens that need not be read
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
        return sum(p.row_bytes for p in self._prefixes) + sum(s.nbytes for s in snapshots)

    def shrink(self, max_bytes: int) -> None:
        """Forget the oldest texts until no more than `max_bytes` are held."""
        while self._prefixes and self.nbytes > max_bytes:
            del self._prefixes[0]

    def take(self, kind: tuple[Any, ...], prompt: np.ndarray) -> Match:
        """The best prefix. If the prompt is its sequel it leaves, so that its memory is reused."""
        shares = {p: p.shared(prompt) for p in self._prefixes if p.kind == kind}
        ranks = {
            p: (p.reach(shared, len(prompt)), shared >= min(p.sequel, len(p.tokens)))
            for p, shared in shares.items()
        }
        if not ranks:
            return Match()
        best = max(ranks, key=ranks.__getitem__)
        reach, outdated = ranks[best]
        if outdated:
            self._prefixes.remove(best)
        return Match(best if reach else None, reach, max(shares.values()))

    def put(self, prefix: Prefix | None) -> None:
        while prefix and prefix.nbytes > self.max_bytes:
            prefix = prefix.smaller(self.max_bytes)
        if prefix:
            mx.eval(arrays_of([*prefix.rows, prefix.head.rows]))
            self._prefixes = [*self._prefixes, prefix][-MAX_PREFIXES:]
            self.shrink(self.max_bytes)
