"""Llama, and the models that mlx-lm runs as Llama."""

from typing import Any

import mlx.core as mx
from mlx_lm.models import llama

from .family import Family
from .layers import SWIGLU_LAYERS, add_feed_forward, add_projection, norm_of, project, weights_of


class TransformerBlock(llama.TransformerBlock):
    def __call__(self, x: mx.array, mask: Any = None, cache: Any = None) -> mx.array:
        if self.training:
            return super().__call__(x, mask, cache)
        kernels, attn, mlp = self.kernels, self["self_attn"], self["mlp"]
        layers = attn["q_proj"], attn["k_proj"], attn["v_proj"], attn["o_proj"]
        first, second = self["input_layernorm"], self["post_attention_layernorm"]
        settings = cache, attn.head_dim, attn["rope"], attn.scale, mask
        if weights := weights_of(*layers, *SWIGLU_LAYERS(mlp)):
            return kernels.decoder_layer(x, (norm_of(first), norm_of(second)), weights, *settings)
        qkv = project(kernels, x, first, layers[:3])
        x = add_projection(kernels, x, layers[3], kernels.attention(*qkv, *settings))
        return add_feed_forward(kernels, x, second, mlp)


LLAMA = Family(
    text_model=lambda model: model,
    head_layer=llama.TransformerBlock,
    subclasses={llama.TransformerBlock: TransformerBlock},
    packs=True,
)
