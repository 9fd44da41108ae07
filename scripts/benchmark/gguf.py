"""Measures how faithfully, how fast and in how much memory a GGUF loads.

The KL divergence is taken at each position of some real text, over the 200 tokens that
llama-server finds likeliest, with all others as one. Make the two files with llama.cpp:

\b
  python convert_hf_to_gguf.py FOLDER --outtype f16 --outfile F16.gguf
  llama-quantize F16.gguf Q4_K_M.gguf Q4_K_M
  python -m scripts.benchmark gguf Q4_K_M.gguf --reference F16.gguf
"""

import json
import subprocess
import sys
from contextlib import closing
from pathlib import Path
from statistics import median

import click
import mlx.core as mx
import numpy as np

from mlx_mtp import load
from mlx_mtp.bench.engines.llama_build import INSTALL, Build, find_build
from mlx_mtp.bench.engines.llama_settings import llama_server as engine
from mlx_mtp.bench.engines.server import Server
from mlx_mtp.bench.sweep.plan import default_threads
from mlx_mtp.checkpoints import read_gguf

from .paired import this_machine

ROOT = Path(__file__).parents[2]
TEXTS = ("README.md", "docs/heads.md", "mlx_mtp/files.py")
TOP = 200

# In a process of its own, whose peak nothing else has raised. transformers would import PyTorch.
LOAD = """
import json, resource, sys, time
sys.modules["torch"] = None
began = time.perf_counter()
from mlx_mtp import load
from mlx_mtp.loading.memory import weight_bytes
unit = 1 if sys.platform == "darwin" else 1024
peak = lambda: resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * unit
imported, before = time.perf_counter(), peak()
model, _ = load(sys.argv[1])
size = weight_bytes(model) + (weight_bytes(model.mtp.head) if model.mtp.head else 0)
print(json.dumps([imported - began, time.perf_counter() - imported, before, peak(), size]))
"""

Top = dict[int, float]  # log-probabilities, by token


def llama_tops(build: Build, path: Path, texts: list[list[int]], skip: int) -> list[Top]:
    """Each request extends the last by a token, which the server's prompt cache makes cheap."""
    flags = ["--parallel", "1", "--ctx-size", "2048"]
    flags += ["--threads", str(threads)] if (threads := default_threads()) else []
    fields = {"n_predict": 1, "n_probs": TOP, "temperature": 0}
    server = Server(engine(build, read_gguf(path), flags))
    with closing(server.child):
        prompts = (ids[:end] for ids in texts for end in range(skip, len(ids)))
        replies = [server.post(fields | {"prompt": prompt}) for prompt in prompts]
    # It gives no probabilities for a token that is only part of a character.
    steps = [next(iter(reply.get("completion_probabilities", ())), {}) for reply in replies]
    return [{t["id"]: t["logprob"] for t in step.get("top_logprobs", ())} for step in steps]


def divergence(reference: Top, other: np.ndarray) -> float:
    """KL(reference || other), where `other` has the log-probabilities of the same tokens."""
    p, q = np.exp(list(reference.values())), np.exp(other)
    p, q = (np.append(shares, max(1 - shares.sum(), 1e-9)) for shares in (p, q))
    return float(p @ np.log(p / q))


def report_fidelity(build: Build, path: Path, reference: Path, length: int) -> None:
    model, tokenizer = load(path, head=False)
    skip = 8  # the first tokens have no context
    texts = [tokenizer.encode((ROOT / name).read_text())[: skip + length] for name in TEXTS]
    logits = mx.concatenate([model(mx.array([ids]))[0, skip - 1 : -1] for ids in texts])
    logits = logits.astype(mx.float32)
    ours = np.array(logits - mx.logsumexp(logits, axis=-1, keepdims=True), np.float64)
    same, exact = (llama_tops(build, file, texts, skip) for file in (path, reference))
    from_same, from_exact, agree = [], [], []
    for row, top, exact_top in zip(ours, same, exact, strict=True):
        if top and exact_top:
            shared = {token: exact_top[token] for token in exact_top if token in top}
            from_same.append(divergence(top, row[list(top)]))
            from_exact.append(divergence(shared, np.array([top[token] for token in shared])))
            agree.append(row.argmax() == max(top, key=top.__getitem__))
    near, far = np.mean(from_same), np.mean(from_exact)
    print(f"KL of ours from llama-server, same file:  {near:.5f} over {len(agree)} positions")
    print(f"KL of that file from {reference.name}:  {far:.5f}; ratio {near / far:.3f}")
    print(f"The likeliest token is the same at {np.mean(agree):.1%} of positions")


def report_loading(path: Path, rounds: int) -> None:
    """The first load is not counted: it checks the kernels, and fills the page cache."""
    # Through a shell that stays, since a direct child would inherit this process's peak.
    command = ["sh", "-c", '"$@"; exit', "sh", sys.executable, "-c", LOAD, path.absolute()]
    runs = [
        json.loads(subprocess.run(command, cwd=ROOT, check=True, stdout=subprocess.PIPE).stdout)
        for _ in range(rounds + 1)
    ]
    imports, seconds, before, peak, size = map(median, zip(*runs[1:], strict=True))
    print(f"Time to load: {seconds:.1f} s, after {imports:.1f} s of imports (median of {rounds})")
    print(
        f"Peak memory: {peak / 1e6:,.0f} MB, of which {before / 1e6:,.0f} MB before loading; "
        f"loading added {(peak - before) / size:.3f} times the {size / 1e6:,.0f} MB of weights"
    )


@click.command(help=__doc__, short_help="Measure the loading of a GGUF.")
@click.argument("path", type=click.Path(exists=True, dir_okay=False, path_type=Path))
@click.option(
    "--reference",
    type=click.Path(exists=True, dir_okay=False, path_type=Path),
    help="The same model in F16. Without it, only loading is measured.",
)
@click.option("--tokens", type=click.IntRange(1, 2000), default=96, help="Of each of three texts.")
@click.option("--rounds", type=click.IntRange(0), default=3, help="Loads to time.")
@click.option("--llama-server", metavar="PATH", help="[default: the one on PATH]")
def gguf(
    path: Path, reference: Path | None, tokens: int, rounds: int, llama_server: str | None
) -> None:
    print(f"{this_machine()}\n{path.name}")
    if rounds:
        report_loading(path, rounds)
    if reference:
        if (build := find_build(llama_server)) is None:
            raise click.ClickException(f"llama-server is not on PATH; {INSTALL}")
        print(build)
        report_fidelity(build, path, reference, tokens)
