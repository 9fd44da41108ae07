"""Keeps stock attention on MLX's fused kernel for few rows, by splitting calls by rows."""

from typing import Any

import mlx.core as mx

# MLX's fused kernel for few rows takes these head sizes, at most 8 rows, and at most 32 queries
# per KV head. Other calls are unfused, or do not divide the context among threadgroups.
_FUSED_HEAD_SIZES = (64, 96, 128, 256)
_MOST_ROWS, _MOST_QUERIES = 8, 32

Part = tuple[mx.array, Any, Any, mx.array | str | None]


def parts(queries: mx.array, keys: Any, values: Any, mask: mx.array | str | None) -> list[Part]:
    """The queries, keys, values and mask of each call to make."""
    _, heads, rows, size = queries.shape
    whole = [(queries, keys, values, mask)]
    if not isinstance(keys, mx.array) or size not in _FUSED_HEAD_SIZES or rows > 16:
        return whole
    if size == 256 and 6 <= rows <= 8 and not isinstance(mask, mx.array):
        return whole  # MLX packs these queries itself, which beats a read of the cache for each
    most = min(_MOST_ROWS, _MOST_QUERIES * keys.shape[1] // heads)
    if not 0 < most < rows <= keys.shape[2] or values.shape[-1] != size:
        return whole
    count = -(-rows // most)
    return [
        _part(queries, keys, values, mask, rows * i // count, rows * (i + 1) // count)
        for i in range(count)
    ]


def _part(
    queries: mx.array,
    keys: mx.array,
    values: mx.array,
    mask: mx.array | str | None,
    start: int,
    stop: int,
) -> Part:
    if isinstance(mask, str):
        # The causal mask lines the last query up with the last key.
        end = keys.shape[2] - queries.shape[2] + stop
        keys, values = keys[:, :, :end], values[:, :, :end]
    elif mask is not None and mask.ndim > 1 and mask.shape[-2] > 1:
        mask = mask[..., start:stop, :]
    return queries[:, :, start:stop], keys, values, mask
