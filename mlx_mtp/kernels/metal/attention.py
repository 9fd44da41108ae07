"""Attention of a few tokens. A launch is `(tokens per span, most tiles per threadgroup)`.

The form without SIMD-group matrices has 0 tiles.
"""

import functools
from typing import Any

import mlx.core as mx
from mlx_lm.models.cache import KVCache

from .. import examples
from ..backend import ATTENTION, Launch, Op
from ..cases import LONG_CONTEXT, Case, token_bucket
from ..gpu import GpuKernels
from ..gpu.linear import BITS, FLOATS, GROUP_SIZES
from ..gpu.scalars import scalar, table
from ..operands import Mask, TailCache, WindowMask, packing_of
from ..reference import Kernels
from ..tree import Tree, TreeMask

HEAD_SIZES = (64, 128, 192, 256, 512)

# Short spans fill the GPU, and long ones write less for the merge. A span that is fixed over a
# range of lengths gives a query the same bits whatever follows it.
_SPANS = (64, 128), (256, 128, 512), (512, 256, 1024)
_MOST_ROWS = 32  # of a tree, as a path is a word
_MOST_VECTOR_QUERIES = 24  # for a KV head. With more, an M5's matrix units win, through stock MLX


def _case(
    queries: mx.array, keys: Any, values: Any, cache: Any, scale: float, mask: Mask
) -> Case | None:
    (batch, heads, length, size), dtype = queries.shape, queries.dtype
    if length == 1 and type(cache) is KVCache and cache.offset <= LONG_CONTEXT:
        return None  # MLX does that well in one launch, and a small model feels every microsecond
    (bits, group_size), tail = packing_of(keys, size), type(cache) is TailCache
    taken = dtype == (keys[1] if bits else keys).dtype == (values[1] if bits else values).dtype
    if tail:
        keys, values = cache.prefix.keys_and_values()
        taken = taken and length == 1 and dtype == keys.dtype == values.dtype
    elif bits:
        keys, values = keys[0], values[0]
    _, kv_heads, tokens, width = keys.shape
    in_tree = isinstance(mask, TreeMask)
    if isinstance(mask, TreeMask):
        taken = taken and not tail and len(mask.tree) <= min(_MOST_ROWS, mask.window or tokens)
    taken = (
        taken
        and not isinstance(mask, mx.array)
        and batch == 1
        and heads % kv_heads == 0
        and keys.shape == values.shape
        and width * 32 == size * (bits or 32)
        and length <= tokens
    )
    spans = _SPANS[(tokens > LONG_CONTEXT) + (tokens > 8 * LONG_CONTEXT)]
    shape = dtype, bits, group_size, heads, kv_heads, size, tail, in_tree, spans, taken
    # Calls that stock MLX runs in other ways have their own plans.
    context = "" if tokens <= LONG_CONTEXT else "tail" if tail else "long"
    if (in_tree and context) or isinstance(mask, WindowMask) or (size > 256 and length > 1):
        context = "unpacked"
    return Case("attend", shape, token_bucket(length), "quantised" if bits else context)


def _queries(case: Case) -> int:
    """For each KV head, at the bucket's most tokens."""
    heads, kv_heads = case.shape[3:5]
    return heads // kv_heads * case.tokens


def _launches(backend: GpuKernels, case: Case) -> tuple[Launch, ...]:
    dtype, bits, group_size, _, _, size, *_, spans, taken = case.shape
    known = bits == 0 or (bits in BITS and group_size in GROUP_SIZES)
    if not (taken and known and dtype in FLOATS and size in HEAD_SIZES):
        return ()
    if backend.withheld:  # a span has few threads here, so there are more spans
        fits = _queries(case) <= _MOST_VECTOR_QUERIES and size != 192
        return tuple((span // 2, 0) for span in spans) if fits else ()
    # At most 64 accumulators a lane. Half that reads the cache again, but keeps more threads busy.
    most = 8 if size <= 256 else 4
    lighter = ((spans[0], most // 2),) if _queries(case) > 4 * most else ()
    return *((span, most) for span in spans), *lighter


@functools.cache
def _layout(case: Case, most_tiles: int) -> tuple[list[tuple[str, Any]], int, int]:
    """The template arguments, and a threadgroup's threads and queries."""
    (dtype, bits, group_size, _, _, size, *_), queries = case.shape, _queries(case)
    template = [("T", dtype), ("BITS", bits), ("GROUP", group_size), ("D", size)]
    if not most_tiles:
        lanes = min(size // 8, 32)
        each = 2 if size > 256 or queries <= 2 else 3 if queries % 4 else 4
        threads = min(256, -(-queries * lanes // (32 * each)) * 32)
        return [*template, ("QUERIES", each)], threads, threads // lanes * each
    batches = -(-queries // (8 * most_tiles))
    tiles, simds = -(-queries // (8 * batches)), min(size // 32, 8)
    return [*template, ("TILES", tiles), ("SIMDS", simds)], 32 * simds, 8 * tiles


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
    dtype, bits, _, heads, kv_heads, size, has_tail, *_ = case.shape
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
    window = isinstance(mask, WindowMask | TreeMask) and mask.window
    tree = mask.tree if isinstance(mask, TreeMask) else Tree.chain(0 if mask is None else length)
    paths = table(*tree.path_bits[-length:] or [0] * length)
    numbers = tail_tokens, span, float(scale), len(tree), window or tokens + tail_tokens
    partial = backend.program("attend" if most_tiles else "attend_vectors")(
        inputs=[queries, *stored, *tail, paths, *map(scalar, numbers)],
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
