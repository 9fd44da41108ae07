"""Measures a head's speed-up on this machine."""

from collections.abc import Iterator
from itertools import islice
from typing import Any

import mlx.nn as nn

from ..api import stream_generate
from ..bench.paired import Ratio, ratio

PAIRS, TOKENS = 6, 96


def measure_speedup(
    model: nn.Module, tokenizer: Any, prompts: Iterator[list[int]], context: int
) -> Ratio:
    """Greedy decoding with the head alone against plain decoding, in pairs of alternating order."""

    def rate(prompt: list[int], drafting: bool) -> float:
        options: dict[str, Any] = {"drafter": "mtp"} if drafting else {"depth": 0}
        *_, last = stream_generate(model, tokenizer, prompt, min(TOKENS, context // 2), **options)
        return last.generation_tps

    rates: dict[bool, list[float]] = {True: [], False: []}
    for index, prompt in enumerate(islice(prompts, PAIRS + 1)):
        for drafting in (index % 2 == 0, index % 2 == 1):
            rates[drafting].append(rate(prompt[-context // 2 :], drafting))
    return ratio(rates[True][1:], rates[False][1:])  # the first pair is a warm-up
