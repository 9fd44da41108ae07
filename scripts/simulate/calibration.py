"""Fits each chip's constants to some published timings, and tries them on the others."""

import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import mlx.core as mx
import numpy as np
from mlx_lm.models.cache import make_prompt_cache

from .chips import CHIPS, Chip, Fitted
from .mac import BUILD_27B, Mac
from .models import stock_model
from .stand_ins import launches_of

Workload = Callable[[Mac], float]  # gives its seconds
TIMING_ERROR = 0.05  # of a published time, as a logarithm
PRIOR_ERROR = np.array(Fitted(memory=0.15, arithmetic=0.15, launch=0.7, tensor=0.3))


class Timing(NamedTuple):
    chip: str
    mlx: tuple[int, ...]  # its version, where the source states none the newest of that date
    what: str
    workload: Callable[[], Workload]
    ms: float
    fitted: bool
    source: str  # on github.com


_model = functools.cache(stock_model)


def _passes(name: str, *lengths: int) -> list[list[str]]:
    """mlx-lm's launches for a text that is read in these parts, with logits for the last."""
    model, found = _model(name), []
    cache = make_prompt_cache(model)
    for index, length in enumerate(lengths, 1):
        logits = model(mx.array([[0] * length]), cache)
        found.append(launches_of([c.state for c in cache], logits if index == len(lengths) else ()))
    return found


def _waited_for(*evaluations: list[str], repeats: int = 1) -> Workload:
    def seconds(mac: Mac) -> float:
        for launches in evaluations:
            mac.wait(mac.submit(launches * repeats))
        return mac.now / repeats

    return seconds


def forward(name: str, tokens: int, context: int = 128) -> Callable[[], Workload]:
    """One pass, in a runtime whose host takes no time to speak of."""
    return lambda: _waited_for(_passes(name, context - 1, 1, tokens)[-1])


def prefill(name: str, tokens: int) -> Callable[[], Workload]:
    chunks = [min(2048, tokens - start) for start in range(0, tokens, 2048)]
    return lambda: _waited_for(*_passes(name, *chunks, 1))


def decode(name: str) -> Callable[[], Workload]:
    """A token of mlx-lm's loop, which builds a pass while the one before it runs."""

    def seconds(launches: list[str], mac: Mac) -> float:
        ends = [0.0]
        for _ in range(3):
            mac.work_on_host(BUILD_27B)
            ends.append(mac.submit(launches))
            mac.wait(ends[-2])
        return ends[-1] - ends[-2]

    return lambda: functools.partial(seconds, _passes(name, 128, 1, 1)[-1])


