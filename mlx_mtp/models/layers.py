"""Routes a loaded model's layers through the kernels.

A module's class is swapped for a subclass, on that instance only. Its parameters and their names
stay as they are, so mlx-lm can still run, save, adapt and train the model.
"""

from collections.abc import Mapping, Sequence

import mlx.core as mx
import mlx.nn as nn

from ..kernels import Kernels, Norm, Weight


def _through_kernels(layer: nn.Module, x: mx.array) -> mx.array | None:
    """The kernels have no gradients, so a layer in training keeps to MLX's own operations."""
    weight = None if layer.training else weight_of(layer)
    return None if weight is None else layer.kernels.matmul(x, weight)


class _Linear:
    def __call__(self, x: mx.array) -> mx.array:
        y = _through_kernels(self, x)
        return super().__call__(x) if y is None else y  # type: ignore[misc]


class _Embedding:
    def as_linear(self, x: mx.array) -> mx.array:
        y = _through_kernels(self, x)
        return super().as_linear(x) if y is None else y  # type: ignore[misc]


class _PartialLinear:
    """Each rank holds some of the inputs' columns, so the result is a sum over the ranks."""

    def __call__(self: nn.Module, x: mx.array) -> mx.array:
        if self.training:
            return super().__call__(x)  # type: ignore[misc]
        weight = _weight(self, "scales" in self)
        part = self.kernels.matmul(x, weight._replace(bias=None))
        y = mx.distributed.all_sum(part, group=self.group)
        return y if weight.bias is None else y + weight.bias


class Linear(_Linear, nn.Linear): ...


class QuantizedLinear(_Linear, nn.QuantizedLinear): ...


class Embedding(_Embedding, nn.Embedding): ...


class QuantizedEmbedding(_Embedding, nn.QuantizedEmbedding): ...


class AllToShardedLinear(_Linear, nn.AllToShardedLinear): ...


class QuantizedAllToShardedLinear(_Linear, nn.QuantizedAllToShardedLinear): ...


class ShardedToAllLinear(_PartialLinear, nn.ShardedToAllLinear): ...


class QuantizedShardedToAllLinear(_PartialLinear, nn.QuantizedShardedToAllLinear): ...


class RMSNorm(nn.RMSNorm):
    def __call__(self, x: mx.array) -> mx.array:
        return super().__call__(x) if self.training else self.kernels.rms_norm(x, norm_of(self))


_PLAIN = {nn.Linear: Linear, nn.Embedding: Embedding, nn.AllToShardedLinear: AllToShardedLinear}
_QUANTISED = {
    nn.QuantizedLinear: QuantizedLinear,
    nn.QuantizedEmbedding: QuantizedEmbedding,
    nn.QuantizedAllToShardedLinear: QuantizedAllToShardedLinear,
}
_PARTIAL = {
    nn.ShardedToAllLinear: ShardedToAllLinear,
    nn.QuantizedShardedToAllLinear: QuantizedShardedToAllLinear,
}
_IS_QUANTISED = {
    kind: table is _QUANTISED
    for table in (_PLAIN, _QUANTISED)
    for pair in table.items()
    for kind in pair
}


def install(model: nn.Module, kernels: Kernels, subclasses: Mapping[type, type]) -> None:
    """Swap in the layers above and a family's own `subclasses`, each with `.kernels` set."""
    table = {**_PLAIN, **_QUANTISED, **_PARTIAL, nn.RMSNorm: RMSNorm, **subclasses}
    for module in model.modules():
        if subclass := table.get(type(module)):
            module.__class__ = subclass
            module.kernels = kernels


def weight_of(layer: nn.Module) -> Weight | None:
    """None for a layer that does more than one product, such as LoRA's."""
    quantised = _IS_QUANTISED.get(type(layer))
    return None if quantised is None else _weight(layer, quantised)


def _weight(layer: nn.Module, quantised: bool) -> Weight:
    if not quantised:
        return Weight(layer["weight"], layer.get("bias"))
    arrays = layer["weight"], layer.get("bias"), layer["scales"], layer.get("biases")
    return Weight(*arrays, layer.bits, layer.group_size, layer.mode)


def norm_of(layer: nn.Module) -> Norm:
    return Norm(layer["weight"], layer.eps)


def project(
    kernels: Kernels, x: mx.array, norm: nn.Module, layers: Sequence[nn.Module]
) -> list[mx.array]:
    """`layer(norm(x))` for each layer, in one operation where the layers allow it."""
    weights = [weight for layer in layers if (weight := weight_of(layer))]
    if len(weights) == len(layers):
        return kernels.linear(x, weights, norm_of(norm))
    x = norm(x)
    return [layer(x) for layer in layers]


def add_projection(kernels: Kernels, residual: mx.array, layer: nn.Module, x: mx.array) -> mx.array:
    """`residual + layer(x)`."""
    weight = weight_of(layer)
    return kernels.linear(x, (weight,), None, residual)[0] if weight else residual + layer(x)


def add_feed_forward(kernels: Kernels, x: mx.array, norm: nn.Module, mlp: nn.Module) -> mx.array:
    """`x + mlp(norm(x))` for a SwiGLU MLP."""
    gate, up = weight_of(mlp.get("gate_proj")), weight_of(mlp.get("up_proj"))
    if not (gate and up):
        return x + mlp(norm(x))
    if down := weight_of(mlp["down_proj"]):
        return kernels.add_feed_forward(x, norm_of(norm), gate, up, down)
    return x + mlp["down_proj"](kernels.swiglu(x, gate, up, norm_of(norm)))
