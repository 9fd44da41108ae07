"""The processes that share a model, and the messages between them."""

import hashlib
import json
import logging
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

import mlx.core as mx

from ..errors import MTPError, first_line
from ..launch import launch_rank
from .watchdog import abandon, watchdog

_MARK = 0x4D545021  # opens an exchange, to tell it from the messages of a pass


@dataclass
class Notes:
    same: Any = None  # what must be equal on all ranks
    told: Any = None  # afterwards, every rank has rank 0's


class Ranks:
    """Every rank must make the same calls, in the same order and on the same stream."""

    def __init__(self, group: mx.distributed.Group) -> None:
        self.group, self.size, self.first = group, group.size(), group.rank() == 0

    def from_first(self, values: mx.array) -> mx.array:
        """Rank 0's `values`, lazily."""
        # A product, not zeros: on every rank the message must wait for what the values wait for.
        return mx.distributed.all_sum(values * int(self.first), group=self.group)

    @contextmanager
    def together(self, mismatch: str) -> Iterator[Notes]:
        """All ranks leave this block at once, and if it is refused on any, all raise that."""
        notes, refusal = Notes(), None
        try:
            yield notes
        except MTPError as error:
            refusal = str(error)
        same = json.dumps(notes.same, sort_keys=True, default=str).encode()
        own = json.dumps([refusal, hashlib.sha256(same).hexdigest(), notes.told]).encode()
        refusals, digests, told = zip(*map(json.loads, self._exchange(own)), strict=True)
        for rank, refusal in enumerate(refusals):
            if refusal:
                raise MTPError(f"on rank {rank}, {refusal}" if rank else refusal)
        if len(set(digests)) > 1:
            raise MTPError(mismatch)
        notes.told = told[0]

    def _exchange(self, data: bytes) -> list[bytes]:
        def gathered(values: list[int], dtype: mx.Dtype) -> Any:
            own = mx.array([values], dtype)
            return mx.distributed.all_gather(own, group=self.group).tolist()

        with watchdog().waiting():
            marks, lengths = zip(*gathered([_MARK, len(data)], mx.uint32), strict=True)
            if set(marks) != {_MARK}:  # the ring has no way back from a misread message
                abandon("is out of step with the others; stop all ranks at the same token")
            return list(map(bytes, gathered(list(data.ljust(max(lengths))), mx.uint8)))


def launched() -> Ranks | None:
    """The ranks of `mlx.launch`, connected. None for a process that runs alone."""
    if launch_rank() is None:
        return None
    try:
        ranks = Ranks(mx.distributed.init(strict=True))
    except RuntimeError as error:
        raise MTPError(
            f"the ranks cannot connect ({first_line(error)}); check the hosts and the "
            "--starting-port given to mlx.launch"
        ) from None
    if not ranks.first:
        logging.getLogger("mlx_mtp").setLevel(logging.ERROR)
    return ranks
