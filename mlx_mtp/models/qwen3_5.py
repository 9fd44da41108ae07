"""Qwen3.5 and 3.6, dense or MoE: gated-delta layers, with gated full attention in every fourth."""

from typing import Any

import mlx.core as mx
import mlx.nn as nn
from mlx_lm.models import qwen3_5

from ..cache import DeltaCache
from ..kernels import DeltaInputs, DeltaWeights, PackedCache
from .family import Family
from .layers import add_feed_forward, add_projection, norm_of, project


class HybridLayer(nn.Module):
    """Goes before mlx-lm's decoder layer among a subclass's bases."""

    def __call__(self, x: mx.array, mask: Any = None, cache: Any = None) -> mx.array:
        if self.is_linear and isinstance(cache, DeltaCache | PackedCache):
            x = self._add_gated_delta(x, self["linear_attn"], cache)
        elif self.is_linear or self.training:
            return super().__call__(x, mask, cache)
        else:
            x = self._add_attention(x, self["self_attn"], mask, cache)
        return add_feed_forward(self.kernels, x, self["post_attention_layernorm"], self["mlp"])

    def _add_attention(self, x: mx.array, attn: nn.Module, mask: Any, cache: Any) -> mx.array:
        layers = attn["q_proj"], attn["k_proj"], attn["v_proj"]
        gated, keys, values = project(self.kernels, x, self["input_layernorm"], layers)
        size = attn.head_dim
        queries, gate = mx.split(mx.unflatten(gated, -1, (-1, 2 * size)), 2, axis=-1)
        queries = attn["q_norm"](queries).flatten(-2)
        keys = attn["k_norm"](mx.unflatten(keys, -1, (-1, size))).flatten(-2)
        out = self.kernels.attention(
            queries, keys, values, cache, size, attn["rope"], attn.scale, mask
        )
        return add_projection(self.kernels, x, attn["o_proj"], out * mx.sigmoid(gate.flatten(-2)))

    def _add_gated_delta(self, x: mx.array, net: nn.Module, cache: Any) -> mx.array:
        inputs = self._delta_inputs(x, net)
        norm = norm_of(net["norm"])
        weights = DeltaWeights(
            net["conv1d"]["weight"], net["A_log"], net["dt_bias"], norm, net.head_k_dim
        )
        if type(cache) is PackedCache:
            parts = cache.split(*inputs)
            out = mx.concatenate([own.run(DeltaInputs(*part), weights) for *part, own in parts], 1)
        else:
            out = cache.run(DeltaInputs(*inputs), weights)
        if getattr(net, "sharding_group", None) is not None:
            return x + mx.distributed.all_sum(net["out_proj"](out), group=net.sharding_group)
        return add_projection(self.kernels, x, net["out_proj"], out)

    def _delta_inputs(self, x: mx.array, net: nn.Module) -> list[mx.array]:
        layers = net["in_proj_qkv"], net["in_proj_z"], net["in_proj_b"], net["in_proj_a"]
        return project(self.kernels, x, self["input_layernorm"], layers)


class DecoderLayer(HybridLayer, qwen3_5.DecoderLayer): ...


QWEN3_5 = Family(
    text_model=lambda model: model.language_model,
    head_layer=lambda args: qwen3_5.DecoderLayer(args, args.full_attention_interval - 1),
    subclasses={qwen3_5.DecoderLayer: DecoderLayer},
    gated_delta=True,
    packs=True,
    # One cut-off for all would be wrong both ways: the official means run from -0.7 to 1.9.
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
