"""Routes a loaded model's layers through the kernels.

A module's class is swapped for a subclass, on that instance only. Its parameters and their names
stay as they are, so mlx-lm can still run, save, adapt and train the model.
"""

from collections.abc import Mapping, Sequence
from operator import itemgetter
from typing import Any

import mlx.core as mx
import mlx.nn as nn
from mlx.utils import tree_map
from mlx_lm.models import switch_layers

from ..kernels import Kernels, Norm, Weight
from ..kernels.moe import gather_matmul

SWIGLU_LAYERS = itemgetter("gate_proj", "up_proj", "down_proj")  # of an MLP, or of routed experts


class _Matrix(nn.Module):
    """Keeps the layer's `Weight`: making and describing it anew would take longer than a launch."""

    operand: Weight | None = None

    def __setitem__(self, key: str, value: Any) -> None:
        self.__dict__.pop("operand", None)  # or it would keep the old parameter in memory
        super().__setitem__(key, value)


def _through_kernels(layer: nn.Module, x: mx.array) -> mx.array | None:
    """The kernels have no gradients, so a layer in training keeps to MLX's own operations."""
    weight = None if layer.training else weight_of(layer)
    return None if weight is None else layer.kernels.matmul(x, weight)


class _Linear(_Matrix):
    def __call__(self, x: mx.array) -> mx.array:
        y = _through_kernels(self, x)
        return super().__call__(x) if y is None else y


class _Embedding(_Matrix):
    def as_linear(self, x: mx.array) -> mx.array:
        y = _through_kernels(self, x)
        return super().as_linear(x) if y is None else y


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


class QuantizedEmbedding(_Embedding, nn.QuantizedEmbedding):
    def __call__(self, x: mx.array) -> mx.array:
        weight = weight_of(self) if isinstance(x, mx.array) and not self.training else None
        return super().__call__(x) if weight is None else self.kernels.embed(x, weight)


class AllToShardedLinear(_Linear, nn.AllToShardedLinear): ...


class QuantizedAllToShardedLinear(_Linear, nn.QuantizedAllToShardedLinear): ...


class ShardedToAllLinear(_PartialLinear, nn.ShardedToAllLinear): ...


class QuantizedShardedToAllLinear(_PartialLinear, nn.QuantizedShardedToAllLinear): ...


class SwitchLinear(_Matrix, switch_layers.SwitchLinear):
    """mlx-lm's own cannot multiply 16-bit experts on a CPU."""

    def __call__(self, x: mx.array, indices: mx.array, sorted_indices: bool = False) -> mx.array:
        y = gather_matmul(x, _weight(self, False), indices, sorted_indices)
        return y + self["bias"][indices][..., None, :] if "bias" in self else y


class QuantizedSwitchLinear(_Matrix, switch_layers.QuantizedSwitchLinear): ...


class RMSNorm(nn.RMSNorm):
    def __call__(self, x: mx.array) -> mx.array:
        return super().__call__(x) if self.training else self.kernels.rms_norm(x, norm_of(self))


_PLAIN = {
    nn.Linear: Linear,
    nn.Embedding: Embedding,
    nn.AllToShardedLinear: AllToShardedLinear,
    switch_layers.SwitchLinear: SwitchLinear,
}
_QUANTISED = {
    nn.QuantizedLinear: QuantizedLinear,
    nn.QuantizedEmbedding: QuantizedEmbedding,
    nn.QuantizedAllToShardedLinear: QuantizedAllToShardedLinear,
    switch_layers.QuantizedSwitchLinear: QuantizedSwitchLinear,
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
            if subclass in (SwitchLinear, QuantizedSwitchLinear):
                # Gate and up may be slices of one tensor, which every launch would have to copy.
                module.update(tree_map(mx.contiguous, module.parameters()))


def weight_of(layer: nn.Module) -> Weight | None:
    """None for a layer that does more than one product, such as LoRA's."""
    weights = weights_of(layer)
    return weights[0] if weights else None


def weights_of(*layers: nn.Module) -> list[Weight] | None:
    """None unless every layer has a `Weight`."""
    weights = []
    for layer in layers:
        weight = getattr(layer, "operand", None)
        # Under `mx.compile`, MLX swaps a module's arrays without a word, so a kept one is checked.
        if not (weight and weight.matrix is layer["weight"] and weight.bias is layer.get("bias")):
            quantised = _IS_QUANTISED.get(type(layer))
            if quantised is None or "global_scale" in layer:
                return None
            weight = _weight(layer, quantised)
            if isinstance(layer, _Matrix):
                layer.__dict__["operand"] = weight
        weights.append(weight)
    return weights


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
    if weights := weights_of(*layers):
        return kernels.linear(x, weights, norm_of(norm))
    x = norm(x)
    return [layer(x) for layer in layers]


def add_projection(kernels: Kernels, residual: mx.array, layer: nn.Module, x: mx.array) -> mx.array:
    """`residual + layer(x)`."""
    weight = weight_of(layer)
    return kernels.linear(x, (weight,), None, residual)[0] if weight else residual + layer(x)


def feed_forward(kernels: Kernels, mlp: nn.Module, x: mx.array) -> mx.array:
    """`mlp(x)` for a SwiGLU MLP."""
    weights = weights_of(mlp["gate_proj"], mlp["up_proj"])
    return mlp["down_proj"](kernels.swiglu(x, weights[0], weights[1])) if weights else mlp(x)


def add_feed_forward(kernels: Kernels, x: mx.array, norm: nn.Module, mlp: nn.Module) -> mx.array:
    """`x + mlp(norm(x))` for a SwiGLU MLP."""
    gate, up = weight_of(mlp.get("gate_proj")), weight_of(mlp.get("up_proj"))
    if not (gate and up):
        return x + mlp(norm(x))
    if down := weight_of(mlp["down_proj"]):
        return kernels.add_feed_forward(x, norm_of(norm), gate, up, down)
    return x + mlp["down_proj"](kernels.swiglu(x, gate, up, norm_of(norm)))
