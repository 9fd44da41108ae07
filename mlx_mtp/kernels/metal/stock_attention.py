"""Keeps stock attention on MLX's fused kernel for few tokens, by splitting calls by token."""

from typing import Any

import mlx.core as mx

from ..gpu.query_split import Part, split

# MLX's fused kernel for few tokens takes these head sizes, at most 8 tokens, and at most 32 queries
# per KV head. Other calls are unfused, or do not divide the context among threadgroups.
_FUSED_HEAD_SIZES = (64, 96, 128, 256)
_MOST_TOKENS, _MOST_QUERIES = 8, 32


def parts(queries: mx.array, keys: Any, values: Any, mask: mx.array | str | None) -> list[Part]:
    """The queries, keys, values and mask of each call to make."""
    _, heads, length, size = queries.shape
    whole = [(queries, keys, values, mask)]
    if not isinstance(keys, mx.array) or size not in _FUSED_HEAD_SIZES or length > 16:
        return whole
    if size == 256 and 6 <= length <= 8 and not isinstance(mask, mx.array):
        return whole  # MLX packs these queries itself, which beats a read of the cache for each
    most = min(_MOST_TOKENS, _MOST_QUERIES * keys.shape[1] // heads)
    if not 0 < most < length <= keys.shape[2] or values.shape[-1] != size:
        return whole
    return split(queries, keys, values, mask, most)
