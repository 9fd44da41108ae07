"""Llama, and the models that mlx-lm runs as Llama."""

from collections.abc import Callable
from operator import itemgetter
from typing import Any

import mlx.core as mx
import mlx.nn as nn
from mlx_lm.models import llama
from mlx_lm.models.base import create_attention_mask

from ..kernels import DecoderLayer, DecoderLayers
from .family import Family
from .layers import SWIGLU_LAYERS, add_feed_forward, add_projection, norm_of, project, weights_of

ATTENTION_LAYERS = itemgetter("q_proj", "k_proj", "v_proj", "o_proj")


class TransformerBlock(llama.TransformerBlock):
    def __call__(self, x: mx.array, mask: Any = None, cache: Any = None) -> mx.array:
        if self.training:
            return super().__call__(x, mask, cache)
        kernels, attn = self.kernels, self["self_attn"]
        if layer := _operand(self):
            return kernels.decoder_layers(x, DecoderLayers([layer]), [cache], mask)
        *projections, output = ATTENTION_LAYERS(attn)
        qkv = project(kernels, x, self["input_layernorm"], projections)
        out = kernels.attention(*qkv, cache, attn.head_dim, attn["rope"], attn.scale, mask)
        x = add_projection(kernels, x, output, out)
        return add_feed_forward(kernels, x, self["post_attention_layernorm"], self["mlp"])


def _operand(block: nn.Module) -> DecoderLayer | None:
    attn = block["self_attn"]
    if not (weights := weights_of(*ATTENTION_LAYERS(attn), *SWIGLU_LAYERS(block["mlp"]))):
        return None
    norms = norm_of(block["input_layernorm"]), norm_of(block["post_attention_layernorm"])
    return DecoderLayer(norms, weights, attn.head_dim, attn["rope"], attn.scale)


def _prepared(decoder: nn.Module) -> Callable[..., mx.array]:
    """Collecting each layer's weights anew would be a fifth of a small model's pass."""
    blocks = decoder.layers
    if any(type(b) is not TransformerBlock or b.training or b.use_sliding for b in blocks):
        return decoder
    layers = DecoderLayers(filter(None, map(_operand, blocks)))
    if len(layers) < len(blocks):
        return decoder

    def run(tokens: mx.array, cache: list[Any]) -> mx.array:
        x = decoder["embed_tokens"](tokens)
        mask = create_attention_mask(x, cache[0])
        return decoder["norm"](blocks[0].kernels.decoder_layers(x, layers, cache, mask))

    return run


LLAMA = Family(
    text_model=lambda model: model,
    head_layer=llama.TransformerBlock,
    subclasses={llama.TransformerBlock: TransformerBlock},
    packs=True,
    prepared=_prepared,
)
