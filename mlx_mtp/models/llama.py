"""Llama, and the models that mlx-lm runs as Llama."""

from typing import Any

import mlx.core as mx
from mlx_lm.models import llama

from .family import Family
from .layers import add_feed_forward, add_projection, norm_of, project, weight_of


class TransformerBlock(llama.TransformerBlock):
    def __call__(self, x: mx.array, mask: Any = None, cache: Any = None) -> mx.array:
        if self.training:
            return super().__call__(x, mask, cache)
        kernels, attn = self.kernels, self["self_attn"]
        layers = attn["q_proj"], attn["k_proj"], attn["v_proj"]
        norm, out = self["input_layernorm"], attn["o_proj"]
        settings = cache, attn.head_dim, attn["rope"], attn.scale, mask
        if all(weights := [weight_of(layer) for layer in (*layers, out)]):
            x = kernels.add_attention(x, norm_of(norm), weights, *settings)
        else:
            qkv = project(kernels, x, norm, layers)
            x = add_projection(kernels, x, out, kernels.attention(*qkv, *settings))
        return add_feed_forward(kernels, x, self["post_attention_layernorm"], self["mlp"])


LLAMA = Family(
    text_model=lambda model: model,
    head_layer=llama.TransformerBlock,
    subclasses={llama.TransformerBlock: TransformerBlock},
    packs=True,
)
