"""DeepSeek-V3, GLM-4.7-Flash and GLM-5: latent attention, and a next-token layer for a head."""

from collections.abc import Callable
from typing import Any

import mlx.core as mx
import mlx.nn as nn
from mlx_lm.models import deepseek_v3, deepseek_v32, glm4_moe_lite
from mlx_lm.models.base import create_causal_mask
from mlx_lm.models.cache import CacheList

from ..kernels import Kernels, PackedCache, Placement
from ..kernels.operands import TailCache, next_position, stock_mask
from .experts import finisher, fuse_grouped_moe, fuse_sigmoid_gate
from .family import Family
from .frozen import Run, Unfusable, is_fused
from .head import NEXT_TOKEN_PREFIXES
from .layers import expect, fuse_swiglu, projections

# For more than one token, mlx-lm expands the whole cache into each head's keys and values. That
# suits a prompt. Up to this many tokens, we project the queries into the latent space instead.
MAX_LATENT_TOKENS = 16


def _fuse_attention(kernels: Kernels, attn: nn.Module) -> Run:
    """As in mlx-lm, the cache's keys are the latents, and its values are the keys' rotated part.

    GLM-5's indexer has keys of its own, by which it picks the tokens that each query sees.
    """
    low_rank, indexer = attn.q_lora_rank is not None, getattr(attn, "indexer", None)
    first = attn.q_a_proj if low_rank else attn.q_proj
    project = projections(kernels, None, first, attn.kv_a_proj_with_mqa)
    if indexer is not None:
        expect(indexer, deepseek_v32.Indexer)

    def attend(parts: Any, cache: Any, placement: Placement, mask: Any) -> mx.array:
        """For one request. The parts are `[batch, tokens, heads, size]`."""
        queries, turned, latents, keys, *index = (part.swapaxes(1, 2) for part in parts)
        position = next_position(cache[0] if type(cache) is CacheList else cache)
        rope = placement.rope(attn.rope)
        turned, keys = (rope(part, offset=position) for part in (turned, keys))
        if indexer is not None:
            rope = placement.rope(indexer.rope)
            index[:2] = (rope(part, offset=position) for part in index[:2])
        if isinstance(mask, str):
            mask = create_causal_mask(queries.shape[2], position)
        latents, keys, *index_keys = _append(cache, latents, keys, *index[1:2])
        chosen, mask = None, stock_mask(mask, keys)
        if indexer is not None and keys.shape[2] > indexer.index_topk:
            chosen = _choose(indexer, index[0], index_keys[0], index[2], mask)
        out = _attend(kernels, attn, queries, turned, latents, keys, mask, chosen)
        return out.swapaxes(1, 2).flatten(2)

    def heads(x: mx.array, mask: Any, cache: Any) -> mx.array:
        queries, compressed = project(x)
        narrow = attn.q_a_layernorm(queries) if low_rank else None
        queries = _heads(attn.q_b_proj(narrow) if low_rank else queries, attn.num_heads)
        latents, keys = mx.split(_heads(compressed, 1), [attn.kv_lora_rank], axis=-1)
        parts: Any = mx.split(queries, [attn.qk_nope_head_dim], axis=-1)
        parts += attn.kv_a_layernorm(latents), keys
        if indexer is not None:
            count = indexer.n_heads
            parts += _heads(indexer.wq_b(narrow), count), _heads(indexer.k_norm(indexer.wk(x)), 1)
            parts.append(_heads(indexer.weights_proj(x), count))
        if type(cache) is not PackedCache:
            return attend(parts, cache, Placement(), mask)
        placements = cache.placements or [Placement()] * len(cache.lengths)
        requests = zip(cache.split(*parts), placements, mask, strict=True)
        outputs = [attend(own[:-1], own[-1], *rest) for own, *rest in requests]
        return mx.concatenate(outputs, axis=1)

    attn.before_projection = heads
    return lambda x, mask=None, cache=None: attn.o_proj(heads(x, mask, cache))


def _heads(x: mx.array, count: int) -> mx.array:
    return mx.unflatten(x, -1, (count, -1))


def _append(cache: Any, latents: mx.array, *keys: mx.array) -> list[mx.array]:
    """Each of these for the whole text. `keys` are attention's, then any of the indexer's."""
    if cache is None:
        return [latents, *keys]
    if type(cache) is CacheList:
        held = cache[0].update_and_fetch(latents, keys[0])
        index_keys, _ = cache[1].update_and_fetch(keys[1], keys[1])
        # Nothing reads the indexer's cache in a short text, and its graph would grow for ever.
        cache[0].keys = mx.depends(cache[0].keys, [cache[1].keys, cache[1].values])
        return [*held, index_keys]
    # A head has a single cache, whose values hold all of `keys` side by side.
    held = cache.update_and_fetch(latents, mx.concatenate(list(keys), axis=-1))
    if type(held[0]) is not mx.array:
        raise NotImplementedError("latent attention takes no quantised cache")
    if type(cache) is TailCache:
        pairs = zip(cache.prefix.keys_and_values(), held, strict=True)
        held = [mx.concatenate(list(pair), axis=2) for pair in pairs]
    return [held[0], *mx.split(held[1], [keys[0].shape[-1]][: len(keys) - 1], axis=-1)]


