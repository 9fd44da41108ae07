"""Each part of the benchmark prints its rows of a table."""

import logging
from collections.abc import Callable, Sequence
from functools import partial
from statistics import geometric_mean
from typing import Any

import mlx_mtp
from mlx_mtp.bench.paired import ratio
from mlx_mtp.bench.prompts import PROMPTS, encode
from mlx_mtp.loading.tuning import pass_timer
from mlx_mtp.models import Target

from . import limits
from .paired import Folders, interleave, load, race, report

TOKENS = 128
EDIT_TOKENS = 300  # most of the file


def rows(folders: Folders, rounds: int) -> None:
    for name, folder in folders.items():
        seconds = pass_timer(Target(load(mlx_mtp, folder)[0]), context=TOKENS)
        arms = {count: lambda _, count=count, f=seconds: 1000 * f(count) for count in (1, 4)}
        runs = interleave(arms, [None], 40 * rounds)
        report(f"{name}, a pass over 4 rows against 1", runs[4], runs[1], "ms")


def races(
    loaded: tuple[Any, Any], texts: Sequence[str], depths: Sequence[Any], count: int, **options: Any
) -> dict[Any, list[float]]:
    """Tokens per second at each depth, for each text."""
    runs: dict[Any, list[float]] = {depth: [] for depth in depths}
    for text in texts:
        start = partial(mlx_mtp.stream_generate, *loaded, encode(loaded[1], text), count, **options)
        for depth, rate in race({depth: start(depth=depth) for depth in depths}, count).items():
            runs[depth].append(rate)
    return runs


def depths(folders: Folders, rounds: int) -> None:
    print(
        "\n| weights | text | auto against depth 0 | best fixed depth | auto against it | pairs |"
    )
    print("|---|---|---|---|---|---|")
    for name, folder in folders.items():
        loaded = load(mlx_mtp, folder)
        for kind in ("code", "prose", "factual", "edit"):
            texts = PROMPTS[kind]
            if kind == "edit":
                fixed, count, repeats = (0, 3, 7, 11, 15), EDIT_TOKENS, 1
            else:
                fixed, count, repeats = (0, 1, 2, 3), TOKENS, 4 // len(texts)
            runs = races(loaded, texts * repeats * rounds, (*fixed, "auto"), count)
            best = max(fixed, key=lambda depth, runs=runs: geometric_mean(runs[depth]))
            cells = name, kind, ratio(runs["auto"], runs[0]), best, ratio(runs["auto"], runs[best])
            print(f"| {' | '.join(map(str, cells))} | {len(runs[0])} |", flush=True)


def useless_head(folders: Folders, rounds: int) -> None:
    logging.getLogger("mlx_mtp").setLevel(logging.ERROR)
    texts = [text for kind in ("code", "prose", "factual") for text in PROMPTS[kind]]
    for name, folder in folders.items():
        loaded = load(mlx_mtp, folder)
        loaded[0].mtp.head.norm.weight *= -1  # it now drafts the least likely token
        # Without n-gram drafts, whose gain could hide a loss.
        runs = races(loaded, texts * rounds, (0, "auto"), TOKENS, drafter="mtp")
        report(f"{name}, useless head: auto against depth 0", runs["auto"], runs[0], "tokens/s")


def head_alone(folders: Folders, rounds: int) -> None:
    for name, folder in folders.items():
        loaded = load(mlx_mtp, folder)
        runs = races(loaded, PROMPTS["code"] * rounds, (0, "auto"), TOKENS, drafter="mtp")
        report(f"{name}, MTP alone: auto against depth 0, code", runs["auto"], runs[0], "tokens/s")


PARTS: dict[str, Callable[[Folders, int], None]] = {
    "rows": rows,
    "head": head_alone,
    "useless-head": useless_head,
    "depths": depths,
    "bandwidth": limits.bandwidth,
    "host": limits.host,
    "product": limits.product,
    "1b": limits.billion,
}
