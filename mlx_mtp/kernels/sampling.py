"""The noise and the filters that define sampling, in plain MLX operations."""

import math
from collections.abc import Sequence

import mlx.core as mx

from .operands import SamplingParams


def _scramble(x: mx.array) -> mx.array:
    """MurmurHash3's 32-bit finaliser."""
    x = (x ^ (x >> 16)) * mx.array(0x85EBCA6B, mx.uint32)
    x = (x ^ (x >> 13)) * mx.array(0xC2B2AE35, mx.uint32)
    return x ^ (x >> 16)


@mx.compile
def _gumbel(ids: mx.array, low: mx.array, high: mx.array) -> mx.array:
    bits = _scramble(_scramble(ids ^ low) + high)
    # 23 bits and a half are exact in float32, so the value is never 0 or 1.
    uniform = ((bits >> 9).astype(mx.float32) + 0.5) * 2.0**-23
    return -mx.log(-mx.log(uniform))


def split_key(key: int) -> tuple[int, int]:
    """A 64-bit noise key's low word and high word."""
    return key & 0xFFFFFFFF, key >> 32


def key_words(keys: Sequence[int]) -> mx.array:
    """64-bit noise keys as `(tokens, 2)` uint32, the low word first."""
    return mx.array([split_key(key) for key in keys], mx.uint32)


def gumbel(ids: mx.array, keys: Sequence[int]) -> mx.array:
    """Gumbel noise of shape `(keys, ids)`.

    It is a hash of the key and the token id, so a trimmed vocabulary sees the values that the
    whole one sees, and a kernel can compute any of them on the spot.
    """
    return _gumbel(ids, *mx.split(key_words(keys), 2, axis=1))


def log_probabilities(logits: mx.array) -> mx.array:
    """In float32."""
    logits = logits.astype(mx.float32)
    return logits - mx.logsumexp(logits, axis=-1, keepdims=True)


def filtered(logprobs: mx.array, params: SamplingParams) -> mx.array:
    """Set what top-p, min-p or top-k excludes to -inf. Ties with the last token kept stay in."""
    if not params.filters:
        return logprobs
    nucleus = 0 < params.top_p < 1
    size = logprobs.shape[-1]
    # Each filter keeps a run of the likeliest tokens, so together they are one floor.
    count = min(size, params.top_k or (size if nucleus else params.min_tokens_to_keep))
    if count == 1:
        top = logprobs.max(axis=-1, keepdims=True)
    else:
        top = -mx.sort(-(logprobs if count == size else mx.topk(logprobs, count)))
    floor = top[:, -1:] if params.top_k else mx.array(-math.inf)
    if nucleus:
        inside = mx.cumsum(mx.exp(top), axis=-1, inclusive=False) < params.top_p
        floor = mx.maximum(floor, mx.where(inside, top, math.inf).min(axis=-1, keepdims=True))
    if params.min_p > 0:
        spared = top[:, min(params.min_tokens_to_keep, count) - 1, None]
        floor = mx.maximum(floor, mx.minimum(top[:, :1] + math.log(params.min_p), spared))
    return mx.where(logprobs < floor, -math.inf, logprobs)
