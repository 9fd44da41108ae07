"""DeepSeek-V4: each layer attends to a short window, and to older tokens pooled by 4 or by 128."""

import re
from collections import UserDict
from collections.abc import Sequence
from functools import cache
from types import SimpleNamespace
from typing import Any

import mlx.core as mx
import mlx.nn as nn
from mlx_lm.models.cache import KVCache

from ...checkpoints import StoredHead
from ...checkpoints.config import Config, text_config
from ...kernels import Kernels
from ..block import BlockContext, Markov
from ..fitting import Tensors
from .adapter import StreamModel
from .head import Rows, VlmHead, filled

OVERLAPPING = 4  # the ratio at which an entry also pools the window before its own
_COPIES = re.compile(r"\d+\.(emb\w*|head)\.")  # of the model's own matrices, which are shared


class DeepseekV4(StreamModel):
    required = StreamModel.required | {"norm_topk_prob": True}
    # transformers saves these in place of the publisher's keys.
    required |= dict.fromkeys(("compress_rates", "mlp_layer_types", "rope_parameters"))

    def __init__(self, text: nn.Module) -> None:
        super().__init__(text)
        for layer in self.caching.layout:
            for pool in getattr(layer, "caches", ()):
                if getattr(pool, "ratio", None) == OVERLAPPING:
                    pool.__class__ = _overlapping(pool.__class__)
        _for_any_thread(self)

    @staticmethod
    def restated(config: Config) -> Config:
        # By default mlx-vlm only approximates the indexer's choice, in blocks that passes shift.
        return config | {"index_block": 0}

    def mixed(self, states: mx.array) -> mx.array:
        return _mixed(self.model, states)

    def new_head(self, stored: StoredHead, dtype: mx.Dtype) -> nn.Module:
        from mlx_vlm.speculative.drafters.deepseek_v4_mtp import Model, ModelConfig

        # Those that mlx-vlm has split off have no number before their names.
        tensors = {n: t for n, t in stored.tensors.items() if not _COPIES.match(n)}
        tensors = {"mtp." * name[:1].isdigit() + name: t for name, t in tensors.items()}
        if any(name.endswith("main_norm.weight") for name in tensors):
            return _for_any_thread(DSpark(self, tensors, stored))
        stock = Model(ModelConfig(text_config=self.args))
        return _for_any_thread(_Head(filled(stock, tensors, stored)))


class _Evaluated(UserDict[Any, mx.array]):
    def __setitem__(self, key: Any, value: mx.array) -> None:
        mx.eval(value)
        super().__setitem__(key, value)


def _for_any_thread(root: nn.Module) -> nn.Module:
    """Its RoPEs memoise their frequencies, and a lazy array belongs to the thread that made it."""
    for module in root.modules():
        if "_freqs_cache" in module:
            module._freqs_cache = _Evaluated()
    return root


def _mixed(owner: nn.Module, states: mx.array) -> mx.array:
    streams = states.reshape(1, -1, owner.hc_head.hc_mult, len(owner.norm.weight))
    return owner.norm(owner.hc_head(streams)).reshape(*states.shape[:-1], -1)


class _Head(VlmHead):
    def layer_cache(self, rows: Rows) -> Rows:
        rows.keep_last(self.layers[0].args.sliding_window)
        return rows

    def mixed(self, states: mx.array) -> mx.array:
        return _mixed(self.layers[0], states)


