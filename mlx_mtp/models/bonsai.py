"""Ternary Bonsai: Qwen3.5 in 2 bits, with a Hadamard rotation before each matrix.

The residual stream is not rotated, so the head of the Qwen that it was made from drafts for it.
"""

from dataclasses import replace

import mlx.nn as nn
from mlx_lm.models import prism_hadamard_qwen35 as prism

from ..kernels import Kernels, Weight
from .frozen import Run
from .qwen3_5 import QWEN3_5


def _fuse_linear(kernels: Kernels, layer: nn.Module) -> Run:
    weight = Weight(layer.weight, None, layer.scales, layer.biases, layer.bits, layer.group_size)
    block, signs = layer.block, layer.get("signs")
    return lambda x: kernels.matmul(prism.hadamard_rotate(x, block, signs) if block else x, weight)


def _fuse_embedding(kernels: Kernels, layer: nn.Module) -> Run:
    layer.as_linear = _fuse_linear(kernels, layer)
    return layer


BONSAI = replace(
    QWEN3_5,
    fusers={
        **QWEN3_5.fusers,
        prism.HadamardQuantizedLinear: _fuse_linear,
        prism.HadamardQuantizedEmbedding: _fuse_embedding,
    },
)
