"""What the head is taught: the model's distribution over the draft vocabulary."""

import random
from collections.abc import Iterable, Sequence
from typing import Any

import mlx.core as mx
import mlx.nn as nn
from mlx.utils import tree_map

from ..models import Head, Target
from .answering import IN_PROMPT
from .answers import Row
from .chain import chained
from .optimiser import Optimiser

STEPS = 3
# Each chained step is run for this share of the starts before it, which weights it so for less.
STEP_SHARE = 0.4


class Learner:
    def __init__(
        self, target: Target, head: Head, draft_vocab: mx.array, state: dict[str, Any] | None = None
    ) -> None:
        self.head, self.optimiser = head, Optimiser(target.kernels)
        self._target, self._kernels, self._vocab = target, target.kernels, draft_vocab
        self._output = _output_matrix(target, head.norm.weight, draft_vocab)
        if state:
            head.update(state["head"])
            self.optimiser.state = state["optimiser"]

    @property
    def state(self) -> dict[str, Any]:
        return {"head": self.head.parameters(), "optimiser": self.optimiser.state}

    def learn(self, rows: Iterable[tuple[Row, Sequence[Row]]], rng: random.Random) -> None:
        """One update, from some rows, each with those that come before it as context."""
        total: dict[str, Any] = {}
        for row, earlier in rows:
            starts = _thinning(len(row.tokens) - STEPS, rng)
            _, gradients = nn.value_and_grad(self.head, self.objective)(row, starts, earlier)
            total = tree_map(mx.add, total, gradients) if total else gradients
            mx.eval(total)
        self.optimiser.update(self.head, total)
        mx.eval(self.head.parameters(), self.optimiser.state)

    def objective(self, row: Row, starts: Sequence[range], earlier: Sequence[Row]) -> mx.array:
        """A number that has the cross-entropy's gradient, and costs less than that loss."""
        taught, total = self._shares(row.states.astype(mx.float32)), mx.array(0.0)
        for positions, states in chained(self.head, self._target.embed, row, starts, earlier):
            slope = self._kernels.product(self._shares(states) - taught[positions], self._output)
            total += (states * mx.stop_gradient(slope)).sum()
        return total / len(row.tokens)

    def acceptance(self, rows: Iterable[Row]) -> list[float]:
        """By draft position, how often the guess is the model's greedy pick in an answer."""
        right, asked = [0] * STEPS, [0] * STEPS
        for row in rows:
            starts = [range(len(row.tokens) - STEPS)] * STEPS
            steps = chained(self.head, self._target.embed, row, starts)
            for step, (at, states) in enumerate(steps):
                guesses = self._vocab[self._logits(states).argmax(axis=-1)]
                right[step] += int((guesses == row.likeliest[at]).sum())
                asked[step] += int((row.likeliest[at] != IN_PROMPT).sum())
        return [hits / max(1, count) for hits, count in zip(right, asked, strict=True)]

    def _logits(self, states: mx.array) -> mx.array:
        return self._kernels.product(states, self._output, turn_b=True)

    def _shares(self, states: mx.array) -> mx.array:
        return self._kernels.softmax(self._logits(states))


def _thinning(count: int, rng: random.Random) -> list[range]:
    starts = [range(count)]
    while len(starts) < STEPS:
        size = max(2, int(len(starts[-1]) * STEP_SHARE))
        first = rng.randint(0, len(starts[-1]) - size)
        starts.append(starts[-1][first : first + size])
    return starts


def _output_matrix(target: Target, like: mx.array, ids: mx.array) -> mx.array:
    """The output layer's rows for `ids`, read off its answers, so that any format will do."""
    columns = []
    for start in range(0, len(like), 256):
        units = mx.eye(min(256, len(like) - start), len(like), start, target.dtype)
        columns.append(target.logits(units)[:, ids].astype(mx.float32))
        mx.eval(columns[-1])
    return mx.contiguous(mx.concatenate(columns).T)
