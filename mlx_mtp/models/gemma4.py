"""Gemma 4: sliding and full attention, capped logits, and an assistant in place of a head."""

from copy import copy
from dataclasses import dataclass
from itertools import pairwise
from typing import Any, NamedTuple

import mlx.core as mx
import mlx.nn as nn
from mlx_lm.models import gemma4_text

from ..kernels import Kernels, Norm, PackedCache, Rope, Weight
from ..kernels.moe import geglu
from .experts import routed_layers
from .family import Family
from .frozen import Run, Unfusable, is_fused
from .layers import expect, norm_of, required, weights_of

_NORMS = "post_attention_layernorm", "pre_feedforward_layernorm", "post_feedforward_layernorm"
_MOE_NORMS = (
    "pre_feedforward_layernorm_2",
    "post_feedforward_layernorm_1",
    "post_feedforward_layernorm_2",
)


class _Moe(NamedTuple):
    """Experts beside the dense block, as in the 26B."""

    router_norm: Norm
    router: Weight
    top_k: int
    scales: mx.array  # of each expert's score
    norms: list[Norm]  # as in `_MOE_NORMS`
    experts: list[Weight]


class _Rest(NamedTuple):
    """A layer's parameters after its attention, besides the dense block's matrices."""

    norms: list[Norm]  # as in `_NORMS`
    scalar: mx.array
    moe: _Moe | None
    own_input: tuple[Weight, Weight, Norm] | None  # the small models give each layer one


@dataclass
class _Entrance:
    """A layer's first norm. The layer before computes it, in the launch that ends that layer."""

    norm: Norm
    following: "_Entrance | None" = None
    ready: tuple[mx.array, ...] | None = None  # an input, and its norm


def _heads(kernels: Kernels, x: mx.array, size: int, *weights: Weight) -> list[mx.array]:
    return [mx.unflatten(y, -1, (-1, size)) for y in kernels.linear(x, weights)]


def _fuse_attention(kernels: Kernels, attn: nn.Module) -> Run:
    """A layer without a cache attends over `shared_kv`, which an earlier layer has returned.

    In a packed pass that is a `PackedCache` of each request's keys and values, and `offset` has
    their positions.
    """
    names = ("q_proj", "k_proj", "v_proj")[: (2 if attn.use_k_eq_v else 3) if attn.has_kv else 1]
    linears, size = [getattr(attn, name) for name in names], attn.head_dim
    weights = weights_of(*linears)
    norms = (norm_of(attn.q_norm), norm_of(attn.k_norm)) if attn.has_kv else None
    if norms and expect(attn.v_norm, gemma4_text.RMSNormNoScale).eps != norms[1].eps:
        raise Unfusable

    def attend(heads: Any, rope: Rope, cache: Any, kv: Any, offset: Any, mask: Any) -> Any:
        """For one request: the output, all keys and values, and the position of the first query.

        `heads` has the queries, then any keys and values. The keys may serve as the values.
        """
        if kv is None and norms:
            # A copy, since the cache of one of mlx-lm's batches advances its array in place.
            offset = 0 if cache is None else copy(cache.offset)
            queries, *kv = kernels.norm_rope(heads[0], heads[1], norms, rope, offset, heads[-1])
            kv = kv if cache is None else cache.update_and_fetch(*kv)
        else:
            queries = rope(attn.q_norm(heads[0]).swapaxes(1, 2), offset=offset)
        out = kernels.attend(queries, kv[0], kv[1], cache, attn.scale, mask)
        return out.swapaxes(1, 2).flatten(2), kv, offset

    def before_projection(
        x: mx.array, mask: Any = None, cache: Any = None, shared_kv: Any = None, offset: Any = None
    ) -> tuple[mx.array, Any, Any]:
        if weights:
            heads = kernels.compiled(_heads, x, size, *weights)
        else:
            heads = [mx.unflatten(linear(x), -1, (-1, size)) for linear in linears]
        packed = cache if shared_kv is None else shared_kv
        if type(packed) is not PackedCache:
            return attend(heads, attn.rope, cache, shared_kv, offset, mask)
        absent = [None] * len(packed.lengths)
        caches, shared = (absent if each is None else each.caches for each in (cache, shared_kv))
        columns = packed.split(*heads), packed.ropes(attn.rope), caches, shared, offset or absent
        results = [attend(own[:-1], *rest) for own, *rest in zip(*columns, mask, strict=True)]
        outputs, fetched, offsets = zip(*results, strict=True)
        out = mx.concatenate(list(outputs), axis=1)
        return out, PackedCache(fetched, packed.lengths, packed.placements), offsets

    def run(*args: Any, **kwargs: Any) -> tuple[mx.array, Any, Any]:
        out, kv, offset = before_projection(*args, **kwargs)
        return attn.o_proj(out), kv, offset

    attn.before_projection = before_projection
    return run


