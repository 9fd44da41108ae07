"""Gemma 4: sliding and full attention, capped logits, and an assistant in place of a head."""

from copy import copy
from typing import Any

import mlx.core as mx
import mlx.nn as nn
from mlx_lm.models import gemma4_text

from ..kernels import Kernels, PackedCache
from .family import Family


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
        queries = self["q_norm"](self._heads(self["q_proj"](x)))
        if shared_kv is None:
            keys = self._heads(self["k_proj"](x))
            values = keys if self.use_k_eq_v else self._heads(self["v_proj"](x))
            shared_kv, offset = self._append(self["k_norm"](keys), self["v_norm"](values), cache)
        if type(shared_kv) is PackedCache:
            caches = cache.caches if cache else [None] * len(offset)
            parts = zip(shared_kv.split(queries), caches, offset, mask, strict=True)
            out = mx.concatenate([self._attend(*q_and_kv, *rest) for q_and_kv, *rest in parts], 1)
        else:
            out = self._attend(queries, shared_kv, cache, offset, mask)
        return self["o_proj"](out), shared_kv, offset

    def _append(self, keys: mx.array, values: mx.array, cache: Any) -> tuple[Any, Any]:
        """All the keys and values to attend over, and the position of the first new one."""
        if type(cache) is PackedCache:
            parts = [self._append(*part) for part in cache.split(keys, values)]
            fetched, offsets = zip(*parts, strict=True)
            return PackedCache(fetched, cache.lengths), offsets
        # A copy, since the cache of one of mlx-lm's batches advances its array in place.
        offset = 0 if cache is None else copy(cache.offset)
        pair = self.rope(keys.swapaxes(1, 2), offset=offset), values.swapaxes(1, 2)
        return pair if cache is None else cache.update_and_fetch(*pair), offset

    def _attend(self, queries: mx.array, kv: Any, cache: Any, offset: Any, mask: Any) -> mx.array:
        kernels = Kernels() if self.training else self.kernels  # ours have no gradients
        queries = self.rope(queries.swapaxes(1, 2), offset=offset)
        out = kernels.attend(queries, kv[0], kv[1], cache, self.scale, mask)
        return out.swapaxes(1, 2).flatten(2)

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
