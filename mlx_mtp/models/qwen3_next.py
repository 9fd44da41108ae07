"""Qwen3-Next: Qwen3.5's MoE design, with the gated-delta inputs interleaved in two matrices."""

from dataclasses import replace

import mlx.core as mx
import mlx.nn as nn
from mlx_lm.models import qwen3_next

from ..kernels import Kernels
from .frozen import Run
from .layers import expect, projections
from .qwen3_5 import QWEN3_5, fuse_attention_layer, fuse_delta_layer


def _fuse_layer(kernels: Kernels, layer: nn.Module) -> Run:
    if not layer.is_linear:
        return fuse_attention_layer(kernels, layer)
    net = expect(layer.linear_attn, qwen3_next.Qwen3NextGatedDeltaNet)
    interleaved = projections(kernels, layer.input_layernorm, net.in_proj_qkvz, net.in_proj_ba)

    def inputs_of(x: mx.array) -> list[mx.array]:
        parts = net.fix_query_key_value_ordering(*interleaved(x))
        *qkv, gate, beta, decay = (part.flatten(2) for part in parts)
        return [mx.concatenate(qkv, axis=-1), gate, beta, decay]

    return fuse_delta_layer(kernels, layer, inputs_of)


QWEN3_NEXT = replace(
    QWEN3_5,
    text_model=lambda model: model,
    head_layer=lambda args: qwen3_next.Qwen3NextDecoderLayer(
        args, args.full_attention_interval - 1
    ),
    fusers={**QWEN3_5.fusers, qwen3_next.Qwen3NextDecoderLayer: _fuse_layer},
)
