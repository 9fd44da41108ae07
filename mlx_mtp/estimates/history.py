"""What a model's requests leave to later ones."""

from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass, field
from typing import Any
from weakref import ref

from .acceptance import Record
from .costs import Costs

RETRY_EVERY = 4  # requests


@dataclass
class History:
    costs: dict[Any, Costs] = field(default_factory=dict)  # by the batch's size and its drafters
    requests: int = 0
    _records: dict[str, tuple[Callable[[], object], Record]] = field(default_factory=dict)

    def record(self, name: str, owner: object) -> Record:
        """A drafter's. It starts anew when other weights or another function take the name."""
        known_owner, record = self._records.get(name, (lambda: None, Record()))
        if known_owner() is not owner:
            record = Record()
            self.costs = {key: costs for key, costs in self.costs.items() if not costs.has(name)}
            with suppress(TypeError):  # an object that takes no weak reference is not remembered
                self._records[name] = ref(owner), record
        return record

    def worth_prefill(self, name: str, owner: object) -> bool:
        """Reading a prompt takes a drafter time, so one that is never right reads only a few."""
        return not self.record(name, owner).hopeless or self.requests % RETRY_EVERY == 0
