"""An entry of the prefix cache, in memory or on disk: one text's caches."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any, TypeVar

import mlx.core as mx
import numpy as np

from .copies import DrafterCache, arrays_of, detached, first_tokens

MAX_SNAPSHOTS = 8  # of one text
MIN_HIT = 16  # tokens; fewer are read in about the time of one

T = TypeVar("T")


def shared_length(first: np.ndarray, second: np.ndarray) -> int:
    size = min(len(first), len(second))
    differ = np.flatnonzero(first[:size] != second[:size])
    return int(differ[0]) if len(differ) else size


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
    file: str | None = None  # its name on disk, if it was read from there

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

    def is_continued(self, shared: int) -> bool:
        """Whether a text that shares so many tokens takes this one's place."""
        return shared >= min(self.continuation, len(self.tokens))

    def smaller(self, max_bytes: int) -> "Prefix | None":
        """Less a snapshot, if the whole text would fit with two, or else less its end."""
        places = sorted(self.snapshots)
        if len(places) > 2 and self.kv_bytes + 2 * self.snapshots[places[-1]].nbytes <= max_bytes:
            return replace(self, snapshots=thinned(self.snapshots, self.breakpoints))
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


def thinned(snapshots: dict[int, T], breakpoints: Sequence[int]) -> dict[int, T]:
    """Less the snapshot that saves least. Breakpoints go last, and old ones lie ever wider."""
    *places, end = sorted(snapshots)
    wanted = {max((at for at in snapshots if at <= point), default=0) for point in breakpoints}
    worth = {
        at: (at in wanted, (at - before) / (end - before))
        for before, at in zip([0, *places], places, strict=False)
    }
    least = min(worth, key=worth.__getitem__, default=end)
    return {at: snapshot for at, snapshot in snapshots.items() if at != least}
