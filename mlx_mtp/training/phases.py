"""The two phases of a run: data generation, then training. Each can be resumed."""

import logging
import math
import random
import time
from collections.abc import Iterator, Sequence
from contextlib import closing
from itertools import islice
from typing import Any

from tqdm import tqdm

from ..models import Target
from ..progress import progress_file
from . import prompts
from .advice import data_forecast
from .dataset import MIN_LENGTH, Dataset, Sample, SampleRef, write_batch
from .generation import Step, generate_batch
from .recipe import Recipe
from .trainer import Trainer
from .workspace import Workspace

log = logging.getLogger("mlx_mtp")

UPDATE_TOKENS = 3072
REPORTS = 10
REPORTING_SHARE = 0.1  # the most of the training's time that goes on measuring acceptance
FORECAST_AFTER = 10.0  # seconds of data generation, or a fifth of its time if that is less
# A share of the samples is given others as context, so that the head meets keys that lie far back.
FAR_SHARE, FAR_TOKENS = 0.08, 3072


def generate_data(
    target: Target, tokenizer: Any, recipe: Recipe, work: Workspace, seconds: float
) -> None:
    dataset, progress, batch_size = Dataset(work.folder), work.progress, recipe.batch_size
    tokens = sum(ref.length for ref in dataset.refs())

    def done() -> float:
        share = max(tokens / recipe.tokens, progress.answering_seconds / seconds)
        return share if tokens >= batch_size * MIN_LENGTH else 0.0

    def counted(source: Iterator[list[int]]) -> Iterator[list[int]]:
        for prompt in source:
            progress.prompts += 1
            yield prompt

    def save() -> None:
        if len(steps) >= MIN_LENGTH:
            write_batch(file, steps)
        work.save()

    def forecast() -> None:
        rate = tokens / progress.answering_seconds
        bar.clear()
        log.info("%s", data_forecast(rate, seconds, recipe))

    forecast_at = progress.answering_seconds + min(FORECAST_AFTER, seconds / 5)
    with closing(_Bar("Generating data", done())) as bar:
        while done() < 1:
            file, steps = dataset.next_file(), list[Step]()
            rng = random.Random(f"{recipe.seed} {file.name}")
            source = prompts.stream(tokenizer, recipe.data, progress.prompts, rng)
            ends = tokenizer.eos_token_ids
            try:
                for step in generate_batch(
                    target, counted(source), ends, batch_size, recipe.context, rng
                ):
                    steps.append(step)
                    tokens += batch_size
                    progress.answering_seconds += bar.lap()
                    bar.show(done(), f"{tokens:,} tokens")
                    if progress.answering_seconds >= forecast_at:
                        forecast_at = math.inf
                        forecast()
                    if done() >= 1:
                        break
                    if work.save_is_due:
                        save()
            finally:
                save()


class HeldOut:
    """As many of the held-out samples as can be scored in `seconds`, and at least one."""

    def __init__(self, trainer: Trainer, dataset: Dataset, seconds: float) -> None:
        self._refs, began = list[SampleRef](), time.monotonic()

        def in_time() -> Iterator[Sample]:
            for ref in dataset.split()[1]:
                self._refs.append(ref)
                yield ref.read()
                if time.monotonic() - began > seconds:
                    return

        self.at_start = trainer.acceptance(in_time())
        self.seconds = time.monotonic() - began

    def acceptance(self, trainer: Trainer) -> list[float]:
        return trainer.acceptance(ref.read() for ref in self._refs)


def train_head(
    trainer: Trainer, recipe: Recipe, work: Workspace, held_out: HeldOut, seconds: float
) -> None:
    """`seconds` includes what earlier sittings have spent. One update is made in any case."""
    refs, progress = Dataset(work.folder).split()[0], work.progress
    batch_size = min(len(refs), math.ceil(UPDATE_TOKENS / recipe.context))
    updates = math.ceil(recipe.epochs * len(refs) / batch_size)

    def done() -> float:
        if not progress.updates:
            return 0.0
        # With the next update counted in, none begins that would end late.
        spent = progress.learning_seconds * (1 + 1 / progress.updates)
        return (
            1.0
            if spent >= seconds
            else max(progress.updates / updates, progress.learning_seconds / seconds)
        )

    reports = int(min(REPORTS, max(0.0, seconds) * REPORTING_SHARE / held_out.seconds))
    order = islice(_shuffled(refs, recipe.seed), progress.updates * batch_size, None)
    with closing(_Bar("Training", done())) as bar:
        reported, note = 0, ""
        while done() < 1:
            if reported < (reported := int(done() * reports)):
                note = describe(held_out.acceptance(trainer))
            rng = random.Random(f"{recipe.seed} update {progress.updates}")
            trainer.optimiser.schedule(done())
            trainer.step((_with_context(p, refs, rng) for p in islice(order, batch_size)), rng)
            progress.updates += 1
            progress.learning_seconds += bar.lap()
            bar.show(done(), note)
            if work.save_is_due or done() >= 1:
                work.save(trainer.state)


def describe(acceptance: Sequence[float]) -> str:
    return "held-out acceptance by position: " + " ".join(f"{share:.1%}" for share in acceptance)


def _shuffled(refs: Sequence[SampleRef], seed: int) -> Iterator[SampleRef]:
    rng = random.Random(seed)
    while True:
        yield from rng.sample(refs, len(refs))


def _with_context(
    ref: SampleRef, refs: Sequence[SampleRef], rng: random.Random
) -> tuple[Sample, list[Sample]]:
    count = round(rng.random() * FAR_TOKENS / ref.length) if rng.random() < FAR_SHARE else 0
    return ref.read(), [other.read() for other in rng.choices(refs, k=count)]


class _Bar(tqdm):
    def __init__(self, name: str, done: float) -> None:
        super().__init__(
            desc=name,
            total=1.0,
            initial=min(done, 1),
            disable=done >= 1,
            file=progress_file(),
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
