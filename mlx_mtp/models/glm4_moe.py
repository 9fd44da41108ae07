"""GLM-4.5 and its successors. The head is a next-token layer, stored after the model's last."""

from typing import Any

import mlx.core as mx
from mlx_lm.models import glm4_moe

from .experts import GroupedMoe
from .family import Family
from .head import NEXT_TOKEN_PREFIXES
from .layers import add_feed_forward, add_projection, norm_of, project


class DecoderLayer(glm4_moe.DecoderLayer):
    def __call__(self, x: mx.array, mask: Any = None, cache: Any = None) -> mx.array:
        if self.training:
            return super().__call__(x, mask, cache)
        kernels, attn, size = self.kernels, self["self_attn"], self["mlp"].config.head_dim
        layers = attn["q_proj"], attn["k_proj"], attn["v_proj"]
        queries, keys, values = project(kernels, x, self["input_layernorm"], layers)
        norms = (norm_of(attn["q_norm"]), norm_of(attn["k_norm"])) if attn.use_qk_norm else None
        settings = cache, size, attn["rope"], attn.scale, mask, norms
        out = kernels.attention(queries, keys, values, *settings)
        x = add_projection(kernels, x, attn["o_proj"], out)
        return add_feed_forward(kernels, x, self["post_attention_layernorm"], self["mlp"])


class MoE(GroupedMoe, glm4_moe.MoE): ...


GLM4_MOE = Family(
    text_model=lambda model: model,
    head_layer=lambda args: glm4_moe.DecoderLayer(args, args.num_hidden_layers),
    subclasses={glm4_moe.DecoderLayer: DecoderLayer, glm4_moe.MoE: MoE},
    stored_prefixes=NEXT_TOKEN_PREFIXES,
)
