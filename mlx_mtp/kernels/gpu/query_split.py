"""Divides a call of attention by token, for where MLX is quick only on fewer."""

from typing import Any

import mlx.core as mx

Part = tuple[mx.array, Any, Any, mx.array | str | None]


def split(
    queries: mx.array, keys: mx.array, values: mx.array, mask: mx.array | str | None, most: int
) -> list[Part]:
    """The queries, keys, values and mask of calls of at `most` so many tokens."""
    length = queries.shape[2]
    count = -(-length // most)
    return [
        _part(queries, keys, values, mask, length * i // count, length * (i + 1) // count)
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
        mask = mask if stop - start > 1 else None  # one token sees all that is left
    elif mask is not None and mask.ndim > 1 and mask.shape[-2] > 1:
        mask = mask[..., start:stop, :]
    return queries[:, :, start:stop], keys, values, mask
