"""Seeded calls of the kernel operations, and their comparison with the reference."""

from collections.abc import Iterator
from typing import Any, NamedTuple

import mlx.core as mx
import mlx.nn as nn
import numpy as np
from mlx_lm.models.base import create_causal_mask
from mlx_lm.models.cache import KVCache, QuantizedKVCache

from mlx_mtp.kernels import (
    DeltaInputs,
    DeltaWeights,
    DeltaWrites,
    Kernels,
    Norm,
    SamplingParams,
    TailCache,
    Tree,
    Weight,
    WindowMask,
)
from mlx_mtp.kernels.backend import Launch
from mlx_mtp.kernels.tree import TreeMask

from .backend import LoggedKernels, gpu_backend, on_metal

# Of the largest value. The kernels work in float32 and round once.
TOLERANCE = {mx.float32: 2e-5, mx.float16: 6e-4, mx.bfloat16: 4.2e-3, mx.uint32: 0}
STOCK_TOLERANCE = 1e-2  # stock MLX may multiply float32 as TF32 on a GPU


class Call(NamedTuple):
    op: str
    args: tuple[Any, ...]

    def on(self, kernels: Kernels) -> list[mx.array]:
        mx.eval(result := getattr(kernels, self.op)(*self.args))
        return list(result) if isinstance(result, tuple | list) else [result]

    def expected(self) -> list[mx.array]:
        """The reference's answer in float32, on the CPU."""
        with mx.stream(mx.cpu):
            return Call(self.op, _widened(self.args)).on(Kernels())


def _widened(value: Any) -> Any:
    if isinstance(value, mx.array):
        # A new array even from float32: mlx-lm's quantised attention scales its queries in place.
        return value.astype(mx.float32) * 1 if mx.issubdtype(value.dtype, mx.floating) else value
    if isinstance(value, tuple | list):
        parts = map(_widened, value)
        return type(value)(*parts) if hasattr(value, "_fields") else tuple(parts)
    return value


def normal(seed: int, shape: tuple[int, ...], dtype: mx.Dtype, scale: float = 1.0) -> mx.array:
    values = np.random.default_rng(seed).standard_normal(shape, np.float32)
    return mx.array(values * np.float32(scale)).astype(dtype)


def weight(seed: int, outputs: int, inputs: int, dtype: mx.Dtype, bits: int, group: int) -> Weight:
    matrix = normal(seed, (outputs, inputs), dtype, inputs**-0.5)
    if not bits:
        return Weight(matrix)
    packed, scales, biases = mx.quantize(matrix, group, bits)
    return Weight(packed, None, scales, biases, bits, group)


def linear(
    op: str, dtype: mx.Dtype, bits: int, group: int, tokens: int, outputs: int, inputs: int
) -> Call:
    """A call of `matmul` or `swiglu`."""
    seeds = (1, 2) if op == "swiglu" else (1,)
    weights = (weight(seed, outputs, inputs, dtype, bits, group) for seed in seeds)
    return Call(op, (normal(0, (1, tokens, inputs), dtype), *weights))


def attend(
    dtype: mx.Dtype,
    bits: int,
    group: int,
    length: int,
    heads: tuple[int, int, int],
    tokens: int,
    mask: Any = "causal",
) -> Call:
    """`heads` is the query heads, the KV heads and their size. Rejected drafts left NaN behind."""
    query_heads, kv_heads, size = heads
    cache = QuantizedKVCache(group, bits) if bits else KVCache()
    cache.update_and_fetch(*(normal(seed, (1, kv_heads, tokens, size), dtype) for seed in (1, 2)))
    cache.update_and_fetch(*[mx.full((1, kv_heads, 2, size), mx.nan, dtype)] * 2)
    cache.trim(2)
    queries = normal(0, (1, query_heads, length, size), dtype, 2.0)
    return Call("attend", (queries, *cache.keys_and_values(), cache, size**-0.5, mask))


def windowed(
    dtype: mx.Dtype, length: int, heads: tuple[int, int, int], tokens: int, window: int
) -> Call:
    mask = WindowMask(create_causal_mask(length, tokens - length, window), window)
    return attend(dtype, 0, 0, length, heads, tokens, mask)


