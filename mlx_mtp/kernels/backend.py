"""What all backends share: deciding, call by call, between a kernel and stock MLX."""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

from .reference import Kernels

# Calls are grouped into buckets, each named by the size at which it is checked.
TOKEN_BUCKETS = (1, 2, 3, 4, 8, 16, 32)
CONTEXT_BUCKETS = (256, 4096, 16384)

Launch = tuple[int, ...]  # a kernel's launch settings, whose meaning is the kernel's own


class Case(NamedTuple):
    """Calls that run the same code at about the same cost."""

    op: str  # the method of `Kernels`
    shape: tuple[Any, ...]  # types, formats and sizes: everything but the tokens and the context
    tokens: int
    context: int = 0


def token_bucket(tokens: int) -> int:
    """The smallest bucket that holds `tokens`. The last bucket holds all larger counts."""
    return tokens if tokens <= 4 else 8 if tokens <= 8 else 16 if tokens <= 16 else 32


def context_bucket(tokens: int) -> int:
    return 256 if tokens <= 1024 else 4096 if tokens <= 8192 else 16384


class Plan(dict[Case, Launch | None]):
    """The launch of each case met so far. Whoever changes a decision clears it."""

    def __init__(self) -> None:
        # What a backend has built from these decisions, such as traces, and so ends with them.
        self.derived: dict[Any, Any] = {}

    def clear(self) -> None:
        super().clear()
        self.derived.clear()


class Backend(Kernels):
    """Kernels for one kind of device.

    An operation names its `Case`, asks `choose`, and calls `super()` if the answer is None.
    """

    # Changes with the kernels' sources, so that results on older ones lapse.
    version: str
    withheld = ""  # which of its kernels are not even tried on this device, and why

    def __init__(self) -> None:
        self.plan = Plan()
        # Answers for a case that is not in the plan yet. Tuning replaces it with its results.
        self.decide: Callable[[Case], Launch | None] = self._first_launch

    def launches(self, case: Case) -> Sequence[Launch]:
        """The settings worth trying, the likeliest to win first. Empty if no kernel takes it."""
        raise NotImplementedError

    def choose(self, case: Case) -> Launch | None:
        """The settings to run `case` with, or None for stock MLX."""
        try:
            return self.plan[case]
        except KeyError:
            return self.plan.setdefault(case, self.decide(case))

    def _first_launch(self, case: Case) -> Launch | None:
        return next(iter(self.launches(case)), None)
