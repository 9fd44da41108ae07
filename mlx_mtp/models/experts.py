"""Runs the mixture-of-experts blocks of mlx-lm through the kernels."""

import mlx.core as mx
import mlx.nn as nn

from ..kernels import Kernels, Weight
from .layers import SWIGLU_LAYERS, feed_forward, weights_of


def softmax_moe_layers(moe: nn.Module) -> tuple[nn.Module, ...]:
    """The linear layers of Qwen's block, in the order of `add_softmax_moe`."""
    gates = moe["gate"], moe["shared_expert_gate"]
    return *gates, *SWIGLU_LAYERS(moe["switch_mlp"]), *SWIGLU_LAYERS(moe["shared_expert"])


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


class GroupedMoe(nn.Module):
    """Goes before the block of GLM or DeepSeek among a subclass's bases. Its router is kept."""

    def __call__(self, x: mx.array) -> mx.array:
        weights = None if self.training else weights_of(*SWIGLU_LAYERS(self["switch_mlp"]))
        if weights is None:
            return super().__call__(x)
        y = self.kernels.experts(x, *self["gate"](x), *weights)
        if "shared_experts" in self:
            y = y + feed_forward(self.kernels, self["shared_experts"], x)
        if self.sharding_group is None:
            return y
        return mx.distributed.all_sum(y, group=self.sharding_group)
