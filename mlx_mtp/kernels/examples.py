"""Calls on which to check a kernel, and the comparison of its results with the reference's.

An example is made from a real call. It keeps the model's own weights and the shapes, but has random
inputs: real ones may be too tame to show a fault, as at position 0, where nothing turns.
"""

import copy
import math
from collections.abc import Callable
from typing import Any

import mlx.core as mx
from mlx_lm.models.base import create_causal_mask
from mlx_lm.models.cache import KVCache, QuantizedKVCache

from .operands import (
    DeltaInputs,
    DeltaSpan,
    DeltaWrites,
    Mask,
    Norm,
    SamplingParams,
    SigmoidRouter,
    TailCache,
    Weight,
    WindowMask,
    packing_of,
)
from .reference import Kernels
from .tree import TreeMask

Arguments = tuple[Any, ...]
Reference = Callable[..., Any]

# Of the largest value: several roundings, and far less than a misplaced weight causes.
TOLERANCE = {mx.bfloat16: 3e-2, mx.float16: 1e-2, mx.float32: 1e-2, mx.uint32: 0}
# The reference is slow in float32, above all on a CPU, so examples are no larger than this.
MOST_TOKENS, MOST_CONTEXT, SAMPLED_OUTPUTS, SAMPLED_EXPERTS = 40, 4096, 256, 32
POSITION = 253

_KEY = mx.array([0, 2026], mx.uint32)  # MLX's own generator belongs to the user
_PERIOD = 65521  # a prime, so that no two rows repeat each other


