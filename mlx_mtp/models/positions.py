"""Gives mlx-lm's attention layers the RoPE and the sliding window that the config describes."""

import math
from functools import cache
from typing import Any

import mlx.core as mx
import mlx.nn as nn
from mlx_lm.models import internlm3
from mlx_lm.models.base import create_attention_mask
from mlx_lm.models.rope_utils import (
    DynamicNTKScalingRoPE,
    Llama3RoPE,
    SuScaledRoPE,
    YarnRoPE,
    initialize_rope,
)

from ..kernels import Kernels
from .config import Config, TextConfig
from .frozen import Fusers, Run


def set_positions(model: nn.Module, text: TextConfig) -> None:
    layers, window = getattr(model, "layers", ()), text.ignored_window
    types = text.read.get("layer_types")
    for index, layer in enumerate(layers):
        kind = types[index] if types and index < len(types) else None
        rope = text.rope.get(kind or "") or text.rope
        # One unscaled RoPE for all layers needs only its base, which mlx-lm has been given.
        plain = rope is text.rope and rope.get("rope_type") == "default"
        for module in layer.modules():
            if type(module.get("rope")) not in (nn.RoPE, Llama3RoPE, YarnRoPE, SuScaledRoPE):
                continue
            if type(module.rope) is nn.RoPE and text.rotary_dims:
                module.rope.dims = text.rotary_dims
            if text.native and "rope_theta" in rope and not plain:
                module.rope = _rope(module.rope, rope, text.read.get("max_position_embeddings", 0))
            if "rope_interleave" in text.defaults:
                module.rope.traditional = bool(text.read["rope_interleave"])
        if window and kind in (None, "sliding_attention"):
            _slide(model, layer, window)


def _rope(stock: nn.Module, rope: Config, size: int) -> nn.Module:
    """Many families ignore `rope_scaling`, and mlx-lm's YaRN ignores some of its keys."""
    kind = rope["rope_type"]
    dims = stock.dim if type(stock) is SuScaledRoPE else stock.dims
    interleaved = getattr(stock, "traditional", False)
    if kind not in ("yarn", "longrope"):
        return initialize_rope(dims, rope["rope_theta"], interleaved, rope | {"type": kind}, size)
    original = rope["original_max_position_embeddings"]
    factor = rope.get("factor") or size / original
    if kind == "yarn":
        return _yarn(dims, interleaved, rope, factor)
    # As in vLLM and llama.cpp, the model's whole context chooses the factors once. transformers
    # changes them in mid-text, which no KV cache survives.
    factors = rope["long_factor" if size > original else "short_factor"]
    scale = rope.get("attention_factor") or rope.get("long_mscale")
    longest = int(factor * original)
    return SuScaledRoPE(dims, rope["rope_theta"], longest, original, factors, factors, scale, scale)


def _yarn(dims: int, interleaved: bool, rope: Config, factor: float) -> YarnRoPE:
    base, original = rope["rope_theta"], rope["original_max_position_embeddings"]

    def pair_that_turns(times: float) -> float:
        return dims * math.log(original / (2 * math.pi * times)) / (2 * math.log(base))

    def gain(weight: float) -> float:
        return 1 + 0.1 * weight * math.log(max(factor, 1))

    low = pair_that_turns(rope.get("beta_fast") or 32)
    high = pair_that_turns(rope.get("beta_slow") or 1)
    if rope.get("truncate", True):
        low, high = math.floor(low), math.ceil(high)
    low, high = max(low, 0), min(high, dims - 1)
    pairs = mx.arange(dims // 2, dtype=mx.float32)
    stretched = mx.clip((pairs - low) / (high - low or 0.001), 0, 1)
    module = YarnRoPE(dims, interleaved)
    module._freqs = base ** (2 * pairs / dims) / (1 - stretched + stretched / factor)
    both = rope.get("mscale") and rope.get("mscale_all_dim")
    implied = gain(rope["mscale"]) / gain(rope["mscale_all_dim"]) if both else gain(1)
    module.mscale = rope.get("attention_factor") or implied
    return module


def _slide(model: nn.Module, layer: nn.Module, window: int) -> None:
    if hasattr(layer, "use_sliding"):  # Llama's layers can slide by themselves
        decoder = model.get("language_model", model).model
        layer.use_sliding, decoder.swa_idx, decoder.sliding_window = True, 0, window
    else:
        attention: type = type(layer.self_attn)
        layer.self_attn.__class__ = _windowed(attention, window)


@cache
def _windowed(attention: type, window: int) -> type:
    class WindowedAttention(attention):
        def __call__(self, x: mx.array, mask: Any = None, cache: Any = None) -> mx.array:
            return super().__call__(x, create_attention_mask(x, cache, window, True), cache)

    return WindowedAttention


def _token_by_token(_: Kernels, rope: nn.Module) -> Run:
    """Past its limit, dynamic NTK scaling takes one base for a whole pass, from where that lies.

    Here each token gets the base that it gets alone, so the text is the same in any passes.
    """

    def run(x: mx.array, offset: Any = 0) -> mx.array:
        heads, tokens = x.shape[1], x.shape[-2]
        # InternLM's limit comes sooner, since its code counts the heads in place of the tokens.
        if type(offset) is not int or offset + tokens + heads <= rope.max_position_embeddings:
            return rope(x, offset)
        parts = enumerate(mx.split(x, tokens, axis=-2), offset)
        return mx.concatenate([rope(part, position) for position, part in parts], axis=-2)

    return run


DYNAMIC_ROPES: Fusers = dict.fromkeys(
    (DynamicNTKScalingRoPE, internlm3.DynamicNTKScalingRoPE), _token_by_token
)
