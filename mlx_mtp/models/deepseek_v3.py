"""DeepSeek-V3 and GLM-4.7-Flash: latent attention, and a next-token layer for a head."""

from typing import Any

import mlx.core as mx
import mlx.nn as nn
from mlx_lm.models import deepseek_v3, glm4_moe_lite
from mlx_lm.models.base import create_causal_mask
from mlx_lm.models.cache import KVCache

from ..kernels.operands import TailCache, next_position
from .experts import GroupedMoe
from .family import Family
from .head import NEXT_TOKEN_PREFIXES

MAX_LATENT_TOKENS = 16


class LatentAttention(nn.Module):
    """For more than one token, mlx-lm expands the whole cache into each head's keys and values.

    That suits a prompt. A verify pass projects its few queries into the latent space instead.
    """

    def __call__(self, x: mx.array, mask: Any = None, cache: Any = None) -> mx.array:
        batch, length, _ = x.shape
        position = next_position(cache)
        if isinstance(mask, str):
            mask = create_causal_mask(length, position)
        if self.training or length > MAX_LATENT_TOKENS or type(cache) not in (KVCache, TailCache):
            return super().__call__(x, mask, cache)

        latent, keys = mx.split(self.kv_a_proj_with_mqa(x)[:, None], [self.kv_lora_rank], axis=-1)
        held = [cache.prefix.keys_and_values()] if type(cache) is TailCache else []
        held.append(cache.update_and_fetch(self.kv_a_layernorm(latent), self.rope(keys, position)))

        plain, turned = self._queries(x, position)
        scores = mx.concatenate([plain @ _t(c) + turned @ _t(k) for c, k in held], axis=-1)
        scores = scores.reshape(batch, self.num_heads, length, -1)
        if mask is not None:
            scores = mx.where(mask, scores, mx.finfo(scores.dtype).min)
        shares = mx.softmax(scores, axis=-1, precise=True).flatten(1, 2)[:, None]
        out = shares[..., -cache.offset :] @ held[-1][0]
        if len(held) > 1:
            out += shares[..., : -cache.offset] @ held[0][0]
        out = self.unembed_out(out.reshape(batch, self.num_heads, length, -1))
        return self.o_proj(out.swapaxes(1, 2).flatten(2))

    def _queries(self, x: mx.array, position: int) -> list[mx.array]:
        """The latent part and the rope part. Heads join the token axis, as they share a cache."""
        if self.q_lora_rank is None:
            queries = self.q_proj(x)
        else:
            queries = self.q_b_proj(self.q_a_layernorm(self.q_a_proj(x)))
        queries = mx.unflatten(queries * self.scale, -1, (self.num_heads, -1)).swapaxes(1, 2)
        plain, turned = mx.split(queries, [self.qk_nope_head_dim], axis=-1)
        return [
            q.flatten(1, 2)[:, None] for q in (self.embed_q(plain), self.rope(turned, position))
        ]


def _t(x: mx.array) -> mx.array:
    return x.swapaxes(-1, -2)


class DeepseekV3Attention(LatentAttention, deepseek_v3.DeepseekV3Attention): ...


class Glm4MoeLiteAttention(LatentAttention, glm4_moe_lite.Glm4MoeLiteAttention): ...


class DeepseekV3MoE(GroupedMoe, deepseek_v3.DeepseekV3MoE): ...


class Glm4MoeLiteMoE(GroupedMoe, glm4_moe_lite.Glm4MoeLiteMoE): ...


DEEPSEEK_V3 = Family(
    text_model=lambda model: model,
    head_layer=lambda args: deepseek_v3.DeepseekV3DecoderLayer(args, args.num_hidden_layers),
    subclasses={
        deepseek_v3.DeepseekV3Attention: DeepseekV3Attention,
        deepseek_v3.DeepseekV3MoE: DeepseekV3MoE,
    },
    stored_prefixes=NEXT_TOKEN_PREFIXES,
)
GLM4_MOE_LITE = Family(
    text_model=lambda model: model,
    head_layer=lambda args: glm4_moe_lite.Glm4MoeLiteDecoderLayer(args, args.num_hidden_layers),
    subclasses={
        glm4_moe_lite.Glm4MoeLiteAttention: Glm4MoeLiteAttention,
        glm4_moe_lite.Glm4MoeLiteMoE: Glm4MoeLiteMoE,
    },
    stored_prefixes=NEXT_TOKEN_PREFIXES,
)
