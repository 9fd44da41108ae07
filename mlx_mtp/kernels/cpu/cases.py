"""Names the case of a call, and says which cases the C++ kernels take. They trust their inputs."""

from collections.abc import Callable, Sequence
from typing import Any

import mlx.core as mx
import mlx.nn as nn
from mlx_lm.models.cache import KVCache
from mlx_lm.models.rope_utils import Llama3RoPE

from ..backend import Case, token_bucket
from ..operands import Layout, Mask, Norm, TailCache, Weight, unshifted

FLOATS = (mx.float32, mx.float16, mx.bfloat16)
BLOCK = 32  # what the widest vectors decode at a time
MAX_HEAD_SIZE = 512


def linear_case(
    op: str, dtype: mx.Dtype, tokens: int, width: int, norm: Norm | None, weights: Sequence[Weight]
) -> Case:
    gain = norm is not None and (norm.gain.dtype, norm.gain.shape)
    return Case(op, (dtype, width, gain, *[w.layout for w in weights]), token_bucket(tokens))


def attention_case(dtype: mx.Dtype, tokens: int, head_size: int, *widths: int) -> Case:
    """`widths` are those of the queries, the keys and the values."""
    return Case("attention", (dtype, head_size, *widths), token_bucket(tokens))


def attend_case(queries: mx.array, keys: Any, values: Any, prefix: Any, mask: Mask) -> Case | None:
    """None for a quantised cache, or for a mask that is known only as an array."""
    if isinstance(mask, mx.array) or not isinstance(keys, mx.array):
        return None
    (batch, heads, tokens, size), dtype = queries.shape, queries.dtype
    _, kv_heads, length, _ = keys.shape
    taken = (
        keys.shape == values.shape == (batch, kv_heads, length, size)
        and keys.dtype == values.dtype == dtype
        and _holds(prefix, dtype)
        and length >= (1 if mask is None else tokens)
    )
    shape = dtype, size, heads * size, kv_heads * size, kv_heads * size
    return Case("attend", shape, token_bucket(tokens)) if taken else None


# Besides its case, attention needs the next three to hold.


def is_plain_cache(cache: Any, dtype: mx.Dtype) -> bool:
    kind = type(cache)
    plain = kind is KVCache or (kind is TailCache and _holds(cache.prefix, dtype))
    return plain and _holds(cache, dtype)


def is_causal(mask: Any, tokens: int) -> bool:
    return isinstance(mask, str) or (mask is None and tokens == 1)


def is_usual_rope(rope: Any) -> bool:
    rope, _ = unshifted(rope)
    return type(rope) in (nn.RoPE, Llama3RoPE) and not rope.traditional


def _holds(cache: Any, dtype: mx.Dtype) -> bool:
    return cache.keys is None or cache.keys.dtype == dtype


def _promotes_to(dtype: mx.Dtype, other: mx.Dtype) -> bool:
    return other in FLOATS and dtype in (other, mx.float32)


def _takes_norm(dtype: mx.Dtype, width: int, gain: mx.Dtype, gain_shape: tuple[int, ...]) -> bool:
    return _promotes_to(dtype, gain) and gain_shape == (width,) and width % BLOCK == 0


def _takes_linear(dtype: mx.Dtype, width: int, norm: Any, *weights: Layout) -> bool:
    return (
        width % BLOCK == 0 < width
        and (not norm or _takes_norm(dtype, width, *norm))
        and all(_takes_weight(dtype, width, weight) for weight in weights)
    )


def _takes_weight(dtype: mx.Dtype, width: int, weight: Layout) -> bool:
    kind, bits, group_size, shape = weight
    packing = bits == 0 or (bits in (3, 4, 5, 6, 8) and group_size in (32, 64, 128))
    return kind is not None and _promotes_to(dtype, kind) and packing and shape[1:] == (width,)


def _takes_embedding(ids: mx.Dtype, weight: Layout) -> bool:
    kind, bits, _, shape = weight
    fits = kind is not None and bits > 0 and _takes_weight(kind, shape[-1], weight)
    return fits and ids in (mx.uint32, mx.int32)


def _takes_attention(dtype: mx.Dtype, size: int, queries: int, keys: int, values: int) -> bool:
    fits = size % BLOCK == 0 and size <= MAX_HEAD_SIZE
    return dtype in FLOATS and fits and keys == values and queries % keys == keys % size == 0


def _takes_delta_layer(dtype: mx.Dtype, state: mx.Dtype, channels: int, *shapes: Any) -> bool:
    conv, window, batch, heads, value_size, key_size = shapes
    key_heads, spare = divmod(channels - heads * value_size, 2 * key_size)
    fits = key_heads > 0 and spare == key_size % BLOCK == heads % key_heads == 0
    matching = conv[0] == channels and window == (batch, conv[1] - 1, channels)
    return dtype in FLOATS and state == mx.float32 and batch == 1 and fits and matching


def _takes_experts(dtype: mx.Dtype, top_k: int, gate: Layout, down: Layout, fits: bool) -> bool:
    one_expert = (stack._replace(shape=stack.shape[1:]) for stack in (gate, down))
    return fits and all(_takes_linear(dtype, w.shape[1], False, w) for w in one_expert)


TAKES: dict[str, Callable[..., bool]] = {
    "embed": _takes_embedding,
    "rms_norm": _takes_norm,
    "linear": _takes_linear,
    "swiglu": lambda *shape: _takes_linear(*shape) and shape[3] == shape[4],
    "attention": _takes_attention,
    "attend": _takes_attention,
    "gated_delta_layer": _takes_delta_layer,
    "route": lambda dtype, count, top_k: dtype in FLOATS and 0 < top_k <= count,
    "experts": _takes_experts,
    "sample": lambda dtype, size: dtype in FLOATS and size > 0,
}
