"""Data generation: the target model answers prompts in batches, and yields its hidden states."""

import random
from collections import deque
from collections.abc import Iterator, Set
from typing import NamedTuple

import mlx.core as mx
from mlx_lm.models.cache import make_prompt_cache

from ..kernels import SamplingParams
from ..models import Target

# Near enough to greedy text for either use, and varied enough that a prompt can be asked twice.
SAMPLING = SamplingParams(temp=0.5, top_k=20)
IN_PROMPT = -1
SAMPLED_AT_ONCE = 16


class Step(NamedTuple):
    """One position of every sequence in the batch."""

    tokens: list[int]
    labels: list[int]  # the model's greedy next token, or IN_PROMPT
    states: mx.array  # [batch size, hidden size]


def generate_batch(
    target: Target,
    prompts: Iterator[list[int]],
    end_ids: Set[int],
    batch_size: int,
    length: int,
    rng: random.Random,
) -> Iterator[Step]:
    """Advance `batch_size` texts in step, so that none needs padding or a mask.

    Each reads a prompt, answers it, and goes on with another prompt when the answer ends.
    """
    caches = make_prompt_cache(target.model)

    def next_prompt() -> list[int]:
        return next(prompts)[-(length * 3 // 4) :]  # which leaves room to answer

    unread = [deque(next_prompt()) for _ in range(batch_size)]
    sampled = greedy = [0] * batch_size
    for _ in range(length):
        tokens = [p.popleft() if p else token for p, token in zip(unread, sampled, strict=True)]
        states = target.states(mx.array(tokens, mx.uint32)[:, None], caches).squeeze(1)
        mx.eval(states)
        if not all(unread):
            logits, keys = target.final_logits(states), [rng.getrandbits(64) for _ in tokens]
            sampled = _sample(target, logits, SAMPLING, keys)
            greedy = _sample(target, logits, SamplingParams(), keys)
        labels = [IN_PROMPT if rest else token for rest, token in zip(unread, greedy, strict=True)]
        for prompt, token in zip(unread, sampled, strict=True):
            if not prompt and token in end_ids:
                prompt.extend([token, *next_prompt()])
        yield Step(tokens, labels, states)


def _sample(target: Target, logits: mx.array, params: SamplingParams, keys: list[int]) -> list[int]:
    """In groups of a verify pass's size, since only for those is the kernel checked and used."""
    groups = (
        slice(start, start + SAMPLED_AT_ONCE) for start in range(0, len(keys), SAMPLED_AT_ONCE)
    )
    sampled = [target.kernels.sample(logits[group], params, keys[group])[0] for group in groups]
    return mx.concatenate(sampled).tolist()  # type: ignore[return-value]
