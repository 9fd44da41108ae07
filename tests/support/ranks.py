"""What each of two ranks runs for `test_distributed`, in one launch since imports take seconds.

Rank 1 is as unlike rank 0 as a machine could be: other kernels, seeds and clock, and wrong tokens.
"""

import contextlib
import gc
import io
import itertools
import json
import os
import random
import re
import sys
import tempfile
from pathlib import Path
from types import SimpleNamespace
from unittest.mock import patch

import mlx.core as mx
import mlx.nn as nn
from mlx.nn.layers.distributed import shard_linear
from mlx_lm.models.cache import make_prompt_cache
from mlx_lm.sample_utils import make_sampler
from mlx_lm.utils import sharded_load
from scripted import forcing, run, scripted, stream
from tiny import END, PROMPT

import mlx_mtp
from mlx_mtp.engine import PLAIN, Choice, Controller, Request, scheduler
from mlx_mtp.kernels import Kernels, select_kernels
from mlx_mtp.loading import load as loading
from mlx_mtp.loading.memory import weight_bytes
from mlx_mtp.models import put_on_kernels
from mlx_mtp.models.changes import graph_node
from mlx_mtp.sharding.watchdog import watchdog
from scripts.count_messages import count, counting

RANK = int(os.environ.get("MLX_RANK", 0))
TOKENS = 16
REPETITIVE = PROMPT[:6] * 3


class Contrary(Kernels):
    def __init__(self):
        super().__init__()
        self.matrices = set()

    def matmul(self, x, weight):
        self.matrices.add(graph_node(weight.matrix).value)
        return super().matmul(x, weight)

    def sample(self, *args):
        tokens, logprobs = super().sample(*args)
        return tokens ^ 1, logprobs


def load(folder, **options):
    with patch.object(loading, "select_kernels", lambda _: Contrary()) if RANK else patch.dict({}):
        return mlx_mtp.load(folder, **options)


def told(generation):
    cycles = [[cycle.drafter, cycle.drafts, cycle.accepted] for cycle in generation.stats.trace]
    return {"tokens": generation.tokens, "cycles": cycles, "mixed": generation.mixed}


def generations(loaded):
    """The test's own process runs these too, on the whole model."""
    if type(loaded[0]) not in loading.FAMILIES:
        return {"copied": run(loaded, 16, REPETITIVE, drafter="ngram")}
    return {
        "greedy": run(loaded, TOKENS, prefill_step_size=16),
        "sampled": run(loaded, TOKENS, temp=2.0, seed=1 + RANK, presence_penalty=0.5),
        "plain": run(loaded, 4, depth=0),
    }


def memory(folder):
    gc.collect()
    before = mx.get_active_memory()
    mx.reset_peak_memory()
    model, _ = load(folder)
    peak, held = mx.get_peak_memory() - before, mx.get_active_memory() - before
    return {"peak": peak, "held": held, "weights": weight_bytes(model)}


def family(folder):
    loaded = model, _ = load(folder)
    runs = generations(loaded)
    linears = [m for m in model.modules() if re.search("Sharded.*Linear", type(m).__name__)]
    matrices = [graph_node(linear.weight).value for linear in linears]
    return {
        "runs": {name: told(one) for name, one in runs.items()},
        "logprobs": next(iter(runs.values())).logprobs[-1].tolist(),
        "layers": sum(map(weight_bytes, model.layers)),
        "on_kernels": RANK and [matrix in model.mtp.kernels.matrices for matrix in matrices],
    }


def uses(loaded):
    """Other ways to call the API. The test's own process runs these too."""
    greedy = make_sampler()
    cache = make_prompt_cache(loaded[0])
    with contextlib.closing(stream(loaded, prompt_cache=cache)) as responses:
        begun = [response.token for response in itertools.islice(responses, 6)]
    pairs = zip(stream(loaded, 8, depth=0), stream(loaded, 8, PROMPT[:9]), strict=True)
    return {
        "interleaved": [[a.token, b.token] for a, b in pairs],
        "closed": begun,
        "continued": run(loaded, 8, PROMPT[:3], prompt_cache=cache).tokens,
        "ended at a limit": run(loaded, 8, PROMPT[:3], prompt_cache=cache, depth=0).tokens,
        "stopped": run(loaded, stop=chr(begun[4]), depth=0).tokens,
        "own sampler": run(loaded, 16, sampler=lambda scores: greedy(scores) + RANK).tokens,
        "quantised cache": run(loaded, 8, kv_bits=8, kv_group_size=32, quantized_kv_start=9).tokens,
    }


def endings(loaded):
    """The text ends at a token that no rank has read yet, where rank 0 would draft on."""

    def ending(tokens, **options):
        with scripted(tokens):
            return run(loaded, logits_processors=[forcing(tokens)], **options).tokens

    quantising = {"kv_bits": 8, "kv_group_size": 32, "quantized_kv_start": len(PROMPT) + 1}
    return [ending([5, 6, 7, 8, END]), ending([5, END], **quantising)]


def auto(loaded):
    """By rank 0's clock every cycle costs the same, so drafting pays. Rank 1's is noise."""
    ticks = itertools.count()
    clock = (lambda: next(ticks) + random.random()) if RANK else lambda: next(ticks)
    with patch.object(scheduler, "time", SimpleNamespace(perf_counter=clock)):
        return told(run(loaded, 60, depth="auto", drafter="auto"))


