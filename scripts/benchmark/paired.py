"""Runs that are interleaved within one process, more finely than `mlx_mtp compare` can."""

import random
import tempfile
import time
from collections import defaultdict
from collections.abc import Callable, Hashable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from itertools import islice
from pathlib import Path
from statistics import geometric_mean
from typing import Any, TypeVar

import mlx.core as mx
import mlx_lm
from mlx_lm.generate import generation_stream

from mlx_mtp import machine
from mlx_mtp.bench.paired import ratio
from mlx_mtp.checkpoints import locate, model_files
from mlx_mtp.cli.options import DEFAULT_MODEL

TURN = 16  # tokens

Name = TypeVar("Name", bound=Hashable)
Case = TypeVar("Case")
Folders = dict[str, Path]


@contextmanager
def default_models() -> Iterator[Folders]:
    """In bf16 and 4 bits. It also prints the head of the table that `report` fills."""
    source = locate(DEFAULT_MODEL, model_files())
    with tempfile.TemporaryDirectory() as work:
        folders = {"bf16": source, "4-bit": Path(work) / "4-bit"}
        mlx_lm.convert(str(source), str(folders["4-bit"]), quantize=True)
        print(f"\n{machine.chip()}, {machine.system()}, MLX {mx.__version__}\n")
        print("| measure | ratio (95% interval) | sides | pairs |\n|---|---|---|---|")
        yield folders


def load(library: Any, folder: Path, **options: Any) -> tuple[Any, Any]:
    """With no end token, so that every run has the same length."""
    model, tokenizer = library.load(str(folder), **options)
    tokenizer.eos_token_ids = []
    return model, tokenizer


def interleave(
    arms: Mapping[Name, Callable[[Case], float]], cases: Sequence[Case], rounds: int
) -> dict[Name, list[float]]:
    """Run every arm on each case back to back, in shuffled order, so that load hits them alike."""
    results: dict[Name, list[float]] = defaultdict(list)
    draw = random.Random(0)
    for case in list(cases) * rounds:
        for name in draw.sample(list(arms), len(arms)):
            results[name].append(arms[name](case))
    return results


def race(streams: Mapping[Name, Iterator[Any]], count: int) -> dict[Name, float]:
    """Tokens per second of generations that take turns, each of `count` tokens.

    Load can change within seconds, which hides a difference of a few percent between whole runs.
    """
    seconds = dict.fromkeys(streams, 0.0)
    for name, stream in streams.items():
        # The first response carries the time since the first token was known, without the prefill.
        seconds[name] = 1 / next(stream).generation_tps
        seconds[name] += _advance(stream, 0)
    for _ in range(1, count, TURN):
        for name in random.sample(list(streams), len(streams)):
            seconds[name] += _advance(streams[name], TURN)
    return {name: (count - 1) / total for name, total in seconds.items()}


def _advance(stream: Iterator[Any], tokens: int) -> float:
    """The time for so many tokens, and for the work that they leave queued."""
    began = time.perf_counter()
    for _ in islice(stream, tokens):
        pass
    mx.synchronize(generation_stream)
    return time.perf_counter() - began


def report(measure: str, ours: Sequence[float], theirs: Sequence[float], unit: str) -> None:
    sides = f"{geometric_mean(ours):.1f} against {geometric_mean(theirs):.1f} {unit}"
    print(f"| {measure} | {ratio(ours, theirs)} | {sides} | {len(ours)} |", flush=True)