def tree(rows: int) -> Tree:
    """Its parents come first, and in no other order."""
    return Tree((-1, *(max(0, row - 1 - row * 5 % 4) for row in range(1, rows))))


def in_tree(call: Call, rows: int, window: int | None = None) -> Call:
    """The same call, with its tokens as the last ones of a tree of so many rows."""
    if call.op != "attend":
        return Call(call.op, (*call.args, tree(rows)))
    return Call(call.op, (*call.args[:-1], TreeMask(tree(rows), call.args[0].shape[2], window)))


def with_tail(dtype: mx.Dtype, heads: tuple[int, int, int], tokens: int, drafts: int) -> Call:
    queries, _, _, prefix, scale, _ = attend(dtype, 0, 0, 1, heads, tokens).args
    tail, shape = TailCache(prefix), (1, heads[1], drafts, heads[2])
    stored = tail.update_and_fetch(normal(3, shape, dtype), normal(4, shape, dtype))
    return Call("attend", (queries, *stored, tail, scale, None))


def gated_delta(
    dtype: mx.Dtype,
    tokens: int,
    heads: tuple[int, int, int, int],
    accepted: int | None,
    commit: bool,
) -> Call:
    """`heads` is the key heads, the value heads and their sizes. `accepted` is of 4 past tokens."""
    key_heads, value_heads, key_size, size = heads

    def written(seed: int, count: int) -> DeltaWrites:
        keys = normal(seed, (1, count, key_heads, key_size), dtype, key_size**-0.5)
        # Slices of wider arrays, as in a model.
        values = normal(seed + 1, (1, count, value_heads + 1, size), dtype)[:, :, 1:]
        gates = mx.sigmoid(normal(seed + 2, (1, count, 2 * value_heads), mx.float32))
        return DeltaWrites(keys, values, gates[..., ::2], gates[..., 1::2].astype(dtype))

    state = normal(0, (1, value_heads, size, key_size), mx.float32)
    queries = normal(1, (1, tokens, key_heads, key_size), dtype, key_size**-0.5)
    past = None if accepted is None else written(2, 4)
    return Call("gated_delta", (state, past, accepted or 0, queries, written(5, tokens), commit))


def norm(seed: int, size: int, dtype: mx.Dtype) -> Norm:
    return Norm(1 + normal(seed, (size,), dtype, 0.2), 1e-5)


def gated_delta_layer(
    dtype: mx.Dtype,
    tokens: int,
    heads: tuple[int, int, int, int],
    accepted: int | None,
    commit: bool,
) -> Call:
    """`heads` is as for `gated_delta`. The past pass ends in two rejected tokens of NaN."""
    key_heads, value_heads, key_size, size = heads
    channels = 2 * key_heads * key_size + value_heads * size
    ends = np.cumsum([channels, value_heads * size, value_heads, value_heads]).tolist()

    def projected(seed: int, count: int, rejected: int) -> DeltaInputs:
        merged = normal(seed, (1, count + rejected, ends[-1]), dtype)
        merged[:, count:] = mx.nan
        return DeltaInputs(*mx.split(merged, ends[:-1], axis=-1))

    state = normal(0, (1, value_heads, size, key_size), mx.float32)
    window = normal(1, (1, 3, channels), dtype)
    gates = normal(2, (value_heads,), mx.float32) - 1, normal(3, (value_heads,), dtype)
    conv = normal(4, (channels, 4, 1), dtype, 0.5)
    weights = DeltaWeights(conv, *gates, norm(5, size, dtype), key_size)
    past, inputs = None if accepted is None else projected(6, accepted, 2), projected(7, tokens, 0)
    return Call("gated_delta_layer", (state, window, past, accepted or 0, inputs, weights, commit))


def add_norm(dtype: mx.Dtype, tokens: int, width: int, normed: bool = False) -> Call:
    x, y = (normal(seed, (1, tokens, width), dtype, 1 + seed) for seed in (0, 1))
    rest = (norm(3, width, dtype), mx.array([0.7], dtype)) if normed else ()
    return Call("add_norm", (x, y, norm(2, width, dtype), *rest))


