"""XTC: now and then, exclude the likeliest tokens."""

import math
from typing import Any, NamedTuple

import mlx.core as mx

from ..kernels import SamplingParams, filtered


class Xtc(NamedTuple):
    probability: float
    threshold: float
    spared: tuple[int, ...]

    def apply(self, logprobs: mx.array, params: SamplingParams, coins: list[float]) -> mx.array:
        """Run the filters that mlx-lm runs before top-k. `coins` are uniform, one per row."""
        logprobs = filtered(logprobs, params._replace(top_k=0))
        shares = mx.softmax(logprobs, axis=-1)
        least_likely = mx.where(shares > self.threshold, shares, math.inf).min(-1, keepdims=True)
        excluded = (shares > least_likely) & (mx.array(coins)[:, None] < self.probability)
        if self.spared:
            excluded[:, list(self.spared)] = False
        return mx.where(excluded, -math.inf, logprobs)


def spared_by_xtc(tokenizer: Any) -> list[int]:
    """The tokens that mlx-lm's commands never exclude: a new line's, and the end tokens."""
    return [*tokenizer.encode("\n"), *tokenizer.eos_token_ids]
