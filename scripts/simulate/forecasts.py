"""Runs mlx-lm and this package on a simulated Mac, through the calls that users make."""

import os
import statistics
import tempfile
import time
from collections.abc import Callable, Iterator
from itertools import pairwise
from typing import Any
from unittest.mock import patch

import mlx.core as mx
import mlx.nn as nn
import mlx_lm
import numpy as np
from mlx_lm.models.cache import make_prompt_cache

import mlx_mtp
from mlx_mtp import api
from mlx_mtp.chat import Engine, Prompt
from mlx_mtp.kernels.check import Checker
from mlx_mtp.loading.passes import Passes
from mlx_mtp.loading.tuning import Usage, check_kernels
from mlx_mtp.models import Target
from mlx_mtp.presets import Preset

from . import texts
from .chips import Chip
from .mac import BUILD_27B, Mac
from .models import our_model, stock_model
from .shapes import SHAPES
from .stand_ins import Process, launches_of

SHORT = 500
CONTEXTS: dict[str, tuple[int, dict[str, int]]] = {  # the prompt's tokens, and both sides' options
    "short": (SHORT, {}),
    "32k": (32000, {}),
    "32k-8bit": (32000, {"kv_bits": 8, "quantized_kv_start": 5000}),
}
REPLIES = {"code": 256, "prose": 128}  # tokens, for about as many cycles each
BASELINE_REPLY = 8  # mlx-lm's tokens all take the same time
TOKENIZER, SCRIPT = texts.tokenizer(), texts.Script()


def host_scale() -> float:
    """What an M1 takes for a second of this machine's Python, going by mlx-lm's 27B."""
    model, seconds = stock_model("27B"), []
    cache = make_prompt_cache(model)
    for _ in range(15):
        began = time.thread_time()
        logits = model(mx.array([[0]]), cache)
        seconds.append(time.thread_time() - began)
        launches_of(logits)
    return BUILD_27B / statistics.median(seconds)


def forecast(
    process: Process, chip: Chip, name: str, drafters: list[str], contexts: list[str]
) -> Iterator[dict[str, Any]]:
    """A row for each drafter, context and text. Ratios are of our speed to mlx-lm's."""
    mac, stock = process.use(Mac(chip)), stock_model(name)
    _mlx_lm(mac, stock, 16, {})  # which compiles its own kernels
    contexts = [context for context in contexts if context in SHAPES[name].contexts]
    baselines = {context: _mlx_lm(mac, stock, *CONTEXTS[context]) for context in contexts}
    compiled = set(mac.compiled)
    for drafter in drafters:
        mac = process.use(Mac(chip))
        mac.compiled |= compiled
        with tempfile.TemporaryDirectory() as os.environ["MLX_MTP_CACHE"]:
            checks = []
            for _ in range(2):
                model = our_model(name, drafter)
                checks.append(round(_check_seconds(mac, model, drafter), 3))
            # A machine compiles a kernel once, so later ones are counted, and slow no reply.
            mac.compile_seconds = 0
            facts = {"chip": chip.name, "model": name, "drafter": drafter, "check_seconds": checks}
            for context in contexts:
                reading, token, launches = baselines[context]
                for text, row in _ours(mac, model, drafter, *CONTEXTS[context]).items():
                    prefills = [reading / row.pop(key) for key in ("generate", "serve")]
                    yield facts | {
                        "context": context,
                        "text": text,
                        "decode": round(token / row.pop("token"), 3),
                        "prefill": round(min(prefills), 3),
                        "prefill_generate": round(prefills[0], 3),
                        "prefill_serve": round(prefills[1], 3),
                        "launches": round(row.pop("launches") / launches, 3),
                        "mlx_lm_tokens_per_second": round(1 / token, 1),
                        **row,
                    }


def pass_costs(process: Process, chip: Chip, name: str) -> dict[str, Any]:
    """The host's time and the launches of our pass of 4 tokens, against mlx-lm's of one."""
    mac, stock, model = process.use(Mac(chip)), stock_model(name), our_model(name)
    cache = make_prompt_cache(stock)
    mx.eval(stock(mx.array([_prompt(SHORT)]), cache))
    with tempfile.TemporaryDirectory() as os.environ["MLX_MTP_CACHE"]:
        check_kernels(model, Usage(tokens=4, context=0))
        builds = _verifier(model), lambda: stock(mx.array([[0]]), cache)
        # In turns, and the least of each, as this machine's speed varies.
        turns = [[_cost(mac, build) for build in builds] for _ in range(12)]
    ours, theirs = np.min(turns[2:], axis=0)
    host, launches = np.round(ours / theirs, 3).tolist()
    return {"chip": chip.name, "model": name, "host": host, "launches": launches}


