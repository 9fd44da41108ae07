"""Ternary Bonsai: Qwen3.5 in 2 bits, with a Hadamard rotation before each matrix.

The residual stream is not rotated, so the head of the Qwen that it was made from drafts for it.
"""

from dataclasses import replace

import mlx.core as mx
import mlx.nn as nn
from mlx_lm.models import prism_hadamard_qwen35 as prism

from ..kernels import Weight
from .qwen3_5 import QWEN3_5


def _rotated_product(layer: nn.Module, x: mx.array) -> mx.array:
    if layer.block:
        x = prism.hadamard_rotate(x, layer.block, layer["signs"])
    arrays = layer["weight"], None, layer["scales"], layer["biases"]
    return layer.kernels.matmul(x, Weight(*arrays, layer.bits, layer.group_size))


class Linear(prism.HadamardQuantizedLinear):
    def __call__(self, x: mx.array) -> mx.array:
        return super().__call__(x) if self.training else _rotated_product(self, x)


class Embedding(prism.HadamardQuantizedEmbedding):
    def as_linear(self, x: mx.array) -> mx.array:
        return super().as_linear(x) if self.training else _rotated_product(self, x)


BONSAI = replace(
    QWEN3_5,
    subclasses={
        **QWEN3_5.subclasses,
        prism.HadamardQuantizedLinear: Linear,
        prism.HadamardQuantizedEmbedding: Embedding,
    },
)
