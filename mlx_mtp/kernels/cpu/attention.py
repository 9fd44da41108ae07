"""The operations of attention.cpp, and the calls that each takes."""

from typing import Any

import mlx.core as mx
import mlx.nn as nn
from mlx_lm.models.cache import KVCache
from mlx_lm.models.rope_utils import Llama3RoPE

from .. import examples
from ..cases import Case, token_bucket
from ..operands import (
    Mask,
    Norm,
    Rope,
    TailCache,
    WindowMask,
    packing_of,
)
from ..reference import Kernels
from ..tree import Tree, TreeMask, TreeRope
from .op import BLOCK, FLOATS, cpu_op, tree_context
from .slots import advance, own_rope, prefix_of, rope_operands, tree_args, tree_of

MAX_HEAD_SIZE = 512


def is_plain_cache(cache: Any, dtype: mx.Dtype) -> bool:
    kind = type(cache)
    plain = kind is KVCache or (kind is TailCache and _holds(cache.prefix, dtype))
    return plain and _holds(cache, dtype)


def is_causal(mask: Any, tokens: int) -> bool:
    """Whether each token sees all that comes before it, in a chain or in a tree."""
    whole_tree = type(mask) is TreeMask and not mask.window
    return whole_tree or isinstance(mask, str) or (mask is None and tokens == 1)


def is_usual_rope(rope: Any) -> bool:
    rope, _ = own_rope(rope)
    return type(rope) in (nn.RoPE, Llama3RoPE) and not rope.traditional


def _holds(cache: Any, dtype: mx.Dtype) -> bool:
    return cache.keys is None or cache.keys.dtype == dtype


def _takes_attention(
    dtype: mx.Dtype, size: int, queries: int, keys: int, values: int, *packing: int
) -> bool:
    fits = size % BLOCK == 0 and size <= MAX_HEAD_SIZE
    return dtype in FLOATS and fits and keys == values and queries % keys == keys % size == 0


def attention_case(
    dtype: mx.Dtype, tokens: int, tree: Tree | None, head_size: int, *widths: int
) -> Case:
    """`widths` are those of the queries, the keys and the values."""
    return Case("attention", (dtype, head_size, *widths), token_bucket(tokens), tree_context(tree))


def _attention_case(
    queries: mx.array,
    keys: mx.array,
    values: mx.array,
    cache: Any,
    size: int,
    rope: Rope,
    scale: float,
    mask: Any,
    norms: Any = None,
) -> Case | None:
    dtype, tokens = queries.dtype, queries.shape[1]
    taken = not norms and dtype == keys.dtype == values.dtype and is_usual_rope(rope)
    if not (taken and is_plain_cache(cache, dtype) and is_causal(mask, tokens)):
        return None
    widths = (x.shape[-1] for x in (queries, keys, values))
    return attention_case(dtype, tokens, tree_of(mask), size, *widths)


def _attention(
    cpu: Any,
    threads: int,
    queries: mx.array,
    keys: mx.array,
    values: mx.array,
    cache: Any,
    size: int,
    rope: Rope,
    scale: float,
    mask: Mask,
    norms: None = None,
) -> mx.array:
    tree = tree_args(tree_of(mask))
    (batch, tokens, _), heads, cached = queries.shape, keys.shape[-1] // size, cache.offset
    prefix = advance(cache, (batch, heads, tokens, size), queries.dtype)
    periods, shift, *turning = rope_operands(rope)
    place = prefix.offset + cached + shift, *turning, batch
    [cache.keys] = cpu.call(
        "append", 1, (cache.keys, keys, periods), (), (*place, cached, *tree), 1
    )
    unturned = 0, 0, 1, 1, batch, cached, 0
    [cache.values] = cpu.call("append", 1, (cache.values, values, None), (), unturned, 1)
    inputs = queries, periods, prefix.keys, prefix.values, cache.keys, cache.values
    args = *place, prefix.offset, cache.offset, heads, scale, *tree
    return cpu.call("attention", threads, inputs, ((queries.shape, queries.dtype),), args)[0]


