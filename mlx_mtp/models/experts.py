"""Runs the mixture-of-experts blocks of mlx-lm through the kernels."""

from functools import partial

import mlx.core as mx
import mlx.nn as nn
from mlx_lm.models import switch_layers

from ..kernels import Kernels
from .layers import feed_forward, project, weight_of


def routed_experts(
    kernels: Kernels, experts: nn.Module, x: mx.array, indices: mx.array, scores: mx.array
) -> mx.array:
    """The outputs of each token's experts in a `SwitchGLU`, summed by their `scores`."""
    gate, up = weight_of(experts["gate_proj"]), weight_of(experts["up_proj"])
    down = weight_of(experts["down_proj"])
    plain = type(experts["activation"]) is switch_layers.SwiGLU
    if plain and gate and up and down and gate.bias is up.bias is down.bias is None:
        return kernels.experts(x, indices, scores, gate, up, down)
    return (experts(x, indices) * scores[..., None]).sum(axis=-2).astype(x.dtype)


def add_softmax_moe(kernels: Kernels, residual: mx.array, moe: nn.Module, x: mx.array) -> mx.array:
    """`residual + moe(x)` for Qwen's block: a softmax router, and a gated shared expert."""
    logits, gate = project(kernels, x, None, (moe["gate"], moe["shared_expert_gate"]))
    indices, scores = kernels.route(logits, moe.top_k, moe.norm_topk_prob)
    routed = routed_experts(kernels, moe["switch_mlp"], x, indices, scores)
    shared = feed_forward(kernels, moe["shared_expert"], x)
    if moe.sharding_group is None:
        return _add_experts(residual, routed, gate, shared)
    part = routed + mx.sigmoid(gate) * shared
    return residual + mx.distributed.all_sum(part, group=moe.sharding_group)


@partial(mx.compile, shapeless=True)
def _add_experts(
    residual: mx.array, routed: mx.array, gate: mx.array, shared: mx.array
) -> mx.array:
    return residual + (routed + mx.sigmoid(gate) * shared)


class GroupedMoe(nn.Module):
    """Goes before the block of GLM or DeepSeek among a subclass's bases. Its router is kept."""

    def __call__(self, x: mx.array) -> mx.array:
        if self.training:
            return super().__call__(x)
        y = routed_experts(self.kernels, self["switch_mlp"], x, *self["gate"](x))
        if "shared_experts" in self:
            y = y + feed_forward(self.kernels, self["shared_experts"], x)
        if self.sharding_group is None:
            return y
        return mx.distributed.all_sum(y, group=self.sharding_group)
