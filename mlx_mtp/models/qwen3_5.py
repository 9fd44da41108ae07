"""Qwen3.5 and 3.6, dense or MoE: gated-delta layers, with gated full attention in every fourth."""

from operator import itemgetter
from typing import Any

import mlx.core as mx
import mlx.nn as nn
from mlx_lm.models import qwen3_5

from ..cache import DeltaCache
from ..cache.delta import Start
from ..kernels import DeltaInputs, DeltaWeights, Kernels, Norm, PackedCache, Weight
from .experts import add_softmax_moe, softmax_moe_layers
from .family import Family
from .layers import SWIGLU_LAYERS, feed_forward, norm_of, project, weights_of

Routing = tuple[int, bool] | None  # of an MoE layer: the experts for a token, and `norm_topk_prob`

_ATTENTION_INPUTS = itemgetter("q_proj", "k_proj", "v_proj")
_DELTA_INPUTS = itemgetter("in_proj_qkv", "in_proj_z", "in_proj_b", "in_proj_a")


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
    return _finish(kernels, x, _gated(out, gate), *operands)


def _finish(
    kernels: Kernels,
    x: mx.array,
    out: mx.array,
    norm: Norm,
    routing: Routing,
    projection: Weight,
    *mlp: Weight,
) -> mx.array:
    """A layer from its output projection on, where no token depends on another."""
    x, normed = kernels.add_norm(x, kernels.matmul(out, projection), norm)
    if routing:
        return add_softmax_moe(kernels, x, normed, *routing, *mlp)
    gate, up, down = mlp
    return kernels.linear(kernels.swiglu(normed, gate, up), (down,), None, x)[0]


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

    `rest` is the four input projections, then the operands of `_finish`.
    """
    inputs = DeltaInputs(*kernels.linear(x, rest[:4], norm))
    out, state, window = kernels.gated_delta_layer(*start, inputs, delta, commit)
    return [_finish(kernels, x, out, *rest[4:]), state, window, *inputs]


def _delta_weights(net: nn.Module) -> DeltaWeights:
    arrays = net["conv1d"]["weight"], net["A_log"], net["dt_bias"]
    return DeltaWeights(*arrays, norm_of(net["norm"]), net.head_k_dim)


class HybridLayer(nn.Module):
    """Goes before mlx-lm's decoder layer among a subclass's bases."""

    def __call__(self, x: mx.array, mask: Any = None, cache: Any = None) -> mx.array:
        if self.is_linear and isinstance(cache, (DeltaCache, PackedCache)):
            return self._gated_delta(x, self["linear_attn"], cache)
        if self.is_linear or self.training:
            return super().__call__(x, mask, cache)
        return self._attention(x, self["self_attn"], mask, cache)

    def _attention(self, x: mx.array, attn: nn.Module, mask: Any, cache: Any) -> mx.array:
        kernels, size, norm = self.kernels, attn.head_dim, self["input_layernorm"]
        if weights := weights_of(*_ATTENTION_INPUTS(attn)):
            inputs = kernels.compiled(_attention_inputs, x, norm_of(norm), size, *weights)
        else:
            inputs = _split_gate(size, *project(kernels, x, norm, _ATTENTION_INPUTS(attn)))
        queries, gate, keys, values = inputs
        norms = norm_of(attn["q_norm"]), norm_of(attn["k_norm"])
        out = kernels.attention(
            queries, keys, values, cache, size, attn["rope"], attn.scale, mask, norms
        )
        if operands := self._finishing(attn["o_proj"]):
            return kernels.compiled(_finish_attention, x, out, gate, *operands)
        return self._finish_by_modules(x, attn["o_proj"](_gated(out, gate)))

    def _gated_delta(self, x: mx.array, net: nn.Module, cache: Any) -> mx.array:
        inputs, weights = self._delta_inputs(x, net), _delta_weights(net)
        if type(cache) is PackedCache:
            parts = cache.split(*inputs)
            out = mx.concatenate([own.run(DeltaInputs(*part), weights) for *part, own in parts], 1)
        else:
            out = cache.run(DeltaInputs(*inputs), weights)
        if (group := vars(net).get("sharding_group")) is not None:
            y = mx.distributed.all_sum(net["out_proj"](out), group=group)
        elif operands := self._finishing(net["out_proj"]):
            return self.kernels.compiled(_finish, x, out, *operands)
        else:
            y = net["out_proj"](out)
        return self._finish_by_modules(x, y)

    def _delta_inputs(self, x: mx.array, net: nn.Module) -> list[mx.array]:
        return project(self.kernels, x, self["input_layernorm"], _DELTA_INPUTS(net))

    def _finish_by_modules(self, x: mx.array, y: mx.array) -> mx.array:
        """For a layer that has adapters, or is split among ranks."""
        kernels, mlp = self.kernels, self["mlp"]
        x, normed = kernels.add_norm(x, y, norm_of(self["post_attention_layernorm"]))
        return x + (mlp(normed) if "switch_mlp" in mlp else feed_forward(kernels, mlp, normed))

    def _finishing(self, projection: nn.Module) -> tuple[Any, ...] | None:
        """The operands of `_finish`, if every linear layer is a plain product."""
        mlp, routing = self["mlp"], None
        if "switch_mlp" in mlp:
            routing, layers = (mlp.top_k, mlp.norm_topk_prob), softmax_moe_layers(mlp)
        else:
            layers = SWIGLU_LAYERS(mlp)
        weights = weights_of(projection, *layers)
        return (norm_of(self["post_attention_layernorm"]), routing, *weights) if weights else None


class DecoderLayer(HybridLayer, qwen3_5.DecoderLayer):
    def _gated_delta(self, x: mx.array, net: nn.Module, cache: Any) -> mx.array:
        """For a single request the whole layer is one trace, which is quicker to replay."""
        operands = type(cache) is DeltaCache and (cache.operands or self._operands(net))
        if not operands:
            return super()._gated_delta(x, net, cache)
        cache.operands = operands
        x, state, window, *inputs = self.kernels.compiled(
            _delta_layer, x, *cache.read(operands[0], x), *operands
        )
        cache.write(state, window, DeltaInputs(*inputs))
        return x

    def _operands(self, net: nn.Module) -> tuple[Any, ...] | None:
        """The weights of `_delta_layer`, if every linear layer is a plain product."""
        projections, finishing = weights_of(*_DELTA_INPUTS(net)), self._finishing(net["out_proj"])
        if not (projections and finishing and net.sharding_group is None):
            return None
        return _delta_weights(net), norm_of(self["input_layernorm"]), *projections, *finishing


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
