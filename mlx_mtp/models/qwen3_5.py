"""Qwen3.5 and 3.6, dense or MoE: gated-delta layers, with gated full attention in every fourth."""

from collections.abc import Callable
from typing import Any

import mlx.core as mx
import mlx.nn as nn
from mlx_lm.models import qwen3_5
from mlx_lm.models.cache import ArraysCache

from ..cache import DeltaCache
from ..cache.delta import Start
from ..kernels import DeltaInputs, DeltaWeights, Kernels, Norm, PackedCache, Weight
from .experts import finish, finish_operands, finisher
from .family import Family
from .frozen import Run, Unfusable
from .layers import (
    add_feed_forward,
    expect,
    fuse_swiglu,
    norm_of,
    projections,
    weights_of,
)

# The functions that take `kernels` depend on their arguments alone, so a backend can trace them.


def _split_gate(size: int, gated: mx.array, keys: mx.array, values: mx.array) -> list[mx.array]:
    """Each head's query is followed by the gate of its output."""
    return [*mx.split(mx.unflatten(gated, -1, (-1, 2 * size)), 2, axis=-1), keys, values]


def _gated(out: mx.array, gate: mx.array) -> mx.array:
    return (out.reshape(gate.shape) * mx.sigmoid(gate)).flatten(2)


def _attention_inputs(
    kernels: Kernels, x: mx.array, norm: Norm, size: int, *weights: Weight
) -> list[mx.array]:
    return _split_gate(size, *kernels.linear(x, weights, norm))


def _finish_attention(
    kernels: Kernels, x: mx.array, out: mx.array, gate: mx.array, *operands: Any
) -> mx.array:
    return finish(kernels, x, _gated(out, gate), *operands)


def _delta_layer(
    kernels: Kernels,
    x: mx.array,
    start: Start,
    commit: bool,
    delta: DeltaWeights,
    norm: Norm,
    *rest: Any,
) -> list[mx.array]:
    """A whole gated-delta layer for one request: its output, then what its cache takes.

    `rest` is the four input projections, then the operands of `finish`.
    """
    inputs = DeltaInputs(*kernels.linear(x, rest[:4], norm))
    out, state, window = kernels.gated_delta_layer(*start, inputs, delta, commit)
    return [finish(kernels, x, out, *rest[4:]), state, window, *inputs]


def fuse_attention_layer(kernels: Kernels, layer: nn.Module) -> Run:
    attn = expect(layer.self_attn, qwen3_5.Attention)
    size, linears = attn.head_dim, (attn.q_proj, attn.k_proj, attn.v_proj)
    norm, norms = norm_of(layer.input_layernorm), (norm_of(attn.q_norm), norm_of(attn.k_norm))
    weights, operands = weights_of(*linears), finish_operands(layer, attn.o_proj)
    qkv = projections(kernels, layer.input_layernorm, *linears)
    rest = finisher(kernels, layer, attn.o_proj)
    settings = size, attn.rope, attn.scale

    def run(x: mx.array, mask: Any = None, cache: Any = None) -> mx.array:
        if weights:
            queries, gate, keys, values = kernels.compiled(
                _attention_inputs, x, norm, size, *weights
            )
        else:
            queries, gate, keys, values = _split_gate(size, *qkv(x))
        out = kernels.attention(queries, keys, values, cache, *settings, mask, norms)
        if operands:
            return kernels.compiled(_finish_attention, x, out, gate, *operands)
        return rest(x, _gated(out, gate))

    return run


def fuse_delta_layer(
    kernels: Kernels,
    layer: nn.Module,
    inputs_of: Callable[[mx.array], list[mx.array]],
    input_weights: list[Weight] | None = None,
) -> Run:
    """With `input_weights`, one request's whole layer is one trace, which is quicker to replay."""
    net, norm = layer.linear_attn, norm_of(layer.input_layernorm)
    arrays = expect(net.conv1d, nn.Conv1d).weight, net.A_log, net.dt_bias
    delta = DeltaWeights(*arrays, norm_of(net.norm, qwen3_5.RMSNormGated), net.head_k_dim)
    if "bias" in net.conv1d:
        raise Unfusable
    group = getattr(net, "sharding_group", None)
    operands = finish_operands(layer, net.out_proj) if group is None else None
    add_mlp = add_feed_forward(kernels, layer.post_attention_layernorm, layer.mlp)

    def alone(x: mx.array, cache: DeltaCache) -> mx.array:
        if not (input_weights and operands):
            return rest(x, cache.run(DeltaInputs(*inputs_of(x)), delta))
        x, state, window, *inputs = kernels.compiled(
            _delta_layer, x, *cache.read(delta, x), delta, norm, *input_weights, *operands
        )
        cache.write(state, window, DeltaInputs(*inputs))
        return x

    def rest(x: mx.array, out: mx.array) -> mx.array:
        if operands:
            return kernels.compiled(finish, x, out, *operands)
        y = net.out_proj(out)
        return add_mlp(x + (y if group is None else mx.distributed.all_sum(y, group=group)))

    def run(x: mx.array, mask: Any = None, cache: Any = None) -> mx.array:
        if type(cache) is DeltaCache:
            return alone(x, cache)
        if type(cache) is PackedCache:
            return rest(x, DeltaCache.run_packed(cache, DeltaInputs(*inputs_of(x)), delta))
        if type(cache) is ArraysCache and len(x) == 1 and mask is None and cache.lengths is None:
            x = alone(x, own := DeltaCache(cache, kernels))
            own.settle()
            return x
        return layer(x, mask, cache)

    return run


def _fuse_layer(kernels: Kernels, layer: nn.Module) -> Run:
    if not layer.is_linear:
        return fuse_attention_layer(kernels, layer)
    net = expect(layer.linear_attn, qwen3_5.GatedDeltaNet)
    linears = net.in_proj_qkv, net.in_proj_z, net.in_proj_b, net.in_proj_a
    inputs_of = projections(kernels, layer.input_layernorm, *linears)
    return fuse_delta_layer(kernels, layer, inputs_of, weights_of(*linears))


QWEN3_5 = Family(
    text_model=lambda model: model.language_model,
    head_layer=lambda args: qwen3_5.DecoderLayer(args, args.full_attention_interval - 1),
    fusers={qwen3_5.DecoderLayer: _fuse_layer, qwen3_5.MLP: fuse_swiglu},
    gated_delta=True,
    # One cut-off for all would be wrong both ways: the official means run from -0.7 to 1.9.
    # These come from the means that others have reported for the 27B and 35B models.
    unshifted_below={
        "pre_fc_norm_embedding.weight": 0.0,
        "pre_fc_norm_hidden.weight": 0.0,
        "layers.0.input_layernorm.weight": 0.5,
        "layers.0.post_attention_layernorm.weight": 1.0,
        "layers.0.self_attn.q_norm.weight": 1.25,
        "layers.0.self_attn.k_norm.weight": 1.25,
        "norm.weight": 2.1,
    },
)
