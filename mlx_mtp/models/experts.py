"""Unquantised routed experts, which MLX multiplies on a CPU only in float32."""

import mlx.core as mx
from mlx_lm.models import switch_layers


class SwitchLinear(switch_layers.SwitchLinear):
    def __call__(self, x: mx.array, indices: mx.array, sorted_indices: bool = False) -> mx.array:
        if x.dtype == mx.float32 or mx.default_device() != mx.cpu:
            return super().__call__(x, indices, sorted_indices)
        matrices, chosen = self["weight"], indices
        if indices.size < len(matrices):  # widen only those in use
            matrices = matrices[indices.flatten()]
            chosen = mx.arange(indices.size).reshape(indices.shape)
        matrices = matrices.astype(mx.float32).swapaxes(-1, -2)
        y = mx.gather_mm(x.astype(mx.float32), matrices, rhs_indices=chosen).astype(x.dtype)
        return y + self["bias"][indices][..., None, :] if "bias" in self else y


EXPERTS: dict[type, type] = {switch_layers.SwitchLinear: SwitchLinear}
