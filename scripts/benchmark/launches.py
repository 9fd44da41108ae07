"""The launches of a pass at published shapes, and the host's time to build its graph.

Our passes have every kernel on. A count is not a speed: on a GPU, timing decides which stay on.
"""

import json
import time
from collections.abc import Callable
from copy import deepcopy
from functools import partial
from itertools import product
from typing import Any, NamedTuple

import click
import mlx.core as mx
import mlx.nn as nn
from mlx_lm.models.cache import KVCache, make_prompt_cache

from mlx_mtp.cache import Caches
from mlx_mtp.kernels import Kernels, SamplingParams, TailCache
from mlx_mtp.kernels.backend import Case, Launch
from mlx_mtp.kernels.metal import MetalKernels
from mlx_mtp.models import Target, attach, weight_of
from mlx_mtp.models.head import new_head, quantise_head
from mlx_mtp.models.target import put_on_kernels

from . import graphs, shapes

CONTEXT = 16  # tokens in the caches at the start
BUILDS = 10  # in a row, as in decoding
BASELINE, VERIFY = "mlx-lm, 1 token", "4 tokens"


class Step(NamedTuple):
    """A line of the table."""

    build: Callable[[Any], Any]  # takes the caches, and gives the outputs
    caches: Any
    module: nn.Module  # which has its weights


class Cost(NamedTuple):
    launches: int
    seconds: float


class StockMatmuls(MetalKernels):
    """As where stock's matmuls win, or the weights are in a format that only they take."""

    def launches(self, case: Case) -> tuple[Launch, ...]:
        return () if case.op in ("matmul", "swiglu", "experts") else tuple(super().launches(case))


def mlx_lm_pass(model: nn.Module) -> Step:
    cache = make_prompt_cache(model)
    model(mx.array([[0] * CONTEXT]), cache)
    return Step(partial(model, mx.array([[0]])), cache, model)


def our_pass(target: Target, count: int) -> Step:
    """Each pass of several tokens has half of them rejected, as had the one before it."""

    def run(tokens: mx.array, drafted: bool, caches: Caches) -> mx.array:
        caches.begin(len(tokens), drafted)
        logits, _ = target(tokens, caches)
        caches.commit(len(tokens) // 2 if drafted else len(tokens))
        return logits

    step = Step(partial(run, mx.array([0] * count), count > 1), target.fresh_caches(), target.model)
    run(mx.array([0] * CONTEXT), False, step.caches)
    step.build(step.caches)
    return step


def draft_step(target: Target, head: nn.Module, params: SamplingParams) -> Step:
    """A step after a cycle's first, which attends to the head's cache and to earlier drafts."""
    cache, token = KVCache(), mx.array([0])
    state = target.embed(token)
    head(state, state, cache)
    output = weight_of(target.output_layer)

    def run(tail: TailCache) -> mx.array:
        hidden = head(target.embed(token), state, tail)
        return target.kernels.draft_sample(hidden[0], output, params, 0, None)

    return Step(run, TailCache(cache), head)


def steps_of(stock: nn.Module, kernels: Kernels, fewer: Kernels) -> dict[str, Step]:
    ours, without_matmuls = deepcopy(stock), deepcopy(stock)
    family = attach(ours, kernels, None).family
    attach(without_matmuls, fewer, None)
    target = Target(ours)
    steps = {
        BASELINE: mlx_lm_pass(stock),
        "1 token (depth 0)": our_pass(target, 1),
        VERIFY: our_pass(target, 4),
        "4 tokens, stock matmuls": our_pass(Target(without_matmuls), 4),
    }
    if family and family.head_layer:
        head = new_head(family, family.text_model(ours))
        head.set_dtype(target.dtype)
        quantise_head(head)
        put_on_kernels(head, target.kernels, family)
        for label, params in (
            ("draft step", SamplingParams(1.0)),
            ("draft step, top-k 20 and top-p", SamplingParams(1.0, top_p=0.95, top_k=20)),
        ):
            steps[label] = draft_step(target, head, params)
    return steps


def measure(name: str, rounds: int) -> dict[str, Cost]:
    model = shapes.build(name)
    for step in steps_of(model, Kernels(), Kernels()).values():
        step.build(step.caches)  # which traces the compiled functions
    return graphs.as_on_metal(
        lambda: costs_of(steps_of(model, MetalKernels(), StockMatmuls()), rounds)
    )


def costs_of(steps: dict[str, Step], rounds: int) -> dict[str, Cost]:
    """The lines take turns, and each one's quickest build counts, since noise only adds time."""
    counts = {
        label: graphs.launches(partial(build, deepcopy(caches)), module.parameters()).total()
        for label, (build, caches, module) in steps.items()
    }
    seconds: dict[str, list[float]] = {label: [] for label in steps}
    for _, (label, (build, caches, _)) in product(range(rounds), steps.items()):
        # Shared caches would keep every graph alive, where running one frees it.
        copies = [deepcopy(caches) for _ in range(BUILDS)]
        while copies:
            own = copies.pop()
            began = time.thread_time()
            outputs = build(own)
            seconds[label].append(time.thread_time() - began)
            del outputs
    return {label: Cost(counts[label], min(seconds[label], default=0.0)) for label in steps}


def print_table(rounds: int) -> None:
    print("\n| model | graph | launches | against mlx-lm | build, ms | against mlx-lm |")
    print("|---|---|---|---|---|---|")
    for name in shapes.SHAPES:
        costs = measure(name, rounds)
        base = costs[BASELINE]
        for label, (count, seconds) in costs.items():
            print(
                f"| {name} | {label} | {count:,} | {count / base.launches:.2f}x "
                f"| {1000 * seconds:.1f} | {seconds / base.seconds:.2f}x |",
                flush=True,
            )


def print_json() -> None:
    counts = {}
    for name in ("27B", "35B-A3B"):
        costs = measure(name, 0)
        counts[name] = {"mlx_lm": costs[BASELINE].launches, "ours": costs[VERIFY].launches}
    print(json.dumps(counts))


@click.command()
@click.option("--rounds", default=3, type=click.IntRange(1), help="Repeats of each timing.")
@click.option("--json", "as_json", is_flag=True, help="Print only the counts.")
def launches(rounds: int, as_json: bool) -> None:
    """Count large models' graphs, as Metal would get them."""
    if as_json:
        print_json()
    else:
        print_table(rounds)
