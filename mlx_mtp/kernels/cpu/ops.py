"""The operations that the C++ kernels have, and the calls that each takes. They trust their inputs.

A launch is `(threads,)`. No result depends on it.
"""

from collections.abc import Callable, Sequence
from typing import Any

import mlx.core as mx
import mlx.nn as nn
from mlx_lm.models.cache import KVCache
from mlx_lm.models.rope_utils import Llama3RoPE

from .. import examples
from ..backend import Op
from ..cases import Case, token_bucket, tokens_of
from ..moe import experts_case
from ..operands import (
    DeltaInputs,
    DeltaWeights,
    Layout,
    Mask,
    Norm,
    Rope,
    SamplingParams,
    TailCache,
    Weight,
    WindowMask,
)
from ..reference import Kernels
from ..sampling import split_key
from ..tree import Tree, TreeMask
from .slots import advance, own_rope, prefix_of, rope_operands, tree_args, tree_of, weight_slots

FLOATS = (mx.float32, mx.float16, mx.bfloat16)
BLOCK = 32  # what the widest vectors decode at a time
MAX_HEAD_SIZE = 512


def _op(
    reference: Callable[..., Any],
    example: Callable[..., Any],
    case: Callable[..., Case | None],
    takes: Callable[..., bool],
    run: Callable[..., Any],
    agrees: Callable[..., bool] = examples.agrees,
) -> Op:
    """`takes` is asked about a case's shape, and `run` is given the threads and the call."""
    return Op(
        reference,
        example,
        case,
        lambda cpu, case: [(cpu.threads,)] * takes(*case.shape),
        lambda cpu, case, launch, *args: run(cpu, *launch, *args),
        agrees=agrees,
    )


# Products


def linear_case(
    op: str, dtype: mx.Dtype, tokens: int, width: int, norm: Norm | None, weights: Sequence[Weight]
) -> Case:
    gain = norm is not None and (norm.gain.dtype, norm.gain.shape)
    return Case(op, (dtype, width, gain, *[w.layout for w in weights]), token_bucket(tokens))


