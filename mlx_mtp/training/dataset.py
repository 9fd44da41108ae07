"""The generated data: a file per batch, read a sample at a time, so that memory does not grow."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from itertools import count
from pathlib import Path
from typing import NamedTuple

import mlx.core as mx
import numpy as np

from ..errors import MTPError, first_line
from ..files import atomic_path
from .generation import Step

MIN_LENGTH = 16  # tokens in a sample
HOLD_OUT_EVERY, MAX_HELD_OUT = 8, 32  # samples


class Sample(NamedTuple):
    tokens: mx.array
    labels: mx.array  # the model's greedy next tokens, or IN_PROMPT
    states: mx.array  # [tokens, hidden size]


class SampleRef(NamedTuple):
    file: Path
    batch_index: int  # within the file
    length: int

    def read(self) -> Sample:
        tensors = _lazily(self.file)
        states = tensors[f"states.{self.batch_index}"]
        return Sample(
            tensors["tokens"][self.batch_index], tensors["likeliest"][self.batch_index], states
        )


class Dataset:
    def __init__(self, folder: Path) -> None:
        self._folder = folder

    @property
    def files(self) -> list[Path]:
        return sorted(self._folder.glob("answers-*.safetensors"))

    def next_file(self) -> Path:
        names = (self._folder / f"answers-{number:06}.safetensors" for number in count())
        return next(file for file in names if not file.exists())

    def refs(self) -> Iterator[SampleRef]:
        for file in self.files:
            batch_size, length = _lazily(file)["tokens"].shape
            yield from (SampleRef(file, index, length) for index in range(batch_size))

    def split(self) -> tuple[list[SampleRef], list[SampleRef]]:
        """The samples to train on, and those held out."""
        refs = list(self.refs())
        every = max(HOLD_OUT_EVERY, -(-len(refs) // MAX_HELD_OUT))
        return [ref for i, ref in enumerate(refs) if i % every], refs[::every]

    def counts(self, vocab_size: int) -> np.ndarray:
        """How often each token occurs."""
        tokens = (np.array(_lazily(file)["tokens"]).ravel() for file in self.files)
        return sum((np.bincount(t, minlength=vocab_size) for t in tokens), np.zeros(vocab_size))


def write_batch(file: Path, steps: Sequence[Step]) -> None:
    states = mx.stack([step.states for step in steps], axis=1)
    tensors = {f"states.{index}": own for index, own in enumerate(states)}
    tensors["tokens"] = mx.array([step.tokens for step in steps], mx.uint32).T
    tensors["likeliest"] = mx.array([step.labels for step in steps]).T
    save_arrays(file, tensors)


def save_arrays(file: Path, arrays: dict[str, mx.array]) -> None:
    mx.eval(arrays)
    with writing(file), atomic_path(file) as partial:
        mx.save_safetensors(str(partial), arrays)


@contextmanager
def writing(file: Path) -> Iterator[None]:
    try:
        yield
    except (OSError, RuntimeError) as error:  # MLX raises the latter when it cannot write
        raise MTPError(
            f"cannot write {file} ({first_line(error)}); make room, and run this again to resume"
        ) from None


def _lazily(file: Path) -> dict[str, mx.array]:
    return mx.load(str(file))  # type: ignore[return-value]
