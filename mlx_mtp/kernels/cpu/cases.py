"""Names the case of a call, and says which cases the C++ kernels take. They trust their inputs."""

from collections.abc import Callable, Sequence
from typing import Any

import mlx.core as mx
import mlx.nn as nn
from mlx_lm.models.cache import KVCache
from mlx_lm.models.rope_utils import Llama3RoPE

from ..backend import Case, token_bucket
from ..operands import Layout, Norm, TailCache, Weight

FLOATS = (mx.float32, mx.float16, mx.bfloat16)
BLOCK = 32  # what the widest vectors decode at a time
MAX_HEAD_SIZE = 512


def product_case(
    op: str, dtype: mx.Dtype, rows: int, width: int, norm: Norm | None, weights: Sequence[Weight]
) -> Case:
    shape: list[Any] = [dtype, width, norm is not None and (norm.gain.dtype, norm.gain.shape)]
    for matrix, _, scales, _, bits, group_size, _ in weights:
        shape.append(
            ((matrix if scales is None else scales).dtype, bits, group_size, *matrix.shape)
        )
    return Case(op, tuple(shape), token_bucket(rows))


def attention_case(
    dtype: mx.Dtype, rows: int, sizes: tuple[int, ...], cache: Any, rope: Any, mask: Any
) -> Case | None:
    """`sizes` are a head's, then the widths of the queries, the keys and the values."""
    causal = isinstance(mask, str) or (mask is None and rows == 1)
    rotary = type(rope) in (nn.RoPE, Llama3RoPE) and not rope.traditional
    if not (causal and rotary and type(cache) in (KVCache, TailCache)):
        return None
    for held in (cache.keys, type(cache) is TailCache and cache.prefix.keys):
        if isinstance(held, mx.array) and held.dtype != dtype:
            return None
    return Case("attention", (dtype, *sizes), token_bucket(rows))


def _promotes_to(dtype: mx.Dtype, other: mx.Dtype) -> bool:
    return other in FLOATS and dtype in (other, mx.float32)


def _takes_norm(dtype: mx.Dtype, width: int, gain: mx.Dtype, gain_shape: tuple[int, ...]) -> bool:
    return _promotes_to(dtype, gain) and gain_shape == (width,) and width % BLOCK == 0


def _takes_linear(dtype: mx.Dtype, width: int, norm: Any, *weights: tuple[Any, ...]) -> bool:
    kind, bits, group_size = packing = weights[0][:3]
    return (
        _promotes_to(dtype, kind)
        and bits in (0, 3, 4, 5, 6, 8)
        and group_size in (0, 32, 64, 128)
        and width % BLOCK == 0 < width
        and (not norm or _takes_norm(dtype, width, *norm))
        and all(w[:3] == packing and w[4:] == (width * (bits or 32) // 32,) for w in weights)
    )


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
    def takes(kind: Any, bits: int, group_size: int, shape: tuple[int, ...]) -> bool:
        _, outputs, inputs = shape
        packed = kind, bits, group_size, outputs, inputs * (bits or 32) // 32
        return kind is not None and _takes_linear(dtype, inputs, False, packed)

    return fits and takes(*gate) and takes(*down)


TAKES: dict[str, Callable[..., bool]] = {
    "rms_norm": _takes_norm,
    "linear": _takes_linear,
    "swiglu": lambda *shape: _takes_linear(*shape) and shape[3][3] == shape[4][3],
    "attention": _takes_attention,
    "gated_delta_layer": _takes_delta_layer,
    "route": lambda dtype, count, top_k: dtype in FLOATS and 0 < top_k <= count,
    "experts": _takes_experts,
    "sample": lambda dtype, size: dtype in FLOATS and size > 0,
}
