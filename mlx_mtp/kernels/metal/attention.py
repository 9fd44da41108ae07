"""Attention of a few tokens. A launch is `(tokens per span, most tiles per threadgroup)`."""

import functools
from typing import Any

import mlx.core as mx
from mlx_lm.models.cache import QuantizedKVCache

from .. import examples
from ..backend import ATTENTION, Launch, Op
from ..cases import LONG_CONTEXT, Case, token_bucket
from ..gpu import GpuKernels
from ..gpu.linear import BITS, FLOATS, GROUP_SIZES
from ..operands import Mask, TailCache, WindowMask
from ..reference import Kernels
from ..tree import TreeMask
from .scalars import scalar

HEAD_SIZES = (64, 128, 192, 256, 512)

# Short spans fill the GPU, and long ones write less for the merge. A span that is fixed over a
# range of lengths gives a query the same bits whatever follows it.
_SPANS = (64, 128), (256, 128, 512), (512, 256, 1024)


def _case(queries: mx.array, keys: Any, values: Any, cache: Any, scale: float, mask: Mask) -> Case:
    batch, heads, length, size = queries.shape
    bits, group_size, tail = 0, 0, type(cache) is TailCache
    if isinstance(keys, mx.array):
        plain = keys.dtype == values.dtype == queries.dtype
        if tail:
            keys, values = cache.prefix.keys_and_values()
            plain = plain and length == 1 and keys.dtype == values.dtype == queries.dtype
    else:
        plain = (
            type(cache) is QuantizedKVCache and keys[1].dtype == values[1].dtype == queries.dtype
        )
        bits, group_size = (cache.bits, cache.group_size) if plain else (0, 0)
        keys, values = keys[0], values[0]
    _, kv_heads, tokens, width = keys.shape
    taken = (
        plain
        and not isinstance(mask, mx.array | TreeMask)
        and batch == 1
        and heads % kv_heads == 0
        and keys.shape == values.shape
        and width * 32 == size * (bits or 32)
        and length <= tokens
    )
    spans = _SPANS[(tokens > LONG_CONTEXT) + (tokens > 8 * LONG_CONTEXT)]
    shape = queries.dtype, bits, group_size, heads, kv_heads, size, tail, spans, taken
    # Stock MLX has no fused kernel for a quantised cache or a tail, so those have their own plans.
    context = "quantised" if bits else "" if tokens <= LONG_CONTEXT else "tail" if tail else "long"
    return Case("attend", shape, token_bucket(length), context)


def _tiles(case: Case) -> int:
    """Tiles of 8 queries per KV head, at the bucket's most tokens."""
    heads, kv_heads = case.shape[3:5]
    return -(-heads // kv_heads * case.tokens // 8)


def _launches(backend: GpuKernels, case: Case) -> tuple[Launch, ...]:
    dtype, bits, group_size, _, _, size, _, spans, taken = case.shape
    taken = taken and case.tokens <= 16 and not backend.withheld
    known = bits == 0 or (bits in BITS and group_size in GROUP_SIZES)
    if not (taken and known and dtype in FLOATS and size in HEAD_SIZES):
        return ()
    # At most 64 accumulators a lane. Half that reads the cache again, but keeps more threads busy.
    most = 8 if size <= 256 else 4
    lighter = ((spans[0], most // 2),) if _tiles(case) > most // 2 else ()
    return *((span, most) for span in spans), *lighter


@functools.cache
def _layout(case: Case, most_tiles: int) -> tuple[list[tuple[str, Any]], int, int]:
    """The template arguments, and a threadgroup's threads and queries."""
    dtype, bits, group_size, _, _, size, *_ = case.shape
    batches = -(-_tiles(case) // most_tiles)
    tiles, simds = -(-_tiles(case) // batches), min(size // 32, 8)
    template = {"T": dtype, "BITS": bits, "GROUP": group_size, "D": size}
    return [*template.items(), ("TILES", tiles), ("SIMDS", simds)], 32 * simds, 8 * tiles


def _run(
    backend: GpuKernels,
    case: Case,
    launch: Launch,
    queries: mx.array,
    keys: Any,
    values: Any,
    cache: Any,
    scale: float,
    mask: Mask,
) -> mx.array:
    dtype, bits, _, heads, kv_heads, size, has_tail, _, _ = case.shape
    span, most_tiles = launch
    template, threads, packed = _layout(case, most_tiles)
    # What a call lacks is stood in for by its keys and values, and is then never read.
    tail = (keys[0], values[0]) if bits else (keys, values)
    tail_tokens = keys.shape[2] if has_tail else 0
    if has_tail:
        keys, values = cache.prefix.keys_and_values()
    stored = (*keys, *values) if bits else (keys,) * 3 + (values,) * 3
    length, tokens = queries.shape[2], stored[0].shape[2]
    spans = -(-tokens // span) + -(-tail_tokens // span)
    window = mask.window if isinstance(mask, WindowMask) else tokens + tail_tokens
    numbers = tail_tokens, span, float(scale), int(mask is not None), window
    partial = backend.program("attend")(
        inputs=[queries, *stored, *tail, *map(scalar, numbers)],
        template=template,
        grid=(threads * spans, kv_heads, -(-heads // kv_heads * length // packed)),
        threadgroup=(threads, 1, 1),
        output_shapes=[(heads, length, spans, size + 4)],
        output_dtypes=[mx.float32],
    )
    (out,) = backend.program("attend_merge")(
        inputs=partial,
        template=template[:1],
        grid=(size, length, heads),
        threadgroup=(64, 1, 1),
        output_shapes=[(1, length, heads, size)],
        output_dtypes=[dtype],
    )
    return out.transpose(0, 2, 1, 3)


ATTEND = Op(Kernels.attend, examples.attend, _case, _launches, _run, ATTENTION)
