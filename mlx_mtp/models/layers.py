"""The fusers of the layers that all families have, and the parts that theirs are built from."""

from collections.abc import Callable
from typing import Any

import mlx.core as mx
import mlx.nn as nn
from mlx_lm.models.switch_layers import QuantizedSwitchLinear, SwitchLinear

from ..kernels import Kernels, Norm, Weight
from ..kernels.moe import gather_matmul
from .changes import is_stock
from .frozen import Fusers, Run, Unfusable, is_fused, stock_type

_LINEARS = nn.Linear, nn.QuantizedLinear, nn.AllToShardedLinear, nn.QuantizedAllToShardedLinear
_PRODUCTS = *_LINEARS, nn.Embedding, nn.QuantizedEmbedding, SwitchLinear, QuantizedSwitchLinear


def expect(module: Any, *kinds: type) -> Any:
    if stock_type(module) not in kinds:
        raise Unfusable
    return module


def norm_of(layer: Any, kind: type = nn.RMSNorm) -> Norm:
    return Norm(expect(layer, kind).weight, layer.eps)


def weight_of(layer: Any) -> Weight | None:
    """None for a layer that does more than one product, such as LoRA's."""
    plain = stock_type(layer) in _PRODUCTS and (is_fused(layer) or is_stock(layer))
    return _weight(layer) if plain and "global_scale" not in layer else None


def _weight(layer: nn.Module) -> Weight:
    if not hasattr(layer, "bits"):
        return Weight(layer["weight"], layer.get("bias"))
    arrays = layer["weight"], layer.get("bias"), layer["scales"], layer.get("biases")
    return Weight(*arrays, layer.bits, layer.group_size, layer.mode)


def weights_of(*layers: Any) -> list[Weight] | None:
    """None unless every layer has a `Weight`. Those that are still merged say so."""
    weights = [weight for layer in layers if (weight := weight_of(layer))]
    if len(weights) < len(layers):
        return None
    for index, layer in enumerate(layers):
        if merge := getattr(layer, "merge", None):
            weights[index].merged = merge.of(weights[index:])
    return weights


def swiglu_layers(mlp: Any) -> tuple[Any, ...]:
    """The gate, up and down layers of an MLP that `fuse_swiglu` has taken. Else three of None."""
    known = is_fused(mlp) and "gate_proj" in mlp
    return (mlp.gate_proj, mlp.up_proj, mlp.down_proj) if known else (None,) * 3


# Each of the next three makes a function that is one operation where the layers allow it.


def projections(kernels: Kernels, norm: Any, *layers: Any) -> Callable[[mx.array], list[mx.array]]:
    """`layer(norm(x))` for each layer. `norm` may be None."""
    folded = None if norm is None else norm_of(norm)
    if weights := weights_of(*layers):
        return lambda x: kernels.linear(x, weights, folded)

    def run(x: mx.array) -> list[mx.array]:
        x = x if norm is None else norm(x)
        return [layer(x) for layer in layers]

    return run


def add_projection(kernels: Kernels, layer: Any) -> Callable[[mx.array, mx.array], mx.array]:
    """`residual + layer(x)`."""
    if weights := weights_of(layer):
        return lambda residual, x: kernels.linear(x, weights, None, residual)[0]
    return lambda residual, x: residual + layer(x)


def add_feed_forward(kernels: Kernels, norm: Any, mlp: Any) -> Callable[[mx.array], mx.array]:
    """`x + mlp(norm(x))`."""
    folded = norm_of(norm)
    if weights := weights_of(*swiglu_layers(mlp)):
        return lambda x: kernels.add_feed_forward(x, folded, *weights)
    return lambda x: x + mlp(norm(x))


def fuse_swiglu(kernels: Kernels, mlp: nn.Module) -> Run:
    gate, up = required(mlp.gate_proj, mlp.up_proj)
    return lambda x: mlp.down_proj(kernels.swiglu(x, gate, up))


def required(*layers: Any) -> list[Weight]:
    if not (weights := weights_of(*layers)):
        raise Unfusable
    return weights


def _linear(kernels: Kernels, layer: nn.Module) -> Run:
    [weight] = required(layer)
    return lambda x: kernels.matmul(x, weight)


def _embedding(kernels: Kernels, layer: nn.Module) -> Run:
    [weight] = required(layer)
    layer.as_linear = _linear(kernels, layer)
    return lambda x: kernels.embed(x, weight) if weight.bits and type(x) is mx.array else layer(x)


def _partial_linear(kernels: Kernels, layer: nn.Module) -> Run:
    """Each rank holds some of the inputs' columns, so the result is a sum over the ranks."""
    weight, bias = _weight(layer)._replace(bias=None), layer.get("bias")

    def run(x: mx.array) -> mx.array:
        y = mx.distributed.all_sum(kernels.matmul(x, weight), group=layer.group)
        return y if bias is None else y + bias

    return run


def _switch_linear(_: Kernels, layer: nn.Module) -> Run:
    """mlx-lm's own cannot multiply 16-bit experts on a CPU."""
    weight = _weight(layer)

    def run(x: mx.array, indices: mx.array, sorted_indices: bool = False) -> mx.array:
        y = gather_matmul(x, weight, indices, sorted_indices)
        return y if weight.bias is None else y + weight.bias[indices][..., None, :]

    return run


def _rms_norm(kernels: Kernels, layer: nn.Module) -> Run:
    norm = norm_of(layer)
    return lambda x: kernels.rms_norm(x, norm)


LAYERS: Fusers = {
    **dict.fromkeys(_LINEARS, _linear),
    **dict.fromkeys((nn.Embedding, nn.QuantizedEmbedding), _embedding),
    **dict.fromkeys((nn.ShardedToAllLinear, nn.QuantizedShardedToAllLinear), _partial_linear),
    SwitchLinear: _switch_linear,
    nn.RMSNorm: _rms_norm,
}