def overlap(loaded):
    """Rank 0 wants drafts for a while, between two runs of plain cycles."""
    begin_pass, waited = Request.begin_pass, []

    def noting(self, *drafts):
        if self.reply.sent:
            waited.append(not self.reply.in_flight)
        return begin_pass(self, *drafts)

    def choose(self, batch):
        self._batch, own = batch, batch[0].drafters["mtp"].layers
        return [Choice("mtp", 2) if own and 10 <= len(waited) < 15 else PLAIN]

    with patch.object(Request, "begin_pass", noting), patch.object(Controller, "choose", choose):
        return told(run(loaded, 36, depth="auto")) | {"waited": waited}


def refusal(work):
    try:
        work()
    except mlx_mtp.MTPError as error:
        return str(error)
    return None


def refusals(folders, loaded):
    llama = folders["llama"]
    works = {
        "family": lambda: load(folders["qwen3_next"]),
        "heads": lambda: load(folders["one kv head"]),
        "groups": lambda: load(folders["odd groups"]),
        "adapter": lambda: load(llama, adapter_path=llama),
        "one adapter": lambda: load(llama, adapter_path=llama if RANK else None),
        "head": lambda: load(folders["qwen3"], head=llama),
        "missing": lambda: load(Path(llama, "absent") if RANK else llama),
        "models": lambda: load(folders["qwen3_5"] if RANK else llama),
        "prompts": lambda: run(loaded, prompt=PROMPT[RANK:]),
        "limits": lambda: run(loaded, 8 + RANK),
        "spaces": lambda: run(loaded, keep_leading_space=bool(RANK)),
        "one prompt": lambda: run(loaded, prompt=[] if RANK else PROMPT),
        "one option": lambda: run(loaded, depth=3 if RANK else 99),
        "no head": lambda: run(load(folders["qwen3"])),
        "prefix": lambda: run(loaded, prefix_cache=None if RANK else mlx_mtp.PrefixCache()),
    }
    return {name: refusal(work) for name, work in works.items()}


def biased_sums():
    """The largest error of a split layer with a bias, which only one rank may add."""
    mx.random.seed(0)
    plain, x, errors = nn.Linear(128, 8), mx.random.normal((3, 128)), []
    for whole in (plain, plain.to_quantized()):
        part = shard_linear(whole, "sharded-to-all").eval()
        put_on_kernels(part, Kernels())
        errors.append(mx.abs(part(mx.split(x, 2, axis=1)[RANK]) - whole(x)).max().item())
    return errors


def other_loaders(folder):
    own = mlx_mtp.load(folder, shard=False)
    twice = load(folder)
    twice[0].shard()
    with counting() as counts:
        alone = run(own, 8 + RANK).tokens[:8]
    theirs = run(sharded_load(folder), 8, drafter="ngram").tokens
    return {"tokens": [alone, run(twice, 8).tokens, theirs], "messages": counts.total()}


def printed(loaded):
    with contextlib.redirect_stdout(io.StringIO()) as out:
        mlx_mtp.generate(*loaded, PROMPT, verbose=True, max_tokens=4)
    return out.getvalue()


def checking(folder):
    """Each rank checks its kernels, and none times a pass, which would wait for the others."""
    with tempfile.TemporaryDirectory() as cache:
        select_kernels()  # compiled in the usual cache folder, before that moves
        with patch.dict(os.environ, MLX_MTP_CHECK="1", MLX_MTP_CACHE=cache):
            loaded = load(folder)
        with patch.dict(os.environ, MLX_MTP_CHECK="1"):
            return {"tokens": run(loaded, 8).tokens, "timed": loaded[0].mtp.kernels.pass_seconds}


def out_of_step(folder):
    """Rank 1 alone leaves a generation early, and begins the next."""
    loaded = load(folder)
    for response in stream(loaded):
        if RANK and response.generation_tokens == 5:
            break
    run(loaded)


def everything(root):
    folders, splittable = json.loads((root / "folders.json").read_text())
    results = {name: family(folders[name]) for name in splittable}
    results["memory"] = memory(folders["wide"])
    llama, qwen = load(folders["llama"]), load(folders["qwen3_5"])
    results |= {
        "refusals": refusals(folders, llama),
        "uses": uses(qwen),
        "endings": endings(llama),
        "auto": auto(llama),
        "overlap": overlap(llama),
        "counts": [count(qwen, PROMPT, 41, depth) for depth in (0, 3)],
        "biased sums": biased_sums(),
        "other loaders": other_loaders(folders["llama"]),
        "checking": checking(folders["llama"]),
        "printed": printed(llama),
    }
    (root / f"{RANK}.json").write_text(json.dumps(results))
    for response in stream(llama, 1000, depth=0):
        if RANK and response.generation_tokens == 5:
            os._exit(0)  # the one way to die at which mlx.launch would not end the other rank


if __name__ == "__main__":
    mx.distributed.init()
    for connection in watchdog()._sockets:
        connection.setblocking(True)  # MLX polls, which on a busy machine makes this take minutes
    globals()[sys.argv[1]](Path(sys.argv[2]))
