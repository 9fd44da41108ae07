"""Calls MLX's attention so that it reads the cache as few times, and as little, as it can."""

from typing import Any

import mlx.core as mx
from mlx.utils import tree_map
from mlx_lm.models.base import create_causal_mask

from ..operands import Mask, WindowMask, packing_of, stock_mask

# MLX has two fused kernels for up to 8 tokens. One takes up to 32 queries for each KV head, with
# any mask. The other packs up to 128, but takes no mask array, and needs two KV heads.
_FUSED_HEAD_SIZES = (64, 96, 128, 256)
_MOST_TOKENS, _MOST_QUERIES, _MOST_PACKED = 8, 32, 128
_MOST_WIDENED = 1 << 20  # elements of the keys
_SPAN = 2048  # tokens
_BLOCK = 512  # tokens of a prompt, which still fill the largest GPU


def prompt_block(queries: mx.array, keys: Any, mask: Mask, generation: int) -> int:
    """The most tokens of a prompt for one call, so that it computes few scores that are masked.

    Only MLX's fused kernel skips those by itself, and only if the mask is no array. It takes no
    quantised cache, and wide heads only on an M5, from two blocks on.
    """
    _, _, length, size = queries.shape
    if not isinstance(mask, str | WindowMask):
        return length
    wide_fused = size == 256 and generation >= 17 and length >= 2 * _BLOCK
    if not (isinstance(keys, mx.array) and (size <= 128 or wide_fused)):
        return _BLOCK
    return length if isinstance(stock_mask(mask, keys), str) else 2 * _BLOCK


def most_tokens(queries: mx.array, keys: Any, values: Any, mask: mx.array | str | None) -> int:
    """In each of the calls that are to be made. 0 if `by_products` is better."""
    (_, heads, length, size), plain = queries.shape, isinstance(keys, mx.array)
    _, kv_heads, held, _ = (keys if plain else keys[0]).shape
    masked, group = isinstance(mask, mx.array), heads // kv_heads
    if length > min(16, held) or (masked and mask.dtype != mx.bool_):  # type: ignore[union-attr]
        return length
    if plain and size in _FUSED_HEAD_SIZES and values.shape[-1] == size:
        most = _MOST_QUERIES if masked or kv_heads == 1 else _MOST_PACKED
        most = min(_MOST_TOKENS, most // group)
        if most >= length or (most and not masked):
            return most
    return length if plain and group == 1 else 0


def by_products(
    queries: mx.array, keys: Any, values: Any, scale: float, mask: mx.array | str | None
) -> mx.array:
    """As MLX's own unfused attention, but a KV head's queries go as the rows of one product."""
    batch, heads, length, size = queries.shape
    bits, group_size = packing_of(keys, size)
    kv_heads, held = (keys[0] if bits else keys).shape[1:3]

    def product(x: mx.array, stored: Any, transpose: bool = False) -> mx.array:
        if bits:
            return mx.quantized_matmul(
                x, stored[0], stored[1], stored[2], transpose, group_size, bits
            )
        return x @ (stored.swapaxes(-1, -2) if transpose else stored)

    # Like MLX's, it rounds the scores to the queries' type, unless widening the cache costs little.
    wide = not bits and keys.size <= _MOST_WIDENED
    rows = (queries.astype(mx.float32) if wide else queries).reshape(batch, kv_heads, -1, size)
    scores = product(rows * scale, keys, True).reshape(batch, heads, length, held)
    if isinstance(mask, str):
        mask = create_causal_mask(length, held - length)
    if isinstance(mask, mx.array):
        scores = mx.where(mask, scores, mx.finfo(scores.dtype).min)
    weights = mx.softmax(scores, axis=-1, precise=True).reshape(batch, kv_heads, -1, held)
    # So few outputs would leave most of the GPU idle, so a long text goes in spans, side by side.
    rest = (held - 1) // _SPAN * _SPAN
    out = product(weights[..., rest:], tree_map(lambda x: x[:, :, rest:], values))
    if rest:
        spans = tree_map(lambda x: mx.unflatten(x[:, :, :rest], 2, (-1, _SPAN)), values)
        shares = mx.unflatten(weights[..., :rest], 3, (-1, _SPAN)).swapaxes(2, 3)
        out = out + product(shares, spans).astype(mx.float32).sum(axis=2)
    return out.reshape(batch, heads, length, -1).astype(queries.dtype)
