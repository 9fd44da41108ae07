"""The two phases of a run: the model answers, then the head learns. Each can be resumed."""

import math
import random
import sys
import time
from collections.abc import Iterator, Sequence
from contextlib import closing
from itertools import islice
from typing import Any

from tqdm import tqdm

from ..models import Target
from . import prompts
from .answering import Step, answer
from .answers import MIN_LENGTH, Answers, Place, Row, write_batch
from .learner import Learner
from .recipe import Recipe
from .workspace import Workspace

UPDATE_TOKENS = 3072
REPORTS = 10
# A share of the rows is given others as context, so that the head meets keys that lie far back.
FAR_SHARE, FAR_TOKENS = 0.08, 3072


def answer_prompts(
    target: Target, tokenizer: Any, recipe: Recipe, work: Workspace, seconds: float
) -> None:
    answers, progress, rows = Answers(work.folder), work.progress, recipe.batch_size
    tokens = sum(place.length for place in answers.places())

    def done() -> float:
        share = max(tokens / recipe.tokens, progress.answering_seconds / seconds)
        return share if tokens >= rows * MIN_LENGTH else 0.0

    def counted(source: Iterator[list[int]]) -> Iterator[list[int]]:
        for prompt in source:
            progress.prompts += 1
            yield prompt

    def save() -> None:
        if len(steps) >= MIN_LENGTH:
            write_batch(file, steps)
        work.save()

    with closing(_Bar("Answering", done())) as bar:
        while done() < 1:
            file, steps = answers.next_file(), list[Step]()
            rng = random.Random(f"{recipe.seed} {file.name}")
            source = prompts.stream(tokenizer, recipe.data, progress.prompts, rng)
            ends = tokenizer.eos_token_ids
            try:
                for step in answer(target, counted(source), ends, rows, recipe.context, rng):
                    steps.append(step)
                    tokens += rows
                    progress.answering_seconds += bar.lap()
                    bar.show(done(), f"{tokens:,} tokens")
                    if done() >= 1:
                        break
                    if work.save_is_due:
                        save()
            finally:
                save()


def learn(learner: Learner, recipe: Recipe, work: Workspace, seconds: float) -> None:
    (places, held_out), progress = Answers(work.folder).split(), work.progress
    rows = min(len(places), math.ceil(UPDATE_TOKENS / recipe.context))
    updates = math.ceil(recipe.epochs * len(places) / rows)

    def done() -> float:
        return max(progress.updates / updates, progress.learning_seconds / seconds)

    order = islice(_shuffled(places, recipe.seed), progress.updates * rows, None)
    with closing(_Bar("Learning", done())) as bar:
        reported, note = -1, ""
        while done() < 1:
            if reported < (reported := int(done() * REPORTS)):
                note = describe(learner.acceptance(place.read() for place in held_out))
            rng = random.Random(f"{recipe.seed} update {progress.updates}")
            learner.optimiser.schedule(done())
            learner.learn((_with_context(p, places, rng) for p in islice(order, rows)), rng)
            progress.updates += 1
            progress.learning_seconds += bar.lap()
            bar.show(done(), note)
            if work.save_is_due or done() >= 1:
                work.save(learner.state)


def describe(acceptance: Sequence[float]) -> str:
    return "held-out acceptance by position: " + " ".join(f"{share:.1%}" for share in acceptance)


def _shuffled(places: Sequence[Place], seed: int) -> Iterator[Place]:
    rng = random.Random(seed)
    while True:
        yield from rng.sample(places, len(places))


def _with_context(
    place: Place, places: Sequence[Place], rng: random.Random
) -> tuple[Row, list[Row]]:
    count = round(rng.random() * FAR_TOKENS / place.length) if rng.random() < FAR_SHARE else 0
    return place.read(), [other.read() for other in rng.choices(places, k=count)]


class _Bar(tqdm):
    def __init__(self, name: str, done: float) -> None:
        super().__init__(
            desc=name,
            total=1.0,
            initial=min(done, 1),
            disable=done >= 1,
            mininterval=0.2 if sys.stderr.isatty() else 30,
            maxinterval=60,
            miniters=0,
            smoothing=0,
            bar_format="{desc} {percentage:3.0f}%|{bar:20}| {remaining} left{postfix}",
        )
        self._lapped_at = time.monotonic()

    def lap(self) -> float:
        """The seconds since the last lap."""
        before, self._lapped_at = self._lapped_at, time.monotonic()
        return self._lapped_at - before

    def show(self, done: float, note: str) -> None:
        self.set_postfix_str(note, refresh=False)
        self.update(min(done, 1) - self.n)
