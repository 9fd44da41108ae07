"""Gemma 4: sliding and full attention, capped logits, and an assistant in place of a head."""

from copy import copy
from typing import Any

import mlx.core as mx
import mlx.nn as nn
from mlx_lm.models import gemma4_text

from ..kernels import Kernels, Norm, PackedCache, Weight
from .family import Family
from .layers import SWIGLU_LAYERS, norm_of, weights_of

_LATER_NORMS = "post_attention_layernorm", "pre_feedforward_layernorm", "post_feedforward_layernorm"


class Attention(gemma4_text.Attention):
    """A layer without a cache attends over `shared_kv`, which an earlier layer has returned.

    In a packed pass that is a `PackedCache` of each request's keys and values, and `offset` has
    their positions.
    """

    def __call__(
        self,
        x: mx.array,
        mask: Any = None,
        cache: Any = None,
        shared_kv: Any = None,
        offset: Any = None,
    ) -> tuple[mx.array, Any, Any]:
        kernels = Kernels() if self.training else self.kernels  # ours have no gradients
        names = ("q_proj", "k_proj", "v_proj") if shared_kv is None else ("q_proj",)
        layers = [self[name] for name in names if name in self]
        weights = None if self.training else weights_of(*layers)
        projected = kernels.linear(x, weights) if weights else [layer(x) for layer in layers]
        heads = [mx.unflatten(y, -1, (-1, self.head_dim)) for y in projected]

        packed = cache if shared_kv is None else shared_kv
        if type(packed) is not PackedCache:
            out, shared_kv, offset = self._attend(kernels, heads, cache, shared_kv, offset, mask)
            return self["o_proj"](out), shared_kv, offset
        absent = [None] * len(packed.lengths)
        caches, shared = (absent if each is None else each.caches for each in (cache, shared_kv))
        requests = zip(packed.split(*heads), caches, shared, offset or absent, mask, strict=True)
        results = [self._attend(kernels, own[:-1], *rest) for own, *rest in requests]
        outputs, fetched, offsets = zip(*results, strict=True)
        out = mx.concatenate(list(outputs), axis=1)
        return self["o_proj"](out), PackedCache(fetched, packed.lengths), offsets

    def _attend(
        self, kernels: Kernels, heads: Any, cache: Any, kv: Any, offset: Any, mask: Any
    ) -> tuple[mx.array, Any, Any]:
        """For one request: the output, all keys and values, and the position of the first query.

        `heads` has the queries, then any keys and values. The keys may serve as the values.
        """
        if kv is None:
            # A copy, since the cache of one of mlx-lm's batches advances its array in place.
            offset = 0 if cache is None else copy(cache.offset)
            norms = norm_of(self["q_norm"]), norm_of(self["k_norm"])
            queries, keys = kernels.norm_rope(heads[0], heads[1], norms, self["rope"], offset)
            kv = keys, self["v_norm"](heads[-1]).swapaxes(1, 2)
            kv = kv if cache is None else cache.update_and_fetch(*kv)
        else:
            queries = self["rope"](self["q_norm"](heads[0]).swapaxes(1, 2), offset=offset)
        out = kernels.attend(queries, kv[0], kv[1], cache, self.scale, mask)
        return out.swapaxes(1, 2).flatten(2), kv, offset


class DecoderLayer(gemma4_text.DecoderLayer):
    """A layer with experts or with inputs of its own is left to mlx-lm."""

    def __call__(
        self,
        x: mx.array,
        mask: Any = None,
        cache: Any = None,
        per_layer_input: mx.array | None = None,
        shared_kv: Any = None,
        offset: Any = None,
    ) -> tuple[mx.array, Any, Any]:
        dense = not (self.training or self.enable_moe) and per_layer_input is None
        if not (dense and (weights := weights_of(*SWIGLU_LAYERS(self["mlp"])))):
            return super().__call__(x, mask, cache, per_layer_input, shared_kv, offset)
        attended, *shared = self["self_attn"](
            self["input_layernorm"](x), mask, cache, shared_kv, offset
        )
        norms = [norm_of(self[name]) for name in _LATER_NORMS]
        y = self.kernels.compiled(_finish, x, attended, norms, self["layer_scalar"], *weights)
        return y, *shared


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


def _soft_capped(text: nn.Module, logits: mx.array) -> mx.array:
    cap = text.final_logit_softcapping
    return logits if cap is None else gemma4_text.logit_softcap(cap, logits)


GEMMA4 = Family(
    text_model=lambda model: model.get("language_model", model),
    head_layer=None,
    subclasses={gemma4_text.Attention: Attention, gemma4_text.DecoderLayer: DecoderLayer},
    packs=True,
    windows=True,
    final_logits=_soft_capped,
)
