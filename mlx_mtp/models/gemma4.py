"""Gemma 4: sliding and full attention, capped logits, and an assistant in place of a head."""

from copy import copy
from typing import Any

import mlx.core as mx
import mlx.nn as nn
from mlx_lm.models import gemma4_text

from ..kernels import Kernels, Norm, PackedCache, Rope, Weight
from .family import Family
from .frozen import Run, Unfusable, is_fused, stock_type
from .layers import norm_of, projections, weights_of

_LATER_NORMS = "post_attention_layernorm", "pre_feedforward_layernorm", "post_feedforward_layernorm"


def _fuse_attention(kernels: Kernels, attn: nn.Module) -> Run:
    """A layer without a cache attends over `shared_kv`, which an earlier layer has returned.

    In a packed pass that is a `PackedCache` of each request's keys and values, and `offset` has
    their positions.
    """
    names = ("q_proj", "k_proj", "v_proj")[: (2 if attn.use_k_eq_v else 3) if attn.has_kv else 1]
    project = projections(kernels, None, *(getattr(attn, name) for name in names))
    norms = (norm_of(attn.q_norm), norm_of(attn.k_norm)) if attn.has_kv else None

    def attend(heads: Any, rope: Rope, cache: Any, kv: Any, offset: Any, mask: Any) -> Any:
        """For one request: the output, all keys and values, and the position of the first query.

        `heads` has the queries, then any keys and values. The keys may serve as the values.
        """
        if kv is None and norms:
            # A copy, since the cache of one of mlx-lm's batches advances its array in place.
            offset = 0 if cache is None else copy(cache.offset)
            queries, keys = kernels.norm_rope(heads[0], heads[1], norms, rope, offset)
            kv = keys, attn.v_norm(heads[-1]).swapaxes(1, 2)
            kv = kv if cache is None else cache.update_and_fetch(*kv)
        else:
            queries = rope(attn.q_norm(heads[0]).swapaxes(1, 2), offset=offset)
        out = kernels.attend(queries, kv[0], kv[1], cache, attn.scale, mask)
        return out.swapaxes(1, 2).flatten(2), kv, offset

    def run(
        x: mx.array, mask: Any = None, cache: Any = None, shared_kv: Any = None, offset: Any = None
    ) -> tuple[mx.array, Any, Any]:
        heads = [mx.unflatten(y, -1, (-1, attn.head_dim)) for y in project(x)]
        packed = cache if shared_kv is None else shared_kv
        if type(packed) is not PackedCache:
            out, shared_kv, offset = attend(heads, attn.rope, cache, shared_kv, offset, mask)
            return attn.o_proj(out), shared_kv, offset
        absent = [None] * len(packed.lengths)
        caches, shared = (absent if each is None else each.caches for each in (cache, shared_kv))
        columns = packed.split(*heads), packed.ropes(attn.rope), caches, shared, offset or absent
        results = [attend(own[:-1], *rest) for own, *rest in zip(*columns, mask, strict=True)]
        outputs, fetched, offsets = zip(*results, strict=True)
        out = attn.o_proj(mx.concatenate(list(outputs), axis=1))
        return out, PackedCache(fetched, packed.lengths, packed.placements), offsets

    return run


def _fuse_layer(kernels: Kernels, layer: nn.Module) -> Run:
    """After its attention, a layer with experts or with inputs of its own is left to mlx-lm."""
    if not is_fused(layer.self_attn):
        raise Unfusable
    mlp, scalar = layer.mlp, layer.layer_scalar
    dense = stock_type(mlp) is gemma4_text.MLP and not layer.enable_moe and scalar is not None
    if not (dense and (weights := weights_of(mlp.gate_proj, mlp.up_proj, mlp.down_proj))):
        return layer
    norms = [norm_of(getattr(layer, name)) for name in _LATER_NORMS]

    def run(
        x: mx.array,
        mask: Any = None,
        cache: Any = None,
        per_layer_input: mx.array | None = None,
        shared_kv: Any = None,
        offset: Any = None,
    ) -> tuple[mx.array, Any, Any]:
        if per_layer_input is not None:
            return layer(x, mask, cache, per_layer_input, shared_kv, offset)
        out, kv, offset = layer.self_attn(layer.input_layernorm(x), mask, cache, shared_kv, offset)
        return kernels.compiled(_finish, x, out, norms, scalar, *weights), kv, offset

    return run


def _finish(
    kernels: Kernels,
    x: mx.array,
    attended: mx.array,
    norms: list[Norm],
    scalar: mx.array,
    *mlp: Weight,
) -> mx.array:
    """A layer after its attention."""
    x, normed = kernels.add_norm(x, kernels.rms_norm(attended, norms[0]), norms[1])
    y = kernels.matmul(gemma4_text.geglu(*kernels.linear(normed, mlp[:2])), mlp[2])
    return (x + kernels.rms_norm(y, norms[2])) * scalar


GEMMA4 = Family(
    text_model=lambda model: model.get("language_model", model),
    head_layer=None,
    fusers={gemma4_text.Attention: _fuse_attention, gemma4_text.DecoderLayer: _fuse_layer},
    windows=True,
)
