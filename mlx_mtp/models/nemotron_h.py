"""Nemotron-H: each block is Mamba-2, attention without positions, an MLP or experts."""

from copy import copy
from typing import Any

import mlx.core as mx
import mlx.nn as nn
from mlx_lm.models import nemotron_h

from ..kernels import PackedCache
from .family import Family
from .layers import add_projection, project


class Backbone(nemotron_h.NemotronHModel):
    """Answers to the names that the other families' decoders have."""

    embed_tokens = property(lambda self: self["embeddings"])
    norm = property(lambda self: self["norm_f"])


class Block(nemotron_h.NemotronHBlock):
    def __call__(self, x: mx.array, mask: Any = None, cache: Any = None) -> mx.array:
        if self.block_type == "*" and not self.training:
            return self._attention(x, self["mixer"], mask, cache)
        if type(cache) is PackedCache:
            return self._packed_mamba(x, self["mixer"], cache)
        return super().__call__(x, mask, cache)

    def _attention(self, x: mx.array, attn: nn.Module, mask: Any, cache: Any) -> mx.array:
        kernels, layers = self.kernels, (attn["q_proj"], attn["k_proj"], attn["v_proj"])
        queries, keys, values = project(kernels, x, self["norm"], layers)
        settings = cache, attn.head_dim, _no_rope, attn.scale, mask
        out = kernels.attention(queries, keys, values, *settings)
        return add_projection(kernels, x, attn["o_proj"], out)

    def _packed_mamba(self, x: mx.array, mixer: nn.Module, cache: PackedCache) -> mx.array:
        """The projections serve all requests. The convolution and the scan run for each."""
        width, states = mixer.intermediate_size, mixer.n_groups * mixer.ssm_state_size
        [projected] = project(self.kernels, x, self["norm"], [mixer["in_proj"]])
        gate, inputs, steps = mx.split(projected, [width, width + mixer.conv_dim], axis=-1)
        outputs = []
        for own_inputs, own_steps, own in cache.split(inputs, steps):
            parts = mx.split(mixer._conv(own_inputs, own, None), [width, width + states], axis=-1)
            outputs.append(mixer._ssm(*parts, own_steps, own, None))
        out = mixer["norm"](mx.concatenate(outputs, axis=1), gate)
        return add_projection(self.kernels, x, mixer["out_proj"], out)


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


def _text_model(model: nn.Module) -> nn.Module:
    """A view of the model, under the names that the other families use."""
    text = nn.Module()
    text.model, text.lm_head, text.args = model.backbone, model.lm_head, copy(model.args)
    text.args.rms_norm_eps = model.args.layer_norm_epsilon
    return text


NEMOTRON_H = Family(
    text_model=_text_model,
    head_layer=HeadLayer,
    subclasses={nemotron_h.NemotronHModel: Backbone, nemotron_h.NemotronHBlock: Block},
    packs=True,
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
