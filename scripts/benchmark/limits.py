"""Parts that set us beside a limit: memory, arithmetic, float32, Python and numpy's BLAS."""

import tempfile
import time
from functools import partial
from pathlib import Path
from statistics import median
from unittest.mock import patch

import click
import mlx.core as mx
import numpy as np

import mlx_mtp
from mlx_mtp.cli.options import DEFAULT_MODEL
from mlx_mtp.converting import convert
from mlx_mtp.files import cache_folder, weights_fingerprint
from mlx_mtp.kernels import select_kernels
from mlx_mtp.loading.passes import Passes
from mlx_mtp.loading.target import model_folder
from mlx_mtp.models import Head, Target
from tests.support import tiny

from .divergence import divergence
from .paired import begin_report, interleave, report
from .roofline import roofline

Folders = dict[str, Path]


def passes(folders: Folders, rounds: int) -> None:
    for name, folder in folders.items():
        passes = Passes(Target(mlx_mtp.load(folder)[0]), context=128)
        arms = {
            count: lambda _, count=count, p=passes: 1000 * p.time(count).seconds
            for count in (1, 4, 8)
        }
        runs = interleave(arms, [None], 40 * rounds)
        for count in (4, 8):
            report(f"{name}, a pass over {count} tokens against 1", runs[count], runs[1], "ms")


def host(folders: Folders, rounds: int) -> None:
    """The CPU time of Python's thread, less that of building the model's and head's graphs."""
    inside = 0.0

    def timed(function):
        def call(*arguments):
            nonlocal inside
            began, result = time.thread_time(), function(*arguments)
            inside += time.thread_time() - began
            return result

        return call

    with tempfile.TemporaryDirectory() as work, patch.object(tiny, "VOCAB", 248_320):
        loaded = mlx_mtp.load(tiny.write_llama(Path(work), vocab_size=248_320))
    options = {"temp": 0.6, "top_k": 20, "top_p": 0.95, "seed": 0}
    with (
        patch.object(Target, "forward", timed(Target.forward)),
        patch.object(Head, "__call__", timed(Head.__call__)),
    ):
        for depth in (0, 3):
            times = []
            for _ in range(3 * rounds):
                responses = mlx_mtp.stream_generate(
                    *loaded, tiny.PROMPT, 200, depth=depth, **options
                )
                stats, began = next(responses).stats, time.thread_time() - inside
                sum(1 for _ in responses)
                times.append(1000 * (time.thread_time() - inside - began) / stats.cycles)
            measure = f"host time per cycle at depth {depth}, sampling from 248,320 tokens"
            print(f"| {measure} | | {median(times):.2f} ms | {len(times)} |", flush=True)


def product(folders: Folders, rounds: int) -> None:
    a, b = (np.ones(shape, np.float32) for shape in ((512, 576), (576, 1536)))
    ours = partial(select_kernels().product, mx.array(a), mx.array(b))

    def rate(multiply, _):
        time.sleep(0.3)  # the other side's threads spin for a while
        began = time.perf_counter()
        for _ in range(20):
            multiply()
        return 40 * a.size * b.shape[1] / (time.perf_counter() - began) / 1e9

    arms = {"ours": partial(rate, lambda: mx.eval(ours())), "numpy": partial(rate, lambda: a @ b)}
    runs = interleave(arms, [None], 5 * rounds)
    report("training's matrix product against numpy's", runs["ours"], runs["numpy"], "GFLOP/s")


def _in_4_bits(source: Path) -> Path:
    """Converted once, and then kept."""
    if not (folder := cache_folder() / "benchmark" / weights_fingerprint(source)).exists():
        convert(str(source), folder, quantize=True, q_bits=4)
    return folder


PARTS = {
    "passes": passes,
    "roofline": roofline,
    "divergence": divergence,
    "host": host,
    "product": product,
}


@click.command(help=__doc__, short_help="Time single passes, and the machine's limits.")
@click.argument("parts", nargs=-1, type=click.Choice(list(PARTS)))
@click.option("--model", default=DEFAULT_MODEL, help="A 16-bit model, also run in 4 bits.")
@click.option("--rounds", default=3, type=click.IntRange(1), help="Repeats of each part.")
def limits(parts: tuple[str, ...], model: str, rounds: int) -> None:
    source = model_folder(model, None, False).absolute()
    folders = {"16-bit": source, "4-bit": _in_4_bits(source)}
    begin_report()
    for part in parts or PARTS:
        PARTS[part](folders, rounds)
