"""What the head is taught: the model's distribution over the tokens that it can draft."""

import random
from collections.abc import Iterable, Sequence
from typing import Any

import mlx.core as mx
import mlx.nn as nn
from mlx.utils import tree_map

from ..checkpoints import COPY_ROWS
from ..models import Head, Target, weight_of
from .answering import IN_PROMPT
from .answers import Row
from .chain import chained
from .choices import Choices, CopyingChoices, draft_vocab
from .optimiser import Optimiser

STEPS = 3
# Each chained step is run for this share of the starts before it, which weights it so for less.
STEP_SHARE = 0.4


class Learner:
    def __init__(
        self, target: Target, head: Head, ids: mx.array, state: dict[str, Any] | None = None
    ) -> None:
        self.head, self.optimiser = head, Optimiser(target.kernels)
        self._target, self._vocab = target, draft_vocab(target, head.norm.weight, ids)
        if state:
            if COPY_ROWS not in state["head"]:  # a run goes on with the head that it began with
                head.pop(COPY_ROWS, None)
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
        choices, softmax = self.choices(row), self._target.kernels.softmax
        taught, total = softmax(choices.model_logits(row)), mx.array(0.0)
        steps = chained(self.head, self._target.embed, row, starts, earlier)
        for step, (at, states) in enumerate(steps):
            slope = softmax(choices.head_logits(states, step, at)) - taught[at]
            total += choices.along(slope, states, step, at)
        return total / len(row.tokens)

    def acceptance(self, rows: Iterable[Row]) -> list[float]:
        """By draft position, how often the guess is the model's greedy pick in an answer."""
        right, asked = [0] * STEPS, [0] * STEPS
        for row in rows:
            choices, starts = self.choices(row), [range(len(row.tokens) - STEPS)] * STEPS
            steps = chained(self.head, self._target.embed, row, starts)
            for step, (at, states) in enumerate(steps):
                guesses = choices.ids[choices.head_logits(states, step, at).argmax(axis=-1)]
                right[step] += int((guesses == row.likeliest[at]).sum())
                asked[step] += int((row.likeliest[at] != IN_PROMPT).sum())
        return [hits / max(1, count) for hits, count in zip(right, asked, strict=True)]

    def choices(self, row: Row) -> Choices:
        if COPY_ROWS in self.head and weight_of(self._target.output_layer):
            return CopyingChoices(self._target, self._vocab, self.head[COPY_ROWS], row, STEPS)
        return Choices(self._target.kernels, self._vocab)


def _thinning(count: int, rng: random.Random) -> list[range]:
    starts = [range(count)]
    while len(starts) < STEPS:
        size = max(2, int(len(starts[-1]) * STEP_SHARE))
        first = rng.randint(0, len(starts[-1]) - size)
        starts.append(starts[-1][first : first + size])
    return starts
