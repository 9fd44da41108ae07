"""Nemotron-H: each block is Mamba-2, attention without positions, an MLP or experts."""

from copy import copy
from typing import Any

import mlx.core as mx
import mlx.nn as nn
from mlx_lm.models import nemotron_h

from ..kernels import Kernels, PackedCache
from .experts import fuse_sigmoid_gate
from .family import Family
from .frozen import Run
from .layers import add_projection, expect, projections


def _fuse_block(kernels: Kernels, block: nn.Module) -> Run:
    fuse = {"*": _fuse_attention, "M": _fuse_mamba}.get(block.block_type)
    return fuse(kernels, block) if fuse else block


def _fuse_attention(kernels: Kernels, block: nn.Module) -> Run:
    attn = expect(block.mixer, nemotron_h.NemotronHAttention)
    qkv = projections(kernels, block.norm, attn.q_proj, attn.k_proj, attn.v_proj)
    add_output = add_projection(kernels, attn.o_proj)

    def run(x: mx.array, mask: Any = None, cache: Any = None) -> mx.array:
        queries, keys, values = qkv(x)
        settings = cache, attn.head_dim, _no_rope, attn.scale, mask
        return add_output(x, kernels.attention(queries, keys, values, *settings))

    return run


def _fuse_mamba(kernels: Kernels, block: nn.Module) -> Run:
    """When packed, the projections serve all requests, and the convolution and scan each alone."""
    mixer = expect(block.mixer, nemotron_h.NemotronHMamba2Mixer)
    width, states = mixer.intermediate_size, mixer.n_groups * mixer.ssm_state_size
    project = projections(kernels, block.norm, mixer.in_proj)
    add_output = add_projection(kernels, mixer.out_proj)

    def run(x: mx.array, mask: Any = None, cache: Any = None) -> mx.array:
        if type(cache) is not PackedCache:
            return block(x, mask, cache)
        gate, inputs, steps = mx.split(project(x)[0], [width, width + mixer.conv_dim], axis=-1)
        outputs = []
        for own_inputs, own_steps, own in cache.split(inputs, steps):
            parts = mx.split(mixer._conv(own_inputs, own, None), [width, width + states], axis=-1)
            outputs.append(mixer._ssm(*parts, own_steps, own, None))
        return add_output(x, mixer.norm(mx.concatenate(outputs, axis=1), gate))

    return run


class HeadLayer(nn.Module):
    """Two blocks, which together make what other families call a layer."""

    def __init__(self, args: nemotron_h.ModelArgs) -> None:
        super().__init__()
        kind = "E" if "E" in args.hybrid_override_pattern else "-"
        self.attention = nemotron_h.NemotronHBlock(args, "*")
        self.feed_forward = nemotron_h.NemotronHBlock(args, kind)

    def __call__(self, x: mx.array, mask: Any = None, cache: Any = None) -> mx.array:
        return self.feed_forward(self.attention(x, mask, cache))


def _no_rope(x: mx.array, offset: Any = 0) -> mx.array:
    return x


class _TextModel(nn.Module):
    """A view of the model, under the names that the other families use."""

    def __init__(self, model: nn.Module) -> None:
        super().__init__()
        self.model, self.lm_head, self.args = copy(model.backbone), model.lm_head, copy(model.args)
        self.model.embed_tokens, self.model.norm = self.model.embeddings, self.model.norm_f
        self.args.rms_norm_eps = model.args.layer_norm_epsilon

    def __call__(self, tokens: mx.array) -> mx.array:
        return self.lm_head(self.model(tokens))


NEMOTRON_H = Family(
    text_model=_TextModel,
    head_layer=HeadLayer,
    fusers={nemotron_h.NemotronHBlock: _fuse_block, nemotron_h.MoEGate: fuse_sigmoid_gate},
    stored_prefixes={
        "pre_fc_norm_embedding.": "layers.0.enorm.",
        "pre_fc_norm_hidden.": "layers.0.hnorm.",
        "fc.": "layers.0.eh_proj.",
        "layers.0.attention.": "layers.0.",
        "layers.0.feed_forward.": "layers.1.",
        "norm.": "layers.1.final_layernorm.",
    },
    shares_rope=False,
)
