"""The model answers prompts in batches, and its states are kept as they come."""

import random
from collections import deque
from collections.abc import Iterator, Set
from typing import NamedTuple

import mlx.core as mx
from mlx_lm.models.cache import make_prompt_cache

from ..kernels import SamplingParams
from ..models import Target

# Near enough to greedy text for either use, and varied enough that a prompt can be asked twice.
RULE = SamplingParams(temp=0.5, top_k=20)
IN_PROMPT = -1
PICK_ROWS = 16


class Step(NamedTuple):
    """One position of every row."""

    tokens: list[int]
    likeliest: list[int]  # the model's greedy pick after the token, or IN_PROMPT
    states: mx.array  # (rows, width)


def answer(
    target: Target,
    prompts: Iterator[list[int]],
    end_ids: Set[int],
    rows: int,
    length: int,
    rng: random.Random,
) -> Iterator[Step]:
    """Advance `rows` texts in step, so that none needs padding or a mask.

    A row reads a prompt, answers it, and goes on with another prompt when the answer ends.
    """
    caches = make_prompt_cache(target.model)

    def next_prompt() -> list[int]:
        return next(prompts)[-(length * 3 // 4) :]  # which leaves room to answer

    unread = [deque(next_prompt()) for _ in range(rows)]
    picks = best = [0] * rows
    for _ in range(length):
        tokens = [p.popleft() if p else pick for p, pick in zip(unread, picks, strict=True)]
        states = target.states(mx.array(tokens, mx.uint32)[:, None], caches).squeeze(1)
        mx.eval(states)
        if not all(unread):
            logits, keys = target.final_logits(states), [rng.getrandbits(64) for _ in range(rows)]
            picks, best = (_picks(target, logits, rule, keys) for rule in (RULE, SamplingParams()))
        likeliest = [IN_PROMPT if rest else pick for rest, pick in zip(unread, best, strict=True)]
        for prompt, pick in zip(unread, picks, strict=True):
            if not prompt and pick in end_ids:
                prompt.extend([pick, *next_prompt()])
        yield Step(tokens, likeliest, states)


def _picks(target: Target, logits: mx.array, rule: SamplingParams, keys: list[int]) -> list[int]:
    """In groups of a verify pass's size, since only for those is the kernel checked and used."""
    groups = (slice(start, start + PICK_ROWS) for start in range(0, len(keys), PICK_ROWS))
    picks = [target.kernels.sample(logits[group], rule, keys[group])[0] for group in groups]
    return mx.concatenate(picks).tolist()  # type: ignore[return-value]
