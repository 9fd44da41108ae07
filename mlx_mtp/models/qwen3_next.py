"""Qwen3-Next: Qwen3.5's MoE design, with the gated-delta inputs interleaved in two matrices."""

from dataclasses import replace

import mlx.core as mx
import mlx.nn as nn
from mlx_lm.models import qwen3_next

from .layers import project
from .qwen3_5 import QWEN3_5, HybridLayer


class DecoderLayer(HybridLayer, qwen3_next.Qwen3NextDecoderLayer):
    def _delta_inputs(self, x: mx.array, net: nn.Module) -> list[mx.array]:
        layers = net["in_proj_qkvz"], net["in_proj_ba"]
        interleaved = project(self.kernels, x, self["input_layernorm"], layers)
        *qkv, gate, beta, decay = (
            t.flatten(2) for t in net.fix_query_key_value_ordering(*interleaved)
        )
        return [mx.concatenate(qkv, axis=-1), gate, beta, decay]


QWEN3_NEXT = replace(
    QWEN3_5,
    text_model=lambda model: model,
    head_layer=lambda args: qwen3_next.Qwen3NextDecoderLayer(
        args, args.full_attention_interval - 1
    ),
    subclasses={qwen3_next.Qwen3NextDecoderLayer: DecoderLayer},
)
