"""The second half of a layer, on the kernels: a SwiGLU block, or a mixture of them."""

from collections.abc import Callable
from typing import Any

import mlx.core as mx
import mlx.nn as nn
from mlx_lm.models.qwen3_next import Qwen3NextSparseMoeBlock
from mlx_lm.models.switch_layers import SwiGLU, SwitchGLU

from ..kernels import Kernels, Norm, SigmoidRouter, Weight
from .frozen import Run, Unfusable, is_fused, stock_type
from .layers import add_feed_forward, add_projection, norm_of, swiglu_layers, weights_of

# Qwen's softmax router is the experts for a token, and `norm_topk_prob`. A dense block has none.
Router = SigmoidRouter | tuple[int, bool] | None


def routed_layers(experts: Any, activation: type = SwiGLU) -> tuple[Any, ...]:
    """Their gate, up and down layers if `Kernels.experts` computes the same. Else three of None."""
    if stock_type(experts) is SwitchGLU and stock_type(experts.activation) is activation:
        layers = experts.gate_proj, experts.up_proj, experts.down_proj
        if not any(hasattr(layer, "bias") for layer in layers):
            return layers
    return (None,) * 3


def finish_operands(layer: nn.Module, projection: Any) -> tuple[Any, ...] | None:
    """What `finish` takes, if every linear layer is a plain product."""
    router: Router = None
    mlp, linears, own = layer.mlp, swiglu_layers(layer.mlp), list[Weight]()
    if "switch_mlp" in mlp and getattr(mlp, "sharding_group", True) is None:
        routed = routed_layers(mlp.switch_mlp)
        if stock_type(mlp) is Qwen3NextSparseMoeBlock:
            router = mlp.top_k, mlp.norm_topk_prob
            linears = mlp.gate, mlp.shared_expert_gate, *routed, *swiglu_layers(mlp.shared_expert)
        elif is_fused(mlp) and is_fused(mlp.gate):
            router, own = _sigmoid_router(mlp.gate), [Weight(mlp.gate.weight)]
            linears = *routed, *swiglu_layers(mlp.get("shared_experts"))
    if not (weights := weights_of(projection, *linears)):
        return None
    return norm_of(layer.post_attention_layernorm), router, weights[0], *own, *weights[1:]


def finish(
    kernels: Kernels,
    x: mx.array,
    out: mx.array,
    norm: Norm,
    router: Router,
    projection: Weight,
    *mlp: Weight,
) -> mx.array:
    """A layer from its output projection on, where no token depends on another."""
    x, normed = kernels.add_norm(x, kernels.matmul(out, projection), norm)
    *moe, gate, up, down = mlp
    hidden = kernels.swiglu(normed, gate, up)  # of the only block, or of the shared expert
    if router is None:
        return kernels.linear(hidden, (down,), None, x)[0]
    shared, (logits, *weighting) = kernels.matmul(hidden, down), kernels.linear(normed, moe[:-3])
    if isinstance(router, SigmoidRouter):
        indices, scores = kernels.route_sigmoid(logits, router)
    else:
        indices, scores = kernels.route(logits, *router)
        shared = mx.sigmoid(weighting[0]) * shared
    return x + (kernels.experts(normed, indices, scores, *moe[-3:]) + shared)


def finisher(
    kernels: Kernels, layer: nn.Module, projection: Any
) -> Callable[[mx.array, mx.array], mx.array]:
    """`finish` for this layer: from one trace where it can be, and otherwise module by module."""
    if operands := finish_operands(layer, projection):
        return lambda x, out: kernels.compiled(finish, x, out, *operands)
    add_output = add_projection(kernels, projection)
    add_mlp = add_feed_forward(kernels, layer.post_attention_layernorm, layer.mlp)
    return lambda x, out: add_mlp(add_output(x, out))


def _sigmoid_router(gate: nn.Module) -> SigmoidRouter:
    choice = gate.top_k, gate.n_group, gate.topk_group
    scores = gate.routed_scaling_factor, gate.norm_topk_prob
    return SigmoidRouter(gate.e_score_correction_bias, *choice, *scores)


def fuse_sigmoid_gate(kernels: Kernels, gate: nn.Module) -> Run:
    weight, router = Weight(gate.weight), _sigmoid_router(gate)
    return lambda x: tuple(kernels.route_sigmoid(kernels.matmul(x, weight), router))


def fuse_grouped_moe(kernels: Kernels, moe: nn.Module) -> Run:
    """The block of GLM or DeepSeek."""
    if not (weights := weights_of(*routed_layers(moe.switch_mlp))):
        raise Unfusable
    group = moe.sharding_group

    def run(x: mx.array) -> mx.array:
        y = kernels.experts(x, *moe.gate(x), *weights)
        if moe.config.n_shared_experts is not None:
            y = y + moe.shared_experts(x)
        return y if group is None else mx.distributed.all_sum(y, group=group)

    return run
