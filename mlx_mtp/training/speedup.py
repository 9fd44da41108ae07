"""Measures a head's speed-up on this machine."""

import time
from collections.abc import Iterator
from contextlib import closing
from itertools import islice
from typing import Any

import mlx.nn as nn

from ..api import stream_generate
from ..bench.paired import Ratio, ratio

PAIRS, TOKENS = 6, 96


def measure_speedup(
    model: nn.Module, tokenizer: Any, prompts: Iterator[list[int]], context: int, deadline: float
) -> Ratio | None:
    """Greedy decoding with the head alone against plain decoding, in pairs of alternating order.

    It makes the pairs that end before `deadline`, which may be none.
    """

    def rate(prompt: list[int], drafting: bool) -> float | None:
        options: dict[str, Any] = {"drafter": "mtp"} if drafting else {"depth": 0}
        if time.monotonic() >= deadline:
            return None
        responses = stream_generate(model, tokenizer, prompt, min(TOKENS, context // 2), **options)
        with closing(responses):
            for response in responses:
                if response.finish_reason:
                    return response.generation_tps
                if time.monotonic() >= deadline:
                    break
        return None

    rates: dict[bool, list[float]] = {True: [], False: []}
    for index, prompt in enumerate(islice(prompts, PAIRS + 1)):
        order = index % 2 == 0, index % 2 == 1
        first, second = (rate(prompt[-context // 2 :], drafting) for drafting in order)
        if first is None or second is None:
            break
        if index:  # the first pair is a warm-up
            rates[order[0]].append(first)
            rates[order[1]].append(second)
    return ratio(rates[True], rates[False]) if rates[True] else None