def _norm_rope_case(
    queries: mx.array, keys: mx.array, norms: Any, rope: Rope, position: Any, values: Any = None
) -> Case | None:
    if not (is_usual_rope(rope) and isinstance(position, int) and queries.dtype == keys.dtype):
        return None
    shape = queries.dtype, queries.shape[-1], keys.shape[-1], own_rope(rope)[0].dims, bool(norms)
    tree = rope.tree if type(rope) is TreeRope else None
    return Case("norm_rope", shape, token_bucket(queries.shape[1]), tree_context(tree))


def _takes_norm_rope(dtype: mx.Dtype, size: int, key_size: int, turned: int, _: bool) -> bool:
    return dtype in FLOATS and turned <= size == key_size <= MAX_HEAD_SIZE


def _norm_rope(
    cpu: Any,
    threads: int,
    queries: mx.array,
    keys: mx.array,
    norms: tuple[Norm, Norm] | None,
    rope: Rope,
    position: int,
    values: mx.array | None = None,
) -> list[mx.array]:
    """For a cache that `attention` cannot write. MLX's own rope is some twenty operations here."""
    periods, shift, *turning = rope_operands(rope)
    tree, found = tree_args(rope.tree if type(rope) is TreeRope else None), []
    for x, norm in zip((queries, keys), norms or (None, None), strict=True):
        (batch, tokens, heads, size), x = x.shape, cpu.rms_norm(x, norm) if norm else x
        turned = (batch, heads, tokens, size), x.dtype
        args = position + shift, *turning, batch, 0, *tree
        found += cpu.call("append", 1, (None, x.flatten(2), periods), (turned,), args)
    if values is not None and norms:
        found.append(mx.fast.rms_norm(values, None, norms[1].eps).swapaxes(1, 2))
    return found


def _attend_case(
    queries: mx.array, keys: Any, values: Any, cache: Any, scale: float, mask: Mask
) -> Case | None:
    """None for a mask that is known only as an array."""
    if isinstance(mask, mx.array):
        return None
    (batch, heads, tokens, size), dtype = queries.shape, queries.dtype
    key_parts, value_parts = _parts(keys), _parts(values)
    (_, kv_heads, length, width), (bits, group) = key_parts[0].shape, packing_of(keys, size)
    taken = (
        [(x.shape, x.dtype) for x in key_parts] == [(x.shape, x.dtype) for x in value_parts]
        and (len(key_parts[0]), key_parts[-1].dtype) == (batch, dtype)
        and (type(cache) is not TailCache if bits else width == size)
        and _holds(prefix_of(cache), dtype)
        and length >= (1 if mask is None else tokens)
    )
    shape = dtype, size, heads * size, kv_heads * size, kv_heads * size, bits, group
    return (
        Case("attend", shape, token_bucket(tokens), tree_context(tree_of(mask))) if taken else None
    )


def _parts(stored: Any) -> list[mx.array]:
    """Of keys or values: they alone, or their codes, scales and biases."""
    return [stored] if isinstance(stored, mx.array) else [*stored]


def _attend(
    cpu: Any,
    threads: int,
    queries: mx.array,
    keys: Any,
    values: Any,
    cache: Any,
    scale: float,
    mask: Mask,
) -> mx.array:
    slots: list[Any] = [x for own in (keys, values) for x in [*_parts(own), None, None][:3]]
    (batch, heads, _, _), (_, kv_heads, length, _) = queries.shape, slots[0].shape
    prefix, window = prefix_of(cache), isinstance(mask, WindowMask | TreeMask) and mask.window
    seen = mask is not None, window or 0, *tree_args(tree_of(mask))
    args = batch, heads, prefix.offset, length, kv_heads, scale, *seen
    queries = queries.swapaxes(1, 2)
    inputs = queries, prefix.keys, prefix.values, *slots
    [out] = cpu.call("attend", threads, inputs, ((queries.shape, queries.dtype),), args)
    return out.swapaxes(1, 2)


ATTENTION = cpu_op(
    Kernels.attention, examples.attention, _attention_case, _takes_attention, _attention
)
NORM_ROPE = cpu_op(
    Kernels.norm_rope, examples.norm_rope, _norm_rope_case, _takes_norm_rope, _norm_rope
)
ATTEND = cpu_op(Kernels.attend, examples.attend, _attend_case, _takes_attention, _attend)
