"""Turns a recorded call into one that can run alone: the model's own weights, random inputs."""

import copy
import math
from typing import Any

import mlx.core as mx
from mlx_lm.models.base import create_causal_mask
from mlx_lm.models.cache import KVCache, QuantizedKVCache

from ..backend import CONTEXT_BUCKETS
from ..operands import (
    DeltaInputs,
    DeltaWeights,
    DeltaWrites,
    SamplingParams,
    TailCache,
    Weight,
    WindowMask,
)

Arguments = tuple[Any, ...]

SAMPLED_EXPERTS = 32  # an example chooses among the first, so that only those need widening
_KEY = mx.array([0, 2026], mx.uint32)  # MLX's own generator belongs to the user
_PERIOD = 65521  # a prime, so that no two rows repeat each other


def noise(shape: tuple[int, ...], dtype: mx.Dtype, seed: int = 0) -> mx.array:
    """Normal values. Long runs repeat, since drawing millions takes a CPU seconds."""
    size = math.prod(shape)
    values = mx.random.normal((min(size, _PERIOD),), key=_KEY + seed).astype(dtype)
    return mx.tile(values, -(-size // len(values)))[:size].reshape(shape)


def example(op: str, args: Arguments) -> Arguments:
    """Recorded activations would need the whole model to run, so none of them is kept."""
    first, *rest = args
    if op == "gated_delta":
        return _gated_delta(first, *rest[2:4])
    if op == "gated_delta_layer":
        return _gated_delta_layer(first, rest[0], *rest[3:5])
    if op == "embed":
        return sample_of(len(rest[0].matrix), 8).astype(first.dtype), *rest
    x = noise(first.shape, first.dtype)
    if op == "linear" and len(rest) == 3 and rest[2] is not None:
        rest[2] = noise(rest[2].shape, rest[2].dtype, 1)
    elif op in ("add_norm", "norm_rope"):
        rest[0] = noise(rest[0].shape, rest[0].dtype, 1)
        if op == "norm_rope":
            rest[-1] = CONTEXT_BUCKETS[0]  # at position 0 nothing turns
    elif op == "experts":
        rest[:2] = _choices(rest[0], rest[1], min(len(rest[2].matrix), SAMPLED_EXPERTS))
    elif op == "attention":
        keys, values, _, size, *rest = rest
        cache = _filled(
            KVCache(), (1, keys.shape[-1] // size, CONTEXT_BUCKETS[0] - 40, size), x.dtype
        )
        rest = [noise(keys.shape, x.dtype, 1), noise(values.shape, x.dtype, 2), cache, size, *rest]
    elif op == "attend":
        tail, keys = type(rest[2]) is TailCache, rest[0]
        held = rest[2].prefix.offset if tail else _first_array(keys).shape[2]
        rest = list(with_context(args, max(held, CONTEXT_BUCKETS[0] - 3))[1:])
    elif op == "sample":
        x, rest[0] = 3 * x, SamplingParams(0.8, top_p=0.95, top_k=min(40, x.shape[-1] - 1))
    return x, *rest


def with_context(args: Arguments, tokens: int) -> Arguments:
    """A call of `attend` on a cache of so many tokens, or of as many as its window holds."""
    queries, keys, _, like, scale, mask = args
    _, _, count, size = queries.shape
    tokens = min(tokens, getattr(like, "max_size", tokens) + count - 1)
    heads = _first_array(keys).shape[1]
    empty = (
        KVCache() if isinstance(keys, mx.array) else QuantizedKVCache(like.group_size, like.bits)
    )
    cache = _filled(empty, (1, heads, tokens, size), queries.dtype)
    if type(like) is TailCache:
        # Large values, or two tokens among thousands would not show in the result.
        shape, cache = (1, heads, 2, size), TailCache(cache)
        cache.update_and_fetch(noise(shape, queries.dtype), 50 * noise(shape, queries.dtype, 1))
    if isinstance(mask, WindowMask):  # a narrow one, so that a fault at its edge shows
        window = tokens // 2 + 1
        mask = WindowMask(create_causal_mask(count, tokens - count, window), window)
    return queries, *cache.keys_and_values(), cache, scale, mask


def _first_array(keys: Any) -> mx.array:
    return keys if isinstance(keys, mx.array) else keys[0]


def renewed(args: Arguments) -> Arguments:
    """The same call again. An operation may append to a cache, or scale its queries in place."""

    def fresh(value: Any) -> Any:
        if type(value) is KVCache:
            value = copy.copy(value)
            value.keys, value.values = fresh(value.keys), fresh(value.values)
        return copy.copy(value) if isinstance(value, mx.array) else value

    return tuple(map(fresh, args))


def widened(value: Any, outputs: int | None = None) -> Any:
    """The same in float32. Given `outputs`, a weight keeps only `sample_of` its rows."""
    if isinstance(value, Weight) and outputs is not None:
        stacked = value.matrix.ndim > 2
        value = value.rows(
            slice(SAMPLED_EXPERTS) if stacked else sample_of(len(value.matrix), outputs)
        )
    if isinstance(value, mx.array) and mx.issubdtype(value.dtype, mx.floating):
        return value.astype(mx.float32)
    if isinstance(value, tuple | list):
        parts = [widened(part, outputs) for part in value]
        return type(value)(*parts) if hasattr(value, "_fields") else tuple(parts)
    if type(value) is KVCache:
        return KVCache.from_state(widened(value.state))
    return value


def sample_of(size: int, count: int) -> mx.array:
    """Both ends of a range, where a kernel's edge cases are, and some of its middle."""
    ends = [*range(min(size, count // 4)), *range(max(0, size - count // 4), size)]
    return mx.array(sorted({*ends, *range(0, size, 2 * size // count | 1)}))


def _choices(indices: mx.array, scores: mx.array, experts: int) -> list[mx.array]:
    *tokens, top_k = indices.shape
    order = mx.argsort(noise((*tokens, experts), mx.float32, 1), axis=-1)
    chosen = mx.contiguous(order[..., :top_k]).astype(indices.dtype)
    return [chosen, mx.softmax(noise(scores.shape, scores.dtype, 2), axis=-1)]


def _filled(cache: Any, shape: tuple[int, ...], dtype: mx.Dtype) -> Any:
    cache.update_and_fetch(noise(shape, dtype, 3), noise(shape, dtype, 4))
    return cache


def _gated_delta(state: mx.array, queries: mx.array, like: DeltaWrites) -> Arguments:
    def writes(seed: int) -> DeltaWrites:
        keys, values, decay, beta = (noise(t.shape, t.dtype, seed + i) for i, t in enumerate(like))
        return DeltaWrites(
            keys * keys.shape[-1] ** -0.5, values, mx.sigmoid(decay), mx.sigmoid(beta)
        )

    count = queries.shape[1]
    past = writes(8) if 1 < count <= 16 else None  # only a pass with drafts follows one with drafts
    queries = noise(queries.shape, queries.dtype, 1) * queries.shape[-1] ** -0.5
    return noise(state.shape, state.dtype), past, (count + 1) // 2, queries, writes(4), past is None


def _gated_delta_layer(
    state: mx.array, window: mx.array, like: DeltaInputs, weights: DeltaWeights
) -> Arguments:
    def inputs(seed: int) -> DeltaInputs:
        return DeltaInputs(*(noise(t.shape, t.dtype, seed + i) for i, t in enumerate(like)))

    count = like.qkv.shape[1]
    past = inputs(8) if 1 < count <= 16 else None
    held = noise(state.shape, state.dtype), noise(window.shape, window.dtype, 1)
    return *held, past, (count + 1) // 2, inputs(4), weights, past is None
