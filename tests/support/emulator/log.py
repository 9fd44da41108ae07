"""What was launched, for tests of traffic, copies and compilations."""

from collections.abc import Hashable
from typing import NamedTuple


class Record(NamedTuple):
    """One launch."""

    kernel: str
    variant: Hashable  # launches with equal variants share one compilation
    copied: dict[str, int]  # bytes of each input that `ensure_row_contiguous` had to copy
    bytes_read: dict[str, int]  # by input, over all threads; empty unless emulated and checked


class Log(list[Record]):
    """Launches in order. `clear()` starts a new count."""

    @property
    def kernels(self) -> list[str]:
        return [record.kernel for record in self]

    @property
    def compilations(self) -> int:
        return len({record.variant for record in self})

    @property
    def copies(self) -> set[tuple[str, str]]:
        """Each `(kernel, input)` that was copied implicitly."""
        return {(record.kernel, name) for record in self for name in record.copied}

    @property
    def large_copies(self) -> set[tuple[str, str]]:
        """The copies of weights."""
        large = ("matrix", "scales", "biases")
        return {(kernel, name) for kernel, name in self.copies if name.endswith(large)}
