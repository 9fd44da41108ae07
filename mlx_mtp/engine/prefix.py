"""One text's caches, as the prefix cache holds them."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

import mlx.core as mx
import numpy as np

from ..cache import HeadCache, arrays_of, detached, first_rows


@dataclass(frozen=True, eq=False)
class Snapshot:
    """The caches that cannot be cut, such as recurrent states and sliding windows, at one token."""

    states: list[Any]
    hidden: mx.array | None  # the model's state there, which the head pairs with the next token

    @cached_property
    def nbytes(self) -> int:
        return sum(array.nbytes for array in arrays_of(self.states))


@dataclass(frozen=True, eq=False)
class Prefix:
    kind: tuple[Any, ...]  # the model and the KV format
    tokens: np.ndarray
    rows: list[Any]  # the caches that can be cut
    head: HeadCache
    snapshots: dict[int, Snapshot]  # by the tokens before each; none if every cache can be cut
    marks: Sequence[int]  # where later prompts are expected to part from it
    sequel: int  # a prompt that shares so many tokens carries its conversation on
    quantised_at: int = 0  # the rows before this were plain when they were used, and are no longer

    @cached_property
    def row_bytes(self) -> int:
        return sum(array.nbytes for array in arrays_of([*self.rows, self.head.rows]))

    @property
    def nbytes(self) -> int:
        return self.row_bytes + sum(snapshot.nbytes for snapshot in self.snapshots.values())

    def shared(self, prompt: np.ndarray) -> int:
        size = min(len(prompt), len(self.tokens))
        differ = np.flatnonzero(prompt[:size] != self.tokens[:size])
        return int(differ[0]) if len(differ) else size

    def reach(self, shared: int, size: int) -> int:
        """The tokens that a prompt of `size` can skip. Its last one must run, for the logits."""
        if self.snapshots:
            reach = max((at for at in self.snapshots if at <= min(shared, size - 1)), default=0)
        else:
            reach = shared - 1  # the head's last row depends on the token after it
        return reach if reach >= self.quantised_at else 0

    def smaller(self, max_bytes: int) -> "Prefix | None":
        """Less a snapshot, if the whole text would fit with two, or else less its end."""
        places = sorted(self.snapshots)
        if len(places) > 2 and self.row_bytes + 2 * self.snapshots[places[-1]].nbytes <= max_bytes:
            return replace(self, snapshots=thinned(self.snapshots, self.marks))
        length = places[-2:][0] if places else len(self.tokens) * 7 // 8
        if not self.quantised_at < length < len(self.tokens):
            return None
        head = self.head.at(length)
        return replace(
            self,
            tokens=self.tokens[:length],
            rows=[detached(first_rows(cache, length)) for cache in self.rows],
            head=replace(head, rows=detached(head.rows)),
            snapshots={at: snapshot for at, snapshot in self.snapshots.items() if at <= length},
        )


def thinned(snapshots: dict[int, Snapshot], marks: Sequence[int]) -> dict[int, Snapshot]:
    """Less the snapshot that saves least. Those of marks go last, and old ones lie ever wider."""
    *places, end = sorted(snapshots)
    marked = {max((at for at in snapshots if at <= mark), default=0) for mark in marks}
    worth = {
        at: (at in marked, (at - before) / (end - before))
        for before, at in zip([0, *places], places, strict=False)
    }
    least = min(worth, key=worth.__getitem__)
    return {at: snapshot for at, snapshot in snapshots.items() if at != least}