def _verifier(model: nn.Module) -> Callable[[], mx.array]:
    """Builds one pass of 4 tokens after another."""
    passes, tokens = Passes(Target(model), SHORT), mx.array(_prompt(4), mx.uint32)
    return lambda: passes._run(passes._caches, tokens, drafts=True)


def _cost(mac: Mac, build: Callable[[], mx.array]) -> tuple[float, int]:
    """The host's seconds and the launches of a pass."""
    time.perf_counter()  # which charges Python's time so far
    before = mac.host_seconds, mac.launches.total()
    mx.eval(build())
    return mac.host_seconds - before[0], mac.launches.total() - before[1]


def _prompt(length: int) -> list[int]:
    return [*map(texts.word, range(length))]


def _timed(responses: Iterator[Any]) -> tuple[float, float, Any]:
    """The seconds to the first token and for each later one, and the last response."""
    began, times = time.perf_counter(), []
    for last in responses:  # noqa: B007
        times.append(time.perf_counter())
    return times[0] - began, (times[-1] - times[0]) / max(1, len(times) - 1), last


def _mlx_lm(mac: Mac, model: nn.Module, length: int, options: Any) -> tuple[float, float, int]:
    """Its time to the first token, a token's in mid-reply, and a pass's launches."""
    began, times, cache = time.perf_counter(), [], make_prompt_cache(model)
    call = model, TOKENIZER, _prompt(length), BASELINE_REPLY
    for _ in mlx_lm.stream_generate(*call, prompt_cache=cache, **options):
        times.append(time.perf_counter())
    before = mac.launches.total()
    mx.eval(model(mx.array([[0]]), cache))
    token = statistics.median(b - a for a, b in pairwise(times[1:-1]))
    return times[0] - began, token, mac.launches.total() - before


def _check_seconds(mac: Mac, model: nn.Module, drafter: str) -> float:
    """What the check takes of a new process's `generate`, with the compilations that it causes."""
    mac.restart()
    SCRIPT.acceptance, spent = texts.ACCEPTANCE[drafter, "code"], [0.0]

    def timed(function: Callable[..., Any]) -> Callable[..., Any]:
        def call(*args: Any) -> Any:
            before, began = spent[0], time.perf_counter()
            result = function(*args)
            spent[0] = before + time.perf_counter() - began  # one may call the other
            return result

        return call

    with (
        patch.object(api, "check_kernels", timed(api.check_kernels)),
        patch.object(Checker, "__call__", timed(Checker.__call__)),
    ):
        mlx_mtp.generate(model, TOKENIZER, _prompt(40), max_tokens=32)
    return spent[0]


def _ours(mac: Mac, model: nn.Module, drafter: str, length: int, options: Any) -> dict[str, Any]:
    engine, prompt = Engine(model, TOKENIZER, cache_bytes=8 << 30), _prompt(length)

    def served(tokens: int) -> Iterator[Any]:
        keywords = engine.admit(
            Prompt(prompt), Preset(), {"max_tokens": tokens, "temp": 0} | options
        )
        return engine.generate(Prompt(prompt), keywords)

    # The first use of a kind of cache has its own check.
    mlx_mtp.generate(model, TOKENIZER, _prompt(min(length, 9000)), max_tokens=16, **options)
    row = {
        "generate": _timed(mlx_mtp.stream_generate(model, TOKENIZER, prompt, 2, **options))[0],
        "serve": _timed(served(2))[0],
    }
    verify = _verifier(model)
    row["launches"] = [_cost(mac, verify) for _ in range(3)][-1][1]
    rows = {}
    for text, reply in REPLIES.items():
        SCRIPT.acceptance = texts.ACCEPTANCE[drafter, text]
        compiled = len(mac.compiled)
        _, token, last = _timed(served(reply))  # the prompt comes from the prefix cache
        rows[text] = row | {
            "token": token,
            "tokens_per_cycle": round(reply / last.stats.cycles, 2),
            "compilations": len(mac.compiled) - compiled,
        }
    return rows
