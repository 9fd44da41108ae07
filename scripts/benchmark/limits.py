"""Parts that set us beside a limit: memory, Python, numpy's BLAS, and llama.cpp's bare pass."""

import json
import shutil
import subprocess
import tempfile
import time
from functools import partial
from pathlib import Path
from statistics import median
from unittest.mock import patch

import click
import mlx.core as mx
import mlx.nn as nn
import numpy as np
from mlx.utils import tree_flatten, tree_map
from mlx_lm.models import llama

import mlx_mtp
from mlx_mtp.bench.engines.gguf_writer import gguf_for
from mlx_mtp.bench.stand_in import random_like
from mlx_mtp.cli.options import DEFAULT_MODEL
from mlx_mtp.kernels import select_kernels
from mlx_mtp.loading.passes import pass_timer
from mlx_mtp.models import Head, Target
from tests.support import tiny

from .divergence import divergence
from .paired import begin_report, interleave, report
from .roofline import roofline
from .weights import Weights, store_option

Folders = dict[str, Path]

# Llama 3.2 1B's
BILLION = {
    "model_type": "llama",
    "hidden_size": 2048,
    "intermediate_size": 8192,
    "num_hidden_layers": 16,
    "num_attention_heads": 32,
    "num_key_value_heads": 8,
    "vocab_size": 128_256,
    "rms_norm_eps": 1e-5,
    "tie_word_embeddings": True,
}


def passes(folders: Folders, rounds: int) -> None:
    for name, folder in folders.items():
        seconds = pass_timer(Target(mlx_mtp.load(folder)[0]), context=128)
        arms = {count: lambda _, count=count, f=seconds: 1000 * f(count) for count in (1, 4, 8)}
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


def billion(folders: Folders, rounds: int) -> None:
    """llama-bench scores only the last of its tokens, which favours llama.cpp a little."""
    if not (tool := shutil.which("llama-bench")):
        raise click.ClickException("put a native build's llama-bench on PATH")
    for name, extra in (("16-bit", {}), ("4-bit", {"quantization": {"group_size": 64, "bits": 4}})):
        with tempfile.TemporaryDirectory() as work, patch.dict("os.environ", MLX_MTP_CACHE=work):
            folder = _random_llama(Path(work), BILLION | extra)
            gguf, model = gguf_for(folder, [], Path(tool)), mlx_mtp.load(folder)[0]
            seconds, threads = pass_timer(Target(model)), model.mtp.kernels.threads
            command = [
                tool,
                "-m",
                gguf,
                "-t",
                str(threads),
                *["-p", "4", "-n", "0", "-r", "9", "-o", "json"],
            ]

            def theirs(_, command=command):
                (result,) = json.loads(subprocess.run(command, capture_output=True).stdout)
                return median(result["samples_ts"]) / 4

            arms = {
                "ours": lambda _, f=seconds: 1 / median(f(4) for _ in range(9)),
                "theirs": theirs,
            }
            runs = interleave(arms, [None], 3 * rounds)
        measure = f"{name}, 4-token passes of a 1B model against llama.cpp"
        report(measure, runs["ours"], runs["theirs"], "a second")


def _random_llama(folder: Path, config: dict) -> Path:
    model = llama.Model(llama.ModelArgs.from_dict(config))
    if "quantization" in config:
        nn.quantize(model, **config["quantization"])
    weights = dict(tree_flatten(tree_map(random_like, model.parameters())))
    mx.save_safetensors(str(folder / "model.safetensors"), weights)
    (folder / "config.json").write_text(json.dumps(config))
    tiny.write_tokenizer(folder)
    return folder


PARTS = {
    "passes": passes,
    "roofline": roofline,
    "divergence": divergence,
    "host": host,
    "product": product,
    "1b": billion,
}


@click.command(help=__doc__, short_help="Time single passes, and the machine's limits.")
@click.argument("parts", nargs=-1, type=click.Choice(list(PARTS)))
@click.option("--model", default=DEFAULT_MODEL, help="A 16-bit model, also run in 4 bits.")
@click.option("--rounds", default=3, type=click.IntRange(1), help="Repeats of each part.")
@store_option
def limits(parts: tuple[str, ...], model: str, rounds: int, store: Path) -> None:
    folders = {f"{bits}-bit": Weights(model, bits, store).mlx() for bits in (16, 4)}
    begin_report()
    for part in parts or PARTS:
        PARTS[part](folders, rounds)
