"""Qwen3.5 and 3.6, dense or MoE: gated-delta layers, with gated full attention in every fourth."""

from functools import partial
from typing import Any

import mlx.core as mx
import mlx.nn as nn
from mlx_lm.models import qwen3_5

from ..cache import DeltaCache
from ..kernels import DeltaInputs, DeltaWeights, PackedCache
from .experts import add_softmax_moe
from .family import Family
from .layers import activate, add_projection, norm_of, project


@partial(mx.compile, shapeless=True)
def _gated(x: mx.array, gate: mx.array) -> mx.array:
    return x * mx.sigmoid(gate)


class HybridLayer(nn.Module):
    """Goes before mlx-lm's decoder layer among a subclass's bases."""

    def __call__(self, x: mx.array, mask: Any = None, cache: Any = None) -> mx.array:
        kernels, mlp = self.kernels, self["mlp"]
        if self.is_linear and isinstance(cache, (DeltaCache, PackedCache)):
            mixed = self._gated_delta(x, self["linear_attn"], cache)
        elif self.is_linear or self.training:
            return super().__call__(x, mask, cache)
        else:
            mixed = self._attention(x, self["self_attn"], mask, cache)
        x, normed = kernels.add_norm(x, mixed, norm_of(self["post_attention_layernorm"]))
        if "switch_mlp" in mlp:
            return add_softmax_moe(kernels, x, mlp, normed)
        return add_projection(kernels, x, mlp["down_proj"], activate(kernels, mlp, normed))

    def _attention(self, x: mx.array, attn: nn.Module, mask: Any, cache: Any) -> mx.array:
        layers = attn["q_proj"], attn["k_proj"], attn["v_proj"]
        gated, keys, values = project(self.kernels, x, self["input_layernorm"], layers)
        size, norms = attn.head_dim, (norm_of(attn["q_norm"]), norm_of(attn["k_norm"]))
        queries, gate = mx.split(mx.unflatten(gated, -1, (-1, 2 * size)), 2, axis=-1)
        out = self.kernels.attention(
            queries, keys, values, cache, size, attn["rope"], attn.scale, mask, norms
        )
        return attn["o_proj"](_gated(out.reshape(gate.shape), gate).flatten(2))

    def _gated_delta(self, x: mx.array, net: nn.Module, cache: Any) -> mx.array:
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
        y, group = net["out_proj"](out), vars(net).get("sharding_group")
        return y if group is None else mx.distributed.all_sum(y, group=group)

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