class DSpark(nn.Module):
    """The block drafter that some checkpoints have in the head's place. See `BlockModel`."""

    token_ids = None

    def __init__(self, model: DeepseekV4, tensors: Tensors, stored: StoredHead) -> None:
        from mlx_vlm.speculative.drafters.deepseek_v4_dspark import Model, ModelConfig

        super().__init__()
        args, keys = model.args, text_config(stored.config or {})
        try:
            taps, rank = keys["dspark_target_layer_ids"], keys.get("dspark_markov_rank", 256)
            size, mask_token = keys["dspark_block_size"], keys["dspark_noise_token_id"]
        except KeyError as error:
            raise stored.misfit(f"its config.json lacks {error}") from None
        count = sum(name.endswith("attn_norm.weight") for name in tensors)
        own = {"n_mtp_layers": count, "target_layer_ids": taps, "markov_rank": rank}
        stock = Model(ModelConfig(text_config=args, **own))
        stock.markov_head = Markov(args.vocab_size, rank, args.vocab_size)
        filled(stock, tensors, stored)
        self.layers, self.markov_head = stock.stages, stock.markov_head
        self.mask_embedding = model.model.embed_tokens(mx.array([mask_token]))
        self.args, self.config = args, SimpleNamespace(taps=tuple(taps), max_drafts=size)

    def new_context(self) -> BlockContext:
        return BlockContext([KVCache() for _ in self.layers])

    def read(self, taps: Sequence[mx.array], contexts: Sequence[BlockContext]) -> None:
        for own, context in zip(taps, contexts, strict=True):
            x = self.layers[0].main_norm(self.layers[0].main_proj(own))
            for layer, kv in zip(self.layers, context.caches, strict=True):
                keys = layer.attn.rope(
                    layer.attn.kv_norm(layer.attn.wkv(x))[:, None], context.position
                )
                kv.update_and_fetch(keys, keys[..., :1])  # which serve as the values too
            context.position += own.shape[1]

    def __call__(
        self, embeddings: mx.array, contexts: Sequence[BlockContext], kernels: Kernels
    ) -> mx.array:
        masks = mx.repeat(self.mask_embedding[None], self.config.max_drafts - 1, axis=1)
        blocks = []
        for last, context in zip(embeddings, contexts, strict=True):
            x = mx.concatenate([last[None], masks], axis=1)
            streams = mx.repeat(x[:, :, None], self.args.hc_mult, axis=2)
            for layer, kv in zip(self.layers, context.caches, strict=True):
                # mlx-vlm's layer first appends to its context. It is given one token to discard.
                window = kv.keys_and_values()[0][:, :, -self.args.sliding_window :], None
                cache = SimpleNamespace(
                    offset=context.position - 1, update_and_fetch=lambda *_, w=window: w
                )
                streams = layer(streams, last[None], cache)
            blocks.append(_mixed(self.layers[-1], streams.flatten(2)))
        return mx.concatenate(blocks)

    def final_logits(self, logits: mx.array) -> mx.array:
        return logits


@cache
def _overlapping(stock: Any) -> type:
    class OverlappingPool(stock):
        """mlx-vlm pools the previous window only if it came in the same pass.

        So this hands it that window again, and drops the entry that it makes of it.
        """

        pooled: Any  # [1, entries, width]
        recent: Any = None  # [1, tokens, values and gates]: the last two windows, and any drafts
        end = 0  # the position that follows them
        _speculation: Any = 0  # tokens of the pass that may be taken back

        def accumulate_windows(self, kv: mx.array, gate: mx.array, offset: int) -> tuple[Any, ...]:
            inputs, ratio = mx.concatenate([kv, gate], axis=-1), self.ratio
            if offset:
                inputs = mx.concatenate([self.recent, inputs], axis=1)
            self.end = offset + kv.shape[1]
            self.recent = mx.contiguous(inputs[:, -2 * ratio - (self._speculation or 0) :])
            first, done = self.end - inputs.shape[1], offset // ratio
            start = max(0, done - 1) * ratio
            stop = self.end // ratio * ratio if self.end // ratio > done else start
            return *mx.split(inputs[:, start - first : stop - first], 2, axis=-1), start

        def update_and_fetch(self, entries: mx.array) -> mx.array:
            return super().update_and_fetch(entries if self.pooled is None else entries[:, 1:])

        def start_speculation(self, length: int) -> None:
            self._speculation = length

        def commit_speculation(self, lengths: list[int]) -> None:
            rejected = self._speculation - lengths[0]
            self.end, self.recent = self.end - rejected, self.recent[:, :-rejected]
            entries = self.end // self.ratio
            self.pooled = self.pooled[:, :entries] if entries else None

        def memory_profile(self, token_count: int) -> Any:
            from mlx_vlm.models.cache import CacheMemory

            # An entry has a quarter of the width of a token's inputs.
            return CacheMemory(bytes_per_token=self.recent[:, 0].nbytes / 4 / self.ratio)

    return OverlappingPool
