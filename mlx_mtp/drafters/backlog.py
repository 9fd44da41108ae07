"""Holds the model's states for a drafter until it needs them, and can read them in one pass."""

import mlx.core as mx

MAX_BACKLOG = 64  # passes


class Backlog:
    """Its rows are the last ones that the model has read."""

    def __init__(self) -> None:
        self._parts: list[mx.array] = []  # each [1, rows, width]
        self.rows = 0

    @property
    def full(self) -> bool:
        return len(self._parts) >= MAX_BACKLOG

    def add(self, states: mx.array) -> None:
        self._parts.append(states)
        self.rows += states.shape[1]

    def take(self, leave: int = 0) -> mx.array:
        """All rows but the last `leave`."""
        states = mx.concatenate(self._parts, axis=1)
        # A copy, since a view could keep a whole chunk of the prompt alive.
        self._parts, self.rows = [mx.contiguous(states[:, -leave:])] if leave else [], leave
        return states[:, :-leave] if leave else states
