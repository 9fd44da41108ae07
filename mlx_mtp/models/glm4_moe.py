"""GLM-4.5 and its successors. The head is a next-token layer, stored after the model's last."""

import mlx.nn as nn
from mlx_lm.models import glm4_moe

from ..kernels import Kernels
from .experts import fuse_grouped_moe, fuse_sigmoid_gate
from .family import Family
from .frozen import Run
from .head import NEXT_TOKEN_PREFIXES
from .layers import expect, fuse_swiglu, norm_of
from .llama import attention_layer


def _fuse_layer(kernels: Kernels, layer: nn.Module) -> Run:
    attn = expect(layer.self_attn, glm4_moe.Attention)
    norms = (norm_of(attn.q_norm), norm_of(attn.k_norm)) if attn.use_qk_norm else None
    config = expect(layer.mlp, glm4_moe.MLP, glm4_moe.MoE).config  # attention keeps none
    return attention_layer(kernels, layer, config.head_dim, norms)


GLM4_MOE = Family(
    text_model=lambda model: model,
    head_layer=lambda args: glm4_moe.DecoderLayer(args, args.num_hidden_layers),
    fusers={
        glm4_moe.DecoderLayer: _fuse_layer,
        glm4_moe.MLP: fuse_swiglu,
        glm4_moe.MoE: fuse_grouped_moe,
        glm4_moe.MoEGate: fuse_sigmoid_gate,
    },
    stored_prefixes=NEXT_TOKEN_PREFIXES,
)
