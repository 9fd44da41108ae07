"""Llama, and the models that mlx-lm runs as Llama."""

from itertools import groupby
from typing import Any

import mlx.core as mx
import mlx.nn as nn
from mlx_lm.models import llama
from mlx_lm.models.base import create_attention_mask

from ..kernels import DecoderLayer, DecoderLayers, Kernels, Norm
from .experts import finisher
from .family import Family
from .frozen import Run, Unfusable, is_fused
from .layers import (
    expect,
    fuse_swiglu,
    norm_of,
    projections,
    swiglu_layers,
    weights_of,
)


def attention_layer(
    kernels: Kernels, layer: nn.Module, head_size: int, norms: tuple[Norm, Norm] | None = None
) -> Run:
    """Attention, with `norms` for its queries and keys, and then any feed-forward block."""
    attn = layer.self_attn
    qkv = projections(kernels, layer.input_layernorm, attn.q_proj, attn.k_proj, attn.v_proj)
    rest = finisher(kernels, layer, attn.o_proj)
    settings = head_size, attn.rope, attn.scale

    def run(x: mx.array, mask: Any = None, cache: Any = None) -> mx.array:
        queries, keys, values = qkv(x)
        out = kernels.attention(queries, keys, values, cache, *settings, mask, norms)
        return rest(x, out)

    return run


def _operands(layer: nn.Module) -> DecoderLayer | None:
    """None unless all of its linear layers are plain products."""
    attn = expect(layer.self_attn, llama.Attention)
    linears = attn.q_proj, attn.k_proj, attn.v_proj, attn.o_proj, *swiglu_layers(layer.mlp)
    if not (weights := weights_of(*linears)):
        return None
    norms = norm_of(layer.input_layernorm), norm_of(layer.post_attention_layernorm)
    return DecoderLayer(norms, weights, attn.head_dim, attn.rope, attn.scale)


def _fuse_layer(kernels: Kernels, layer: nn.Module) -> Run:
    if not (operands := _operands(layer)):
        return attention_layer(kernels, layer, layer.self_attn.head_dim)
    joined = DecoderLayers([operands])
    return lambda x, mask=None, cache=None: kernels.decoder_layers(x, joined, [cache], mask)


def _fuse_decoder(kernels: Kernels, decoder: nn.Module) -> Run:
    """Neighbouring layers go to the kernels in one call, which a backend may join."""
    if decoder.swa_idx is not None:
        raise Unfusable
    layers, stages = decoder.layers, list[tuple[list[int], DecoderLayers]]()
    operands = [_operands(layer) if is_fused(layer) else None for layer in layers]
    for _, group in groupby(range(len(layers)), lambda index: bool(operands[index])):
        span = list(group)
        stages.append((span, DecoderLayers(filter(None, operands[span[0] : span[-1] + 1]))))

    def run(inputs: mx.array, cache: Any = None, input_embeddings: Any = None) -> mx.array:
        x = decoder.embed_tokens(inputs) if input_embeddings is None else input_embeddings
        cache = cache or [None] * len(layers)
        mask = create_attention_mask(x, cache[decoder.fa_idx])
        for span, joined in stages:
            if joined:
                x = kernels.decoder_layers(x, joined, cache[span[0] : span[-1] + 1], mask)
            else:
                for index in span:
                    x = layers[index](x, mask, cache=cache[index])
        return decoder.norm(x)

    return run


LLAMA = Family(
    text_model=lambda model: model,
    head_layer=llama.TransformerBlock,
    fusers={
        llama.LlamaModel: _fuse_decoder,
        llama.TransformerBlock: _fuse_layer,
        llama.MLP: fuse_swiglu,
    },
)