def _choose(
    indexer: nn.Module, queries: mx.array, keys: mx.array, weights: mx.array, mask: Any
) -> mx.array:
    """`[batch, 1, tokens, top k]`: the places in the text that score best for each token."""
    weights = weights * (indexer.n_heads**-0.5 * indexer.softmax_scale)
    scores: Any = mx.maximum(queries @ keys.swapaxes(-1, -2), 0) * weights
    # MLX's own sum over this axis can go wrong for a long prompt, so mlx-lm avoids it too.
    few = queries.shape[2] <= MAX_LATENT_TOKENS
    scores = scores.sum(1, keepdims=True) if few else sum(mx.split(scores, indexer.n_heads, 1))
    if mask is not None:
        scores = mx.where(mask, scores, -mx.inf)
    top = -indexer.index_topk
    return mx.stop_gradient(mx.argpartition(scores, top, axis=-1)[..., top:])


def _attend(
    kernels: Kernels,
    attn: nn.Module,
    queries: mx.array,
    turned: mx.array,
    latents: mx.array,
    keys: mx.array,
    mask: mx.array | None,
    chosen: mx.array | None,
) -> mx.array:
    """The scores of the rotated parts, `turned` and `keys`, go to `attend` as a mask to add."""
    batch, heads, length, _ = queries.shape
    few = length <= MAX_LATENT_TOKENS
    bias = (turned * attn.scale) @ keys.swapaxes(-1, -2)
    lowest = mx.array(mx.finfo(bias.dtype).min, bias.dtype)
    if chosen is not None and not few:
        unseen = mx.zeros((batch, 1, length, keys.shape[2]), mx.bool_)
        bias = mx.where(mx.put_along_axis(unseen, chosen, mx.array(True), axis=-1), bias, lowest)
    if mask is not None:
        bias = mx.where(mask, bias, lowest)
    if not few:
        expanded = attn.embed_q(latents, transpose=False), attn.unembed_out(latents)
        return kernels.attend(queries, *expanded, None, attn.scale, bias)
    queries = attn.embed_q(queries)
    if chosen is None:  # all heads share the latents, so they go as the tokens of one head
        queries, bias = (x.reshape(batch, 1, heads * length, -1) for x in (queries, bias))
        out = kernels.attend(queries, latents, latents, None, attn.scale, bias)
        return attn.unembed_out(out.reshape(batch, heads, length, -1))
    # Each token has latents of its own, so tokens go as heads, and heads as tokens.
    latents = latents[mx.arange(batch)[:, None, None], 0, chosen[:, 0]]
    bias = mx.take_along_axis(bias, chosen, axis=-1).swapaxes(1, 2)
    out = kernels.attend(queries.swapaxes(1, 2), latents, latents, None, attn.scale, bias)
    return attn.unembed_out(out.swapaxes(1, 2))


def _fuse_layer(kernels: Kernels, layer: nn.Module) -> Run:
    if not is_fused(layer.self_attn):
        raise Unfusable
    heads, norm = layer.self_attn.before_projection, layer.input_layernorm
    rest = finisher(kernels, layer, layer.self_attn.o_proj)
    return lambda x, mask=None, cache=None: rest(x, heads(norm(x), mask, cache))


def _family(layer: Callable[..., nn.Module], attention: type, mlp: type, moe: type) -> Family:
    fusers: Any = {
        layer: _fuse_layer,
        attention: _fuse_attention,
        mlp: fuse_swiglu,
        moe: fuse_grouped_moe,
        **{each.MoEGate: fuse_sigmoid_gate for each in (deepseek_v3, deepseek_v32, glm4_moe_lite)},
    }
    return Family(
        text_model=lambda model: model,
        head_layer=lambda args: layer(args, args.num_hidden_layers),
        fusers=fusers,
        stored_prefixes=NEXT_TOKEN_PREFIXES,
    )


DEEPSEEK_V3 = _family(
    deepseek_v3.DeepseekV3DecoderLayer,
    deepseek_v3.DeepseekV3Attention,
    deepseek_v3.DeepseekV3MLP,
    deepseek_v3.DeepseekV3MoE,
)
GLM4_MOE_LITE = _family(
    glm4_moe_lite.Glm4MoeLiteDecoderLayer,
    glm4_moe_lite.Glm4MoeLiteAttention,
    glm4_moe_lite.Glm4MoeLiteMLP,
    glm4_moe_lite.Glm4MoeLiteMoE,
)
GLM_MOE_DSA = _family(
    deepseek_v32.DeepseekV32DecoderLayer,
    deepseek_v32.DeepseekV32Attention,
    deepseek_v32.DeepseekV32MLP,
    deepseek_v32.DeepseekV32MoE,
)