def norm_rope(dtype: mx.Dtype, tokens: int, size: int, turned: int) -> Call:
    """Three query heads, each followed by its gate, then one key head: all in one array."""
    merged = normal(0, (1, tokens, 7, size), dtype)
    norms, rope = (norm(1, size, dtype), norm(2, size, dtype)), nn.RoPE(turned, base=1e7, scale=0.5)
    return Call("norm_rope", (merged[:, :, :6:2], merged[:, :, 6:], norms, rope, 29))


def route(dtype: mx.Dtype, tokens: int, experts: int, top_k: int, normalise: bool) -> Call:
    """The logits are a slice, and many are tied."""
    logits = mx.round(normal(0, (1, tokens, experts + 1), dtype, 8.0)) / 4
    return Call("route", (logits[..., :experts], top_k, normalise))


def experts(dtype: mx.Dtype, bits: int, tokens: int, top_k: int, width: int, inner: int) -> Call:
    def stack(seed: int, outputs: int, inputs: int) -> Weight:
        flat = weight(seed, count * outputs, inputs, dtype, bits, 32)
        parts = (None if x is None else mx.unflatten(x, 0, (count, outputs)) for x in flat[:4])
        return Weight(*parts, *flat[4:])

    count, rng = top_k + 3, np.random.default_rng(0)
    indices = mx.array(np.stack([rng.permutation(count)[:top_k] for _ in range(tokens)]), mx.uint32)
    scores = mx.softmax(normal(1, (1, tokens, top_k), dtype), axis=-1)
    weights = stack(2, inner, width), stack(3, inner, width), stack(4, width, inner)
    return Call("experts", (normal(5, (1, tokens, width), dtype), indices[None], scores, *weights))


def sample(dtype: mx.Dtype, tokens: int, size: int, params: SamplingParams, trimmed: bool) -> Call:
    ids = mx.array(np.random.default_rng(2).permutation(248320)[:size], mx.uint32)
    keys = [(row + 1) * 0x9E3779B97F4A7C15 % 2**64 for row in range(tokens)]
    logits = normal(0, (tokens, size), dtype, 2.0)
    return Call("sample", (logits, params, keys, ids if trimmed else None))


def assert_close(
    got: list[mx.array], expected: list[mx.array], stock: bool = False, roundings: int = 1
) -> None:
    for ours, theirs in zip(got, expected, strict=True):
        assert ours.shape == theirs.shape
        error = float(mx.abs(ours.astype(mx.float32) - theirs).max())
        tolerance = STOCK_TOLERANCE if stock and on_metal() else TOLERANCE[ours.dtype]
        allowed = roundings * tolerance * float(mx.abs(theirs).max())
        assert error <= allowed, f"wrong result: off by {error}, over {allowed}"


def each_launch(kernels: LoggedKernels, call: Call) -> Iterator[Launch]:
    """Plan each launch of the call's case in turn, with an empty log."""
    kernels.forget_choices()
    call.on(kernels)
    (case,) = kernels.chosen
    assert kernels.launches(case), f"no kernel takes {case}"
    for launch in kernels.launches(case):
        kernels.chosen[case] = launch
        kernels.log.clear()
        yield launch


def check(call: Call, backend: str = "metal", roundings: int = 1, **options: Any) -> None:
    """Every launch must match the reference, copy nothing large, and ignore the thread order."""
    expected = call.expected()
    with (
        gpu_backend(backend, **options) as kernels,
        gpu_backend(backend, skewed=True, **options) as skewed,
    ):
        for _ in each_launch(kernels, call):
            got = call.on(kernels)
            assert kernels.log
            assert not kernels.log.large_copies
            assert_close(got, expected, roundings=roundings)
            if not kernels.native:
                skewed.chosen = kernels.chosen
                same = map(mx.array_equal, got, call.on(skewed))
                assert all(same), "the result depends on the thread order"
