"""Distils into the head the model's distribution over the tokens that the head can draft."""

import random
from collections.abc import Iterable, Sequence
from typing import Any

import mlx.core as mx
import mlx.nn as nn
from mlx.utils import tree_map

from ..checkpoints import COPY_ROWS
from ..models import Head, Target, weight_of
from .candidates import Candidates, CopyingCandidates, draft_vocab
from .dataset import Sample
from .generation import IN_PROMPT
from .optimiser import Optimiser
from .unroll import unroll

STEPS = 3
# Each chained step is run for this share of the starts before it, which weights it so for less.
STEP_SHARE = 0.4


class Trainer:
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

    def step(self, samples: Iterable[tuple[Sample, Sequence[Sample]]], rng: random.Random) -> None:
        """One update, from some samples, each with those that come before it as context."""
        total: dict[str, Any] = {}
        for sample, earlier in samples:
            starts = _thinning(len(sample.tokens) - STEPS, rng)
            _, gradients = nn.value_and_grad(self.head, self.objective)(sample, starts, earlier)
            total = tree_map(mx.add, total, gradients) if total else gradients
            mx.eval(total)
        self.optimiser.update(self.head, total)
        mx.eval(self.head.parameters(), self.optimiser.state)

    def objective(
        self, sample: Sample, starts: Sequence[range], earlier: Sequence[Sample]
    ) -> mx.array:
        """A number that has the cross-entropy's gradient, and costs less than that loss."""
        candidates, softmax = self.candidates(sample), self._target.kernels.softmax
        teacher, total = softmax(candidates.model_logits(sample)), mx.array(0.0)
        steps = unroll(self.head, self._target.embed, sample, starts, earlier)
        for step, (at, states) in enumerate(steps):
            grad = softmax(candidates.head_logits(states, step, at)) - teacher[at]
            total += candidates.surrogate_loss(grad, states, step, at)
        return total / len(sample.tokens)

    def acceptance(self, samples: Iterable[Sample]) -> list[float]:
        """By draft position, how often the draft is the model's greedy token in an answer."""
        accepted, drafted = [0] * STEPS, [0] * STEPS
        for sample in samples:
            candidates = self.candidates(sample)
            starts = [range(len(sample.tokens) - STEPS)] * STEPS
            steps = unroll(self.head, self._target.embed, sample, starts)
            for step, (at, states) in enumerate(steps):
                drafts = candidates.ids[candidates.head_logits(states, step, at).argmax(axis=-1)]
                accepted[step] += int((drafts == sample.labels[at]).sum())
                drafted[step] += int((sample.labels[at] != IN_PROMPT).sum())
        return [hits / max(1, count) for hits, count in zip(accepted, drafted, strict=True)]

    def candidates(self, sample: Sample) -> Candidates:
        if COPY_ROWS in self.head and weight_of(self._target.output_layer):
            return CopyingCandidates(self._target, self._vocab, self.head[COPY_ROWS], sample, STEPS)
        return Candidates(self._target.kernels, self._vocab)


def _thinning(count: int, rng: random.Random) -> list[range]:
    starts = [range(count)]
    while len(starts) < STEPS:
        size = max(2, int(len(starts[-1]) * STEP_SHARE))
        first = rng.randint(0, len(starts[-1]) - size)
        starts.append(starts[-1][first : first + size])
    return starts
