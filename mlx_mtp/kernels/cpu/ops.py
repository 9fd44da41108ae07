"""The operations that the C++ kernels have, and the calls that each takes."""

from collections.abc import Sequence
from typing import Any

import mlx.core as mx

from .. import examples
from ..cases import Case, token_bucket, tokens_of
from ..moe import experts_case
from ..operands import (
    DeltaInputs,
    DeltaWeights,
    Layout,
    Norm,
    SamplingParams,
    Weight,
)
from ..reference import Kernels
from ..sampling import split_key
from ..tree import Tree
from .attention import ATTEND, ATTENTION, NORM_ROPE
from .op import BLOCK, FLOATS, cpu_op, tree_context
from .slots import tree_args, weight_slots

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


LINEAR = cpu_op(
    Kernels.linear,
    examples.activations,
    _linear_case,
    _takes_linear,
    _linear,
    examples.product_agrees,
)
MATMUL = cpu_op(
    Kernels.matmul,
    examples.activations,
    lambda x, weight: _product_case("matmul", x, (weight,), None),
    _takes_linear,
    lambda cpu, threads, x, weight: _linear(cpu, threads, x, (weight,))[0],
    examples.product_agrees,
)
SWIGLU = cpu_op(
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


EXPERTS = cpu_op(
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


EMBED = cpu_op(
    Kernels.embed,
    examples.embed,
    lambda tokens, weight: Case("embed", (tokens.dtype, weight.layout), 1) if tokens.ndim else None,
    _takes_embedding,
    _embed,
    examples.embedding_agrees,
)
RMS_NORM = cpu_op(
    Kernels.rms_norm,
    examples.activations,
    lambda x, norm: Case("rms_norm", (x.dtype, x.shape[-1], norm.gain.dtype, norm.gain.shape), 1),
    _takes_norm,
    _rms_norm,
)
ROUTE = cpu_op(
    Kernels.route,
    examples.activations,
    lambda logits, top_k, _: Case("route", (logits.dtype, logits.shape[-1], top_k), 1),
    lambda dtype, count, top_k: dtype in FLOATS and 0 < top_k <= count,
    _route,
)


# The gated delta rule, and sampling


def _delta_layer_case(state: mx.array, window: mx.array, *rest: Any) -> Case:
    _, _, (qkv, *_), weights, _, tree, *_ = *rest, None
    shape = qkv.dtype, state.dtype, qkv.shape[2], weights.conv.shape, window.shape, *state.shape
    return Case("gated_delta_layer", shape, token_bucket(qkv.shape[1]), tree_context(tree))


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


GATED_DELTA_LAYER = cpu_op(
    Kernels.gated_delta_layer,
    examples.gated_delta_layer,
    _delta_layer_case,
    _takes_delta_layer,
    _delta_layer,
)
SAMPLE = cpu_op(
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
    NORM_ROPE,
    ATTEND,
    GATED_DELTA_LAYER,
    SAMPLE,
)