def _product_case(op: str, x: mx.array, weights: Sequence[Weight], norm: Norm | None) -> Case:
    return linear_case(op, x.dtype, x.size // (x.shape[-1] or 1), x.shape[-1], norm, weights)


def _outputs(x: mx.array, weights: Sequence[Weight]) -> list[tuple[tuple[int, ...], mx.Dtype]]:
    return [((*x.shape[:-1], len(weight.matrix)), x.dtype) for weight in weights]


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


def _linear_case(
    x: mx.array, weights: Sequence[Weight], norm: Norm | None = None, residual: Any = None
) -> Case | None:
    fits = residual is None or [(residual.shape, residual.dtype)] == _outputs(x, weights)
    return _product_case("linear", x, weights, norm) if fits else None


def _linear(
    cpu: Any,
    threads: int,
    x: mx.array,
    weights: Any,
    norm: Norm | None = None,
    residual: Any = None,
) -> list[mx.array]:
    gain, eps = norm or (None, 0.0)
    inputs = x, gain, residual, *weight_slots(weights)
    return cpu.call("linear", threads, inputs, _outputs(x, weights), (eps,))


def _swiglu(
    cpu: Any, threads: int, x: mx.array, gate: Weight, up: Weight, norm: Norm | None = None
) -> mx.array:
    gain, eps = norm or (None, 0.0)
    inputs = x, gain, *weight_slots((gate, up))
    return cpu.call("swiglu", threads, inputs, _outputs(x, (gate,)), (eps,))[0]


LINEAR = _op(
    Kernels.linear,
    examples.activations,
    _linear_case,
    _takes_linear,
    _linear,
    examples.product_agrees,
)
MATMUL = _op(
    Kernels.matmul,
    examples.activations,
    lambda x, weight: _product_case("matmul", x, (weight,), None),
    _takes_linear,
    lambda cpu, threads, x, weight: _linear(cpu, threads, x, (weight,))[0],
    examples.product_agrees,
)
SWIGLU = _op(
    Kernels.swiglu,
    examples.activations,
    lambda x, gate, up, norm=None: _product_case("swiglu", x, (gate, up), norm),
    lambda *shape: _takes_linear(*shape) and shape[3] == shape[4],
    _swiglu,
    examples.product_agrees,
)


def _takes_experts(dtype: mx.Dtype, top_k: int, gate: Layout, down: Layout, fits: bool) -> bool:
    one_expert = (stack._replace(shape=stack.shape[1:]) for stack in (gate, down))
    return fits and all(_takes_linear(dtype, w.shape[1], False, w) for w in one_expert)


def _experts(
    cpu: Any, threads: int, x: mx.array, indices: Any, scores: Any, *weights: Weight
) -> mx.array:
    inputs = x, indices, scores, *weight_slots(weights)
    return cpu.call("experts", threads, inputs, ((x.shape, x.dtype),), ())[0]


EXPERTS = _op(
    Kernels.experts,
    examples.experts,
    experts_case,
    _takes_experts,
    _experts,
    examples.experts_agree,
)


# Operations on rows, which are too short to share among threads


def _takes_embedding(ids: mx.Dtype, weight: Layout) -> bool:
    kind, bits, _, shape = weight
    fits = kind is not None and bits > 0 and _takes_weight(kind, shape[-1], weight)
    return fits and ids in (mx.uint32, mx.int32)


def _embed(cpu: Any, threads: int, tokens: mx.array, weight: Weight) -> mx.array:
    dtype, _, _, (*_, width) = weight.layout
    return cpu.call("embed", 1, (tokens, *weight[:4]), (((*tokens.shape, width), dtype),), ())[0]


def _rms_norm(cpu: Any, threads: int, x: mx.array, norm: Norm) -> mx.array:
    return cpu.call("rms_norm", 1, (x, norm.gain), ((x.shape, x.dtype),), (norm.eps,))[0]


def _route(cpu: Any, threads: int, logits: mx.array, top_k: int, normalise: bool) -> list[mx.array]:
    outputs = [((*logits.shape[:-1], top_k), dtype) for dtype in (mx.uint32, logits.dtype)]
    return cpu.call("route", 1, (logits,), outputs, (int(normalise),))


EMBED = _op(
    Kernels.embed,
    examples.embed,
    lambda tokens, weight: Case("embed", (tokens.dtype, weight.layout), 1) if tokens.ndim else None,
    _takes_embedding,
    _embed,
    examples.embedding_agrees,
)
RMS_NORM = _op(
    Kernels.rms_norm,
    examples.activations,
    lambda x, norm: Case("rms_norm", (x.dtype, x.shape[-1], norm.gain.dtype, norm.gain.shape), 1),
    _takes_norm,
    _rms_norm,
)
ROUTE = _op(
    Kernels.route,
    examples.activations,
    lambda logits, top_k, _: Case("route", (logits.dtype, logits.shape[-1], top_k), 1),
    lambda dtype, count, top_k: dtype in FLOATS and 0 < top_k <= count,
    _route,
)


# Attention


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


def _takes_attention(dtype: mx.Dtype, size: int, queries: int, keys: int, values: int) -> bool:
    fits = size % BLOCK == 0 and size <= MAX_HEAD_SIZE
    return dtype in FLOATS and fits and keys == values and queries % keys == keys % size == 0


def _context(tree: Tree | None) -> str:
    """Trees are cases of their own, so that each kernel is checked on one."""
    return "tree" if tree else ""


def attention_case(
    dtype: mx.Dtype, tokens: int, tree: Tree | None, head_size: int, *widths: int
) -> Case:
    """`widths` are those of the queries, the keys and the values."""
    return Case("attention", (dtype, head_size, *widths), token_bucket(tokens), _context(tree))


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


def _attend_case(
    queries: mx.array, keys: Any, values: Any, cache: Any, scale: float, mask: Mask
) -> Case | None:
    """None for a quantised cache, or for a mask that is known only as an array."""
    if isinstance(mask, mx.array) or not isinstance(keys, mx.array):
        return None
    (batch, heads, tokens, size), dtype = queries.shape, queries.dtype
    _, kv_heads, length, _ = keys.shape
    taken = (
        keys.shape == values.shape == (batch, kv_heads, length, size)
        and keys.dtype == values.dtype == dtype
        and _holds(prefix_of(cache), dtype)
        and length >= (1 if mask is None else tokens)
    )
    shape = dtype, size, heads * size, kv_heads * size, kv_heads * size
    return Case("attend", shape, token_bucket(tokens), _context(tree_of(mask))) if taken else None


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
    (batch, heads, _, _), (_, kv_heads, length, _) = queries.shape, keys.shape
    prefix, window = prefix_of(cache), isinstance(mask, WindowMask | TreeMask) and mask.window
    seen = mask is not None, window or 0, *tree_args(tree_of(mask))
    args = batch, heads, prefix.offset, length, kv_heads, scale, *seen
    queries = queries.swapaxes(1, 2)
    inputs = queries, prefix.keys, prefix.values, keys, values
    [out] = cpu.call("attend", threads, inputs, ((queries.shape, queries.dtype),), args)
    return out.swapaxes(1, 2)


ATTENTION = _op(
    Kernels.attention, examples.attention, _attention_case, _takes_attention, _attention
)
ATTEND = _op(Kernels.attend, examples.attend, _attend_case, _takes_attention, _attend)


# The gated delta rule, and sampling


def _delta_layer_case(state: mx.array, window: mx.array, *rest: Any) -> Case:
    _, _, (qkv, *_), weights, _, tree, *_ = *rest, None
    shape = qkv.dtype, state.dtype, qkv.shape[2], weights.conv.shape, window.shape, *state.shape
    return Case("gated_delta_layer", shape, token_bucket(qkv.shape[1]), _context(tree))


def _takes_delta_layer(dtype: mx.Dtype, state: mx.Dtype, channels: int, *shapes: Any) -> bool:
    conv, window, batch, heads, value_size, key_size = shapes
    key_heads, spare = divmod(channels - heads * value_size, 2 * key_size)
    fits = key_heads > 0 and spare == key_size % BLOCK == heads % key_heads == 0
    matching = conv[0] == channels and window == (batch, conv[1] - 1, channels)
    return dtype in FLOATS and state == mx.float32 and batch == 1 and fits and matching


def _delta_layer(
    cpu: Any,
    threads: int,
    state: mx.array,
    window: mx.array,
    past: DeltaInputs | None,
    accepted: int,
    inputs: DeltaInputs,
    weights: DeltaWeights,
    commit: bool,
    tree: Tree | None = None,
) -> list[mx.array]:
    dtype = inputs.qkv.dtype
    return cpu.call(
        "gated_delta_layer",
        threads,
        (state, window, *inputs, *(past or (None,) * 4), *weights[:3], weights.norm.gain),
        ((inputs.z.shape, dtype), (state.shape, state.dtype), (window.shape, dtype)),
        (accepted if past else 0, int(commit), weights.norm.eps, *tree_args(tree)),
    )


def _sample(
    cpu: Any, threads: int, logits: mx.array, params: SamplingParams, keys: Any, ids: Any = None
) -> list[mx.array]:
    words = [word for key in keys for word in split_key(key)]
    outputs = (((len(logits),), mx.uint32), (logits.shape, mx.float32))
    return cpu.call("sample", threads, (logits, ids), outputs, (*params, *words))


GATED_DELTA_LAYER = _op(
    Kernels.gated_delta_layer,
    examples.gated_delta_layer,
    _delta_layer_case,
    _takes_delta_layer,
    _delta_layer,
)
SAMPLE = _op(
    Kernels.sample,
    examples.sample,
    lambda logits, *_: Case("sample", (logits.dtype, logits.shape[1]), tokens_of(logits)),
    lambda dtype, size: dtype in FLOATS and size > 0,
    _sample,
    examples.samples_agree,
)

OPS = (
    LINEAR,
    MATMUL,
    SWIGLU,
    EXPERTS,
    EMBED,
    RMS_NORM,
    ROUTE,
    ATTENTION,
    ATTEND,
    GATED_DELTA_LAYER,
    SAMPLE,
)
