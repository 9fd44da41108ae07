"""Runs the mixture-of-experts blocks of mlx-lm through the kernels."""

from typing import Any

import mlx.core as mx
import mlx.nn as nn
from mlx_lm.models.qwen3_next import Qwen3NextSparseMoeBlock
from mlx_lm.models.switch_layers import SwiGLU, SwitchGLU

from ..kernels import Kernels, Weight
from .frozen import Run, Unfusable, stock_type
from .layers import swiglu_layers, weights_of


def _routed_layers(experts: Any) -> tuple[Any, ...]:
    """Their gate, up and down layers if `Kernels.experts` computes the same. Else three of None."""
    if stock_type(experts) is SwitchGLU and stock_type(experts.activation) is SwiGLU:
        layers = experts.gate_proj, experts.up_proj, experts.down_proj
        if not any(hasattr(layer, "bias") for layer in layers):
            return layers
    return (None,) * 3


def softmax_moe_layers(moe: Any) -> tuple[Any, ...]:
    """The linear layers of Qwen's block, in the order of `add_softmax_moe`. Empty for another."""
    if stock_type(moe) is not Qwen3NextSparseMoeBlock or moe.sharding_group is not None:
        return ()
    gates = moe.gate, moe.shared_expert_gate
    return *gates, *_routed_layers(moe.switch_mlp), *swiglu_layers(moe.shared_expert)


def add_softmax_moe(
    kernels: Kernels, residual: mx.array, x: mx.array, top_k: int, normalise: bool, *weights: Weight
) -> mx.array:
    """`residual + moe(x)` for Qwen's block: a softmax router, and a gated shared expert."""
    router, shared_gate, gate, up, down, *shared = weights
    logits, weighting = kernels.linear(x, (router, shared_gate))
    indices, scores = kernels.route(logits, top_k, normalise)
    routed = kernels.experts(x, indices, scores, gate, up, down)
    common = kernels.matmul(kernels.swiglu(x, shared[0], shared[1]), shared[2])
    return residual + (routed + mx.sigmoid(weighting) * common)


def fuse_grouped_moe(kernels: Kernels, moe: nn.Module) -> Run:
    """The block of GLM or DeepSeek. Its router is called as it is."""
    if not (weights := weights_of(*_routed_layers(moe.switch_mlp))):
        raise Unfusable
    group = moe.sharding_group

    def run(x: mx.array) -> mx.array:
        y = kernels.experts(x, *moe.gate(x), *weights)
        if moe.config.n_shared_experts is not None:
            y = y + moe.shared_experts(x)
        return y if group is None else mx.distributed.all_sum(y, group=group)

    return run
