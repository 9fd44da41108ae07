"""The answers on disk: a file per batch, read a row at a time, so that memory does not grow."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from itertools import count
from pathlib import Path
from typing import NamedTuple

import mlx.core as mx
import numpy as np

from ..errors import MTPError, first_line
from ..files import atomic_path
from .answering import Step

MIN_LENGTH = 16  # tokens in a row
HOLD_OUT_EVERY, MAX_HELD_OUT = 8, 32  # rows


class Row(NamedTuple):
    tokens: mx.array
    likeliest: mx.array
    states: mx.array  # (tokens, width)


class Place(NamedTuple):
    file: Path
    row: int
    length: int

    def read(self) -> Row:
        tensors = _lazily(self.file)
        states = tensors[f"states.{self.row}"]
        return Row(tensors["tokens"][self.row], tensors["likeliest"][self.row], states)


class Answers:
    def __init__(self, folder: Path) -> None:
        self._folder = folder

    @property
    def files(self) -> list[Path]:
        return sorted(self._folder.glob("answers-*.safetensors"))

    def next_file(self) -> Path:
        names = (self._folder / f"answers-{number:06}.safetensors" for number in count())
        return next(file for file in names if not file.exists())

    def places(self) -> Iterator[Place]:
        for file in self.files:
            rows, length = _lazily(file)["tokens"].shape
            yield from (Place(file, index, length) for index in range(rows))

    def split(self) -> tuple[list[Place], list[Place]]:
        """The rows to learn from, and those held out."""
        places = list(self.places())
        every = max(HOLD_OUT_EVERY, -(-len(places) // MAX_HELD_OUT))
        return [place for i, place in enumerate(places) if i % every], places[::every]

    def counts(self, vocab_size: int) -> np.ndarray:
        """How often each token occurs."""
        tokens = (np.array(_lazily(file)["tokens"]).ravel() for file in self.files)
        return sum((np.bincount(t, minlength=vocab_size) for t in tokens), np.zeros(vocab_size))


def write_batch(file: Path, steps: Sequence[Step]) -> None:
    states = mx.stack([step.states for step in steps], axis=1)
    tensors = {f"states.{index}": row for index, row in enumerate(states)}
    tensors["tokens"] = mx.array([step.tokens for step in steps], mx.uint32).T
    tensors["likeliest"] = mx.array([step.likeliest for step in steps]).T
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