def noise(shape: tuple[int, ...], dtype: mx.Dtype, seed: int = 0) -> mx.array:
    """Normal values. Long runs repeat, since drawing millions takes a CPU seconds."""
    size = math.prod(shape)
    values = mx.random.normal((min(size, _PERIOD),), key=_KEY + seed).astype(dtype)
    return mx.tile(values, -(-size // len(values)))[:size].reshape(shape)


def _like(x: mx.array, seed: int = 0, token_axis: int = -2) -> mx.array:
    shape = list(x.shape)
    if x.ndim > 1:
        shape[token_axis] = min(shape[token_axis], MOST_TOKENS)
    return noise(tuple(shape), x.dtype, seed)


def activations(*args: Any) -> Arguments:
    """For a call in which every bare array has the shape `(..., tokens, width)`."""
    return tuple(_like(x, seed) if isinstance(x, mx.array) else x for seed, x in enumerate(args))


def embed(tokens: mx.array, weight: Weight) -> Arguments:
    return _sample_of(len(weight.matrix), 8).astype(tokens.dtype), weight


def add_norm(x: mx.array, y: mx.array, *rest: Any) -> Arguments:
    return _like(x), _like(y, 1), *rest


def norm_rope(
    queries: mx.array, keys: mx.array, norms: Any, rope: Any, _: int, values: Any = None
) -> Arguments:
    values = None if values is None else _like(values, 2, 1)
    return _like(queries, 0, 1), _like(keys, 1, 1), norms, rope, POSITION, values


def route_sigmoid(logits: mx.array, router: SigmoidRouter) -> Arguments:
    """With a small bias, since a large one would leave the choice to rounding."""
    return _like(logits), router._replace(bias=_like(router.bias, 1) / 10)


def experts(x: mx.array, indices: mx.array, scores: mx.array, *weights: Weight) -> Arguments:
    x, count = _like(x), min(len(weights[0].matrix), SAMPLED_EXPERTS)
    order = mx.argsort(noise((*x.shape[:-1], count), mx.float32, 1), axis=-1)
    chosen = mx.contiguous(order[..., : indices.shape[-1]]).astype(indices.dtype)
    return x, chosen, mx.softmax(_like(scores, 2), axis=-1), *weights


def attention(
    queries: mx.array, keys: mx.array, values: mx.array, _: Any, size: int, *rest: Any
) -> Arguments:
    cache = _filled(KVCache(), (len(keys), keys.shape[-1] // size, POSITION, size), keys.dtype)
    return (
        *(_like(x, seed, 1) for seed, x in enumerate((queries, keys, values))),
        cache,
        size,
        *rest,
    )


def attend(queries: mx.array, keys: Any, _: Any, like: Any, scale: float, mask: Mask) -> Arguments:
    queries, plain, tail = _like(queries), isinstance(keys, mx.array), type(like) is TailCache
    (batch, _, count, size), (_, heads, held, _) = queries.shape, (keys if plain else keys[0]).shape
    held = min(max(like.prefix.offset if tail else held, POSITION), MOST_CONTEXT)
    empty = KVCache() if plain else QuantizedKVCache(*packing_of(keys, size)[::-1])
    cache = _filled(empty, (batch, heads, held, size), queries.dtype)
    if tail:  # with large values, or two tokens among thousands would not show in the result
        shape, cache = (1, heads, 2, size), TailCache(cache)
        cache.update_and_fetch(noise(shape, queries.dtype), 50 * noise(shape, queries.dtype, 1))
    if isinstance(mask, WindowMask):  # a narrow one, so that a fault at its edge shows
        window = held // 2 + 1
        mask = WindowMask(create_causal_mask(count, held - count, window), window)
    if isinstance(mask, TreeMask) and not tail:  # a short text, or a wrong row would not show
        cache.trim(held - len(mask.tree) - 9)
    return queries, *cache.keys_and_values(), cache, scale, mask


def _filled(cache: Any, shape: tuple[int, ...], dtype: mx.Dtype) -> Any:
    cache.update_and_fetch(noise(shape, dtype, 3), noise(shape, dtype, 4))
    return cache


def gated_delta(
    state: mx.array, past: Any, accepted: int, queries: mx.array, like: DeltaWrites, *rest: Any
) -> Arguments:
    def writes(seed: int) -> DeltaWrites:
        keys, values, decay, beta = (_like(x, seed + i, 1) for i, x in enumerate(like))
        return DeltaWrites(keys * unit, values, mx.sigmoid(decay), mx.sigmoid(beta))

    unit, state = queries.shape[-1] ** -0.5, noise(state.shape, state.dtype)
    queries = _like(queries, 1, 1) * unit
    return state, writes(8), (queries.shape[1] + 1) // 2, queries, writes(4), *rest


def gated_delta_layer(
    state: mx.array,
    window: mx.array,
    past: Any,
    accepted: int,
    like: DeltaInputs,
    *rest: Any,
) -> Arguments:
    both = activations(*like, *like)
    past, inputs = DeltaInputs(*both[:4]), DeltaInputs(*both[4:])
    held = noise(state.shape, state.dtype), noise(window.shape, window.dtype, 1)
    return *held, past, (past.qkv.shape[1] + 1) // 2, inputs, *rest


def gated_delta_batch(
    states: mx.array, windows: mx.array, _: Any, spans: Any, like: DeltaInputs, weights: Any
) -> Arguments:
    """Two requests in each other's slots, as long as the longest real one."""
    count = max(span.tokens for span in spans)
    spans = [DeltaSpan(1, 1, count, 0, count, False), DeltaSpan(0, 0, 1, count, 1, True)]
    arrays = [noise((1, count + 1, x.shape[2]), x.dtype, n) for n, x in enumerate([*like] * 2)]
    held = (noise((2, *x.shape[1:]), x.dtype, 9) for x in (states, windows))
    return *held, DeltaInputs(*arrays[:4]), spans, DeltaInputs(*arrays[4:]), weights


def sample(logits: mx.array, params: SamplingParams, keys: Any, ids: Any = None) -> Arguments:
    logits, params = 3 * _like(logits), SamplingParams(0.8, 0.95, top_k=40)
    ids = None if ids is None else ids.size - mx.arange(ids.size, dtype=ids.dtype)
    return logits, params, keys[: len(logits)], ids


def agrees(reference: Reference, outputs: list[mx.array], args: Arguments) -> bool:
    """Whether `outputs` are what the reference gives in float32. It is false for NaN."""
    expected = listed(reference(Kernels(), *widened(renewed(args))))
    return all(_close(*pair) for pair in zip(outputs, expected, strict=True))


def roughly_agrees(reference: Reference, outputs: list[mx.array], args: Arguments) -> bool:
    """With the reference in the call's own types, for which MLX has already compiled its parts."""
    expected = listed(reference(Kernels(), *args))
    return all(_close(*pair, args[1].dtype) for pair in zip(outputs, expected, strict=True))


def product_agrees(reference: Reference, outputs: list[mx.array], args: Arguments) -> bool:
    """Only some outputs of a large matrix are compared."""

    def some_outputs(value: Any) -> Any:
        if isinstance(value, Weight):
            return value.rows(_sample_of(len(value.matrix), SAMPLED_OUTPUTS))
        if isinstance(value, mx.array):  # an output or a residual
            return value[..., _sample_of(value.shape[-1], SAMPLED_OUTPUTS)]
        return value if isinstance(value, Norm | None) else [*map(some_outputs, value)]

    return agrees(reference, some_outputs(outputs), (args[0], *some_outputs(args[1:])))


def experts_agree(reference: Reference, outputs: list[mx.array], args: Arguments) -> bool:
    weights = (weight.rows(slice(SAMPLED_EXPERTS)) for weight in args[3:])
    return agrees(reference, outputs, (*args[:3], *weights))


def choices_agree(reference: Reference, outputs: list[mx.array], args: Arguments) -> bool:
    """A router's experts may come in any order."""

    def in_order(indices: mx.array, scores: mx.array) -> list[mx.array]:
        return [mx.take_along_axis(x, mx.argsort(indices), -1) for x in (indices, scores)]

    return agrees(lambda *call: in_order(*reference(*call)), in_order(*outputs), args)


def embedding_agrees(reference: Reference, outputs: list[mx.array], args: Arguments) -> bool:
    return _close(outputs[0], reference(Kernels(), *args))


def samples_agree(reference: Reference, outputs: list[mx.array], args: Arguments) -> bool:
    """The filters' edges and near ties leave room for rounding in a few rows."""
    tokens, logprobs = reference(Kernels(), *args)
    return bool((tokens != outputs[0]).sum() <= len(tokens) // 8) and _close(outputs[1], logprobs)


def _close(ours: mx.array, expected: mx.array, rounded: mx.Dtype | None = None) -> bool:
    """`rounded` is the type in which `expected` was computed, unless that is float32."""
    tolerance = TOLERANCE[ours.dtype] + (TOLERANCE[rounded] if rounded else 0)
    allowed = tolerance * mx.abs(expected).max()
    return ours.shape == expected.shape and bool(mx.all(mx.abs(ours - expected) <= allowed))


def listed(result: Any) -> list[mx.array]:
    return [result] if isinstance(result, mx.array) else list(result)


def renewed(args: Arguments) -> Arguments:
    """The same call again. An operation may append to a cache, or scale its queries in place."""
    return tuple(copy.deepcopy(x) if isinstance(x, mx.array | KVCache) else x for x in args)


def widened(value: Any) -> Any:
    """The same in float32."""
    if isinstance(value, mx.array) and mx.issubdtype(value.dtype, mx.floating):
        return value.astype(mx.float32)
    if isinstance(value, tuple | list):
        parts = map(widened, value)
        return type(value)(*parts) if hasattr(value, "_fields") else tuple(parts)
    if type(value) is KVCache:
        return KVCache.from_state(widened(value.state))
    return value


def _sample_of(size: int, count: int) -> mx.array:
    """Both ends of a range, where a kernel's edge cases are, and some of its middle."""
    ends = [*range(min(size, count // 4)), *range(max(0, size - count // 4), size)]
    return mx.array(sorted({*ends, *range(0, size, 2 * size // count | 1)}))
