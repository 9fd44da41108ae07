"""Gemma 4: sliding and full attention, capped logits, and an assistant in place of a head."""

from typing import Any

import mlx.core as mx
import mlx.nn as nn
from mlx_lm.models import gemma4_text

from ..kernels import PackedCache
from .family import Family


class Attention(gemma4_text.Attention):
    """A layer without a cache attends over `shared_kv`, which an earlier layer has returned.

    In a packed pass that is a `PackedCache` of each request's keys and values, and `offset` is a
    list of their positions.
    """

    def __call__(
        self,
        x: mx.array,
        mask: Any = None,
        cache: Any = None,
        shared_kv: Any = None,
        offset: Any = None,
    ) -> tuple[mx.array, Any, Any]:
        if type(cache) is not PackedCache and type(shared_kv) is not PackedCache:
            return super().__call__(x, mask, cache, shared_kv, offset)
        queries = self["q_norm"](self._heads(self["q_proj"](x)))
        if shared_kv is None:
            keys = self._heads(self["k_proj"](x))
            values = keys if self.use_k_eq_v else self._heads(self["v_proj"](x))
            offset = [own.offset for own in cache.caches]
            parts = cache.split(self["k_norm"](keys), self["v_norm"](values))
            fetched = [
                own.update_and_fetch(self.rope(k.swapaxes(1, 2), offset=at), v.swapaxes(1, 2))
                for (k, v, own), at in zip(parts, offset, strict=True)
            ]
            shared_kv = PackedCache(fetched, cache.lengths)
        caches = cache.caches if cache else [None] * len(offset)
        outputs = []
        for (q, kv), own, at, own_mask in zip(
            shared_kv.split(queries), caches, offset, mask, strict=True
        ):
            q = self.rope(q.swapaxes(1, 2), offset=at)
            out = self.kernels.attend(q, *kv, own, self.scale, own_mask)
            outputs.append(out.swapaxes(1, 2).flatten(2))
        return self["o_proj"](mx.concatenate(outputs, axis=1)), shared_kv, offset

    def _heads(self, x: mx.array) -> mx.array:
        return mx.unflatten(x, -1, (-1, self.head_dim))


def _soft_capped(text: nn.Module, logits: mx.array) -> mx.array:
    cap = text.final_logit_softcapping
    return logits if cap is None else gemma4_text.logit_softcap(cap, logits)


GEMMA4 = Family(
    text_model=lambda model: model.get("language_model", model),
    head_layer=None,
    subclasses={gemma4_text.Attention: Attention},
    packs=True,
    windows=True,
    final_logits=_soft_capped,
)