def _operands(layer: nn.Module) -> tuple[Any, ...]:
    """What `_finish` takes from a layer."""
    mlp, moe, own_input = expect(layer.mlp, gemma4_text.MLP), None, None
    if layer.enable_moe:
        router = expect(layer.router, gemma4_text.Router)
        experts = expect(layer.experts, gemma4_text.Experts).switch_glu
        logits, *routed = required(router.proj, *routed_layers(experts, gemma4_text.GeGLU))
        choice = logits, router.config.top_k_experts, router.per_expert_scale
        norms = [norm_of(layer[name]) for name in _MOE_NORMS]
        moe = _Moe(Norm(router.scale, router.eps), *choice, norms, routed)
    if layer.per_layer_input_gate is not None:
        gate, projection = required(layer.per_layer_input_gate, layer.per_layer_projection)
        own_input = gate, projection, norm_of(layer.post_per_layer_input_norm)
    rest = _Rest([norm_of(layer[name]) for name in _NORMS], layer.layer_scalar, moe, own_input)
    return rest, *required(layer.self_attn.o_proj, mlp.gate_proj, mlp.up_proj, mlp.down_proj)


def _fuse_layer(kernels: Kernels, layer: nn.Module) -> Run:
    if not is_fused(layer.self_attn):
        raise Unfusable
    try:
        operands, entrance = _operands(layer), _Entrance(norm_of(layer.input_layernorm))
    except Unfusable:
        return layer
    layer.entrance, attend = entrance, layer.self_attn.before_projection

    def run(
        x: mx.array,
        mask: Any = None,
        cache: Any = None,
        per_layer_input: mx.array | None = None,
        shared_kv: Any = None,
        offset: Any = None,
    ) -> tuple[mx.array, Any, Any]:
        ready, entrance.ready, following = entrance.ready, None, entrance.following
        normed = ready[1] if ready and ready[0] is x else kernels.rms_norm(x, entrance.norm)
        out, kv, offset = attend(normed, mask, cache, shared_kv, offset)
        norm = (following or entrance).norm
        x, normed = kernels.compiled(_finish, x, out, per_layer_input, norm, *operands)
        if following:
            following.ready = x, normed
        return x, kv, offset

    return run


def _fuse_decoder(_: Kernels, decoder: nn.Module) -> Run:
    for pair in pairwise(decoder.layers):
        if all(is_fused(layer) and hasattr(layer, "entrance") for layer in pair):
            pair[0].entrance.following = pair[1].entrance
    return decoder


def _finish(
    kernels: Kernels,
    x: mx.array,
    out: mx.array,
    own_input: mx.array | None,
    next_norm: Norm,
    rest: _Rest,
    projection: Weight,
    *mlp: Weight,
) -> list[mx.array]:
    """A layer from its output projection on. Returns its output, and the `next_norm` of that."""
    attended_norm, mlp_norm, y_norm = rest.norms
    x, normed = kernels.add_norm(x, kernels.matmul(out, projection), mlp_norm, attended_norm)
    y = kernels.matmul(geglu(*kernels.linear(normed, mlp[:2])), mlp[2])
    if moe := rest.moe:
        logits = kernels.matmul(kernels.rms_norm(x, moe.router_norm), moe.router)
        indices, scores = kernels.route(logits * x.shape[-1] ** -0.5, moe.top_k, True)
        routed = kernels.rms_norm(x, moe.norms[0]), indices, scores * moe.scales[indices]
        y = kernels.rms_norm(y, moe.norms[1])
        y, _ = kernels.add_norm(
            y, kernels.gelu_experts(*routed, *moe.experts), y_norm, moe.norms[2]
        )
    if rest.own_input and own_input is not None:
        x, _ = kernels.add_norm(x, y, y_norm, y_norm)
        gate, projection, y_norm = rest.own_input
        y = kernels.matmul(geglu(kernels.matmul(x, gate), own_input), projection)
    return kernels.add_norm(x, y, next_norm, y_norm, rest.scalar)


GEMMA4 = Family(
    text_model=lambda model: model.get("language_model", model),
    head_layer=None,
    fusers={
        gemma4_text.Attention: _fuse_attention,
        gemma4_text.DecoderLayer: _fuse_layer,
        gemma4_text.Gemma4TextModel: _fuse_decoder,
    },
    windows=True,
)