def matmul(rows: int, inputs: int, outputs: int, group: int, queued: int) -> Callable[[], Workload]:
    def build() -> Workload:
        x, scales = mx.zeros((rows, inputs), mx.float16), mx.zeros((outputs, inputs // group))
        parts = mx.zeros((outputs, inputs // 8), mx.uint32), *(scales.astype(x.dtype) for _ in "sb")
        mx.eval(x, parts)
        return _waited_for(launches_of(mx.quantized_matmul(x, *parts, True, group)), repeats=queued)

    return build


def attention(rows: int, heads: int, kv_heads: int, size: int, keys: int) -> Callable[[], Workload]:
    def build() -> Workload:
        shapes = (heads, rows), (kv_heads, keys), (kv_heads, keys)
        mx.eval(operands := [mx.zeros((1, *shape, size), mx.float16) for shape in shapes])
        return _waited_for(launches_of(mx.fast.scaled_dot_product_attention(*operands)), repeats=16)

    return build


_FIT, _TEST = True, False
_OLD, _0_32 = (0, 31), (0, 32)
_MLXCEL = "lablup/mlxcel, docs/benchmark_results/qwen38-mtp-m1ultra-2026-08-16.md"
_DSPARK = "ARahim3/mlx-dspark, src/mlx_dspark/multirow_attn.py"


def _curve(
    chip: str, mlx: Any, what: str, make: Callable[[int], Any], source: str, *points: Any
) -> list[Timing]:
    return [Timing(chip, mlx, what.format(n), make(n), ms, fit, source) for n, ms, fit in points]


# fmt: off
TIMINGS = [
    Timing("M1 Max", _OLD, "27B, a token", decode("27B"), 1000 / 20.371, _FIT,
           "youssofal/MTPLX#68"),
    *_curve("M1 Ultra", _0_32, "27B, a pass of {}", lambda n: forward("27B", n), _MLXCEL,
            (1, 43.6, _FIT), (2, 75.0, _TEST), (3, 104.4, _TEST), (4, 133.2, _FIT),
            (8, 238.7, _TEST)),
    Timing("M2 Max", _0_32, "35B-A3B, a token", decode("35B-A3B"), 1000 / 79.75, _FIT,
           "raullenchai/Rapid-MLX#1065"),
    *_curve("M3 Max", _0_32, "5120 x 13824, {} rows", lambda n: matmul(n, 5120, 13824, 64, 1),
            "ml-explore/mlx#3553",
            (1, 0.294, _FIT), (2, 0.329, _TEST), (3, 0.354, _TEST), (6, 0.454, _FIT)),
    *_curve("M3 Max", _0_32, "5120 x 17408, {} rows", lambda n: matmul(n, 5120, 17408, 64, 30),
            "ml-explore/mlx#3863", (1, 0.129, _FIT), (4, 0.165, _TEST), (6, 0.263, _TEST),
            (8, 0.323, _FIT), (32, 0.513, _FIT)),
    *_curve("M4 Pro", _0_32, "5120 x 17408, {} rows", lambda n: matmul(n, 5120, 17408, 128, 20),
            "ml-explore/mlx#3852",
            (1, 0.198, _FIT), (4, 0.198 * 1.43, _FIT), (8, 0.198 * 2.84, _FIT),
            (32, 0.198 * 4.5, _FIT)),
    *_curve("M4 Pro", _0_32, "5120 x 248320, {} rows", lambda n: matmul(n, 5120, 248320, 128, 20),
            "ml-explore/mlx#3852", (1, 2.725, _TEST), (5, 2.725 * 1.85, _TEST)),
    *_curve("M4 Pro", _0_32, "attention at 32k, {} rows", lambda n: attention(n, 24, 4, 256, 32000),
            _DSPARK, (1, 0.73, _FIT), (4, 1.95, _FIT), (8, 7.5, _FIT)),
    Timing("M4 Pro", _0_32, "27B at 32k, a pass of 4", forward("27B", 4, 32000), 124, _TEST,
           _DSPARK),
    Timing("M4 Pro", _OLD, "27B, prefill of 512", prefill("27B", 512), 512e3 / 111, _TEST,
           "youssofal/MTPLX#128"),
    Timing("M5 Pro", _OLD, "27B, a token", decode("27B"), 1000 / 17.3, _FIT,
           "ashhart/TensorFold, docs/recipes/qwen3.8-27b.md"),
    *_curve("M5 Max", _0_32, "27B, a pass of {}", lambda n: forward("27B", n), "lablup/mlxcel#1182",
            (1, 30.7, _FIT), (4, 37.3, _FIT), (8, 75.7, _TEST)),
    Timing("M5 Max", _OLD, "27B, a token", decode("27B"), 1000 / 30.37, _TEST,
           "youssofal/MTPLX, README.md"),
    Timing("M5 Max", _OLD, "35B-A3B, a token", decode("35B-A3B"), 1000 / 138.26, _FIT,
           "bstnxbt/dflash-mlx, README.md"),
    *_curve("M5 Max", _0_32, "27B, prefill of {}", lambda n: prefill("27B", n),
            "ddalcu/mlx-serve#120", (2048, 2048e3 / 630.8, _FIT), (32768, 32768e3 / 516.7, _TEST)),
    Timing("M5 Max", _OLD, "35B-A3B, prefill of 1479", prefill("35B-A3B", 1479), 536.5, _TEST,
           "magicnight/Mac-MLX#24"),
    *_curve("M5 Max", _0_32, "attention at 32k, {} rows", lambda n: attention(n, 32, 8, 128, 32768),
            "ml-explore/mlx#3826", (8, 1.319, _TEST), (16, 3.646, _FIT)),
]
# fmt: on


def calibrate() -> tuple[dict[str, Chip], list[dict[str, Any]]]:
    """The chips with their constants, and how each timing comes out on them."""
    workloads = {timing: timing.workload() for timing in TIMINGS}

    def modelled(timing: Timing, fitted: Fitted) -> float:
        mac = Mac(CHIPS[timing.chip]._replace(fitted=fitted, mlx=timing.mlx), compiles=False)
        return 1000 * workloads[timing](mac)

    chips = {
        name: chip._replace(fitted=_fit([t for t in TIMINGS if t.chip == name], modelled))
        for name, chip in CHIPS.items()
    }
    rows = [
        {"chip": t.chip, "what": t.what, "source": t.source, "measured": round(t.ms, 3)}
        | {"modelled": round(modelled(t, chips[t.chip].fitted), 3), "fitted": t.fitted}
        for t in TIMINGS
    ]
    return chips, rows


def median_error(rows: list[dict[str, Any]]) -> float:
    """Of the timings that were left out of the fit."""
    errors = (abs(row["modelled"] / row["measured"] - 1) for row in rows if not row["fitted"])
    return float(np.median([*errors]))


def _fit(timings: list[Timing], modelled: Callable[[Timing, Fitted], float]) -> Fitted:
    """Least squares on logarithms, with the typical constants as further observations."""

    def constants(change: np.ndarray) -> Fitted:
        return Fitted(*map(float, np.array(Fitted()) * np.exp(change)))

    def residuals(change: np.ndarray) -> np.ndarray:
        errors = np.log([modelled(t, constants(change)) / t.ms for t in timings if t.fitted])
        return np.concatenate([errors / TIMING_ERROR, change / PRIOR_ERROR])

    change, step = np.zeros(len(PRIOR_ERROR)), 0.01
    for _ in range(5):  # Gauss-Newton
        here = residuals(change)
        slopes = [(residuals(change + step * axis) - here) / step for axis in np.eye(len(change))]
        change -= np.linalg.lstsq(np.transpose(slopes), here, rcond=None)[0]
    return constants(change)
