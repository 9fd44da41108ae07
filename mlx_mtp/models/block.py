"""The network of DFlash, DFlash 2 and DSpark, which drafts a whole block of tokens in one pass.

The block is the last token, and then mask tokens. Each layer attends over the block and over a
context, whose keys and values are made from the target's own hidden states. Parameters are named
as in the publishers' checkpoints. Shapes use N for requests, B for the block and H for the width.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import lru_cache
from itertools import accumulate

import mlx.core as mx
import mlx.nn as nn
import numpy as np
from mlx_lm.models.cache import KVCache
from mlx_lm.models.rope_utils import initialize_rope

from ..checkpoints import BlockConfig, LayerMask
from ..kernels import Kernels, Norm, Weight
from ..kernels.moe import geglu
from .family import Family
from .frozen import Run
from .layers import norm_of, required, weight_of
from .output import DraftNetwork

# Layers with full attention were trained on short texts, and draft worse if they see more.
MAX_CONTEXT = 4096
_LATER_NORMS = "post_attention_layernorm", "pre_feedforward_layernorm", "post_feedforward_layernorm"


@dataclass
class BlockContext:
    """What one request's drafter has read. No block stays in it, so nothing rolls back."""

    caches: list[KVCache]  # one for each layer
    position: int = 0  # of the next token to read, which is where a block begins


class _Attention(nn.Module):
    def __init__(self, config: BlockConfig, mask: LayerMask) -> None:
        super().__init__()
        self.config, self.mask, self.rope = config, mask, initialize_rope(**config.rope)
        width, size, bias = config.width, config.head_size, config.attention_bias
        self.gated = config.style == "qwen3_5"
        self.scale = 1.0 if config.style == "gemma4" else size**-0.5
        self.q_proj = nn.Linear(width, config.heads * size * (1 + self.gated), bias)
        self.k_proj = nn.Linear(width, config.kv_heads * size, bias)
        if not config.values_from_keys:
            self.v_proj = nn.Linear(width, config.kv_heads * size, bias)
        self.o_proj = nn.Linear(config.heads * size, width, bias)
        self.q_norm, self.k_norm = nn.RMSNorm(size, config.eps), nn.RMSNorm(size, config.eps)

    def keys_and_values(self, x: mx.array) -> tuple[mx.array, mx.array]:
        """Both are `[N, heads, tokens, head size]`. The keys have no position yet."""
        config, heads = self.config, (self.config.kv_heads, -1)
        keys = mx.unflatten(self.k_proj(x), -1, heads)
        values = keys if config.values_from_keys else mx.unflatten(self.v_proj(x), -1, heads)
        if config.style == "gemma4":
            values = mx.fast.rms_norm(values, None, config.eps)
        return self.k_norm(keys).swapaxes(1, 2), values.swapaxes(1, 2)

    def attend(
        self, kernels: Kernels, heads: Sequence[mx.array], cache: KVCache, position: int
    ) -> mx.array:
        """For one request's block. `heads` has its queries, its keys and any values of its own."""
        norms, values = (norm_of(self.q_norm), norm_of(self.k_norm)), heads[-1]
        normed = values if self.config.style == "gemma4" else None
        q, k, *v = kernels.norm_rope(heads[0], heads[1], norms, self.rope, position, normed)
        # The block goes into the cache's spare room, which saves a copy of the whole context.
        k, values = cache.update_and_fetch(k, v[0] if v else values.swapaxes(1, 2))
        cache.trim(block := q.shape[2])
        seen = block + min(cache.offset, self.mask.window or MAX_CONTEXT)
        k, values, mask = k[:, :, -seen:], values[:, :, -seen:], _mask(self.mask, block, seen)
        if kernels.name == "cpu" and isinstance(mask, mx.array):
            return _attend_by_products(q * self.scale, k, values, mask, kernels).astype(q.dtype)
        return kernels.attend(q, k, values, None, self.scale, mask)


def _attend_by_products(
    q: mx.array, k: mx.array, v: mx.array, mask: mx.array, kernels: Kernels
) -> mx.array:
    """The CPU's attention kernel takes no mask array, and MLX's own is several times slower."""
    grouped = q.reshape(1, k.shape[1], -1, q.shape[3])
    grouped, k, v = (x.astype(mx.float32) for x in (grouped, k, v))
    scores = kernels.product(grouped, k, False, True)
    scores = mx.where(mask, mx.unflatten(scores, 2, (-1, q.shape[2])), -mx.inf).flatten(2, 3)
    return kernels.product(kernels.softmax(scores), v).reshape(q.shape)


@lru_cache(maxsize=8)
def _mask(rule: LayerMask, block: int, seen: int) -> mx.array | str | None:
    """For a block whose own keys are the last of the `seen` ones."""
    if not (rule.window and rule.slides and seen > rule.window):
        return "causal" if rule.causal else None
    distance = np.arange(seen - block, seen)[:, None] - np.arange(seen)
    return mx.array((distance < rule.window) & ((distance >= 0) | (not rule.causal)))  # type: ignore[arg-type]


class _FeedForward(nn.Module):
    def __init__(self, config: BlockConfig) -> None:
        super().__init__()
        self.gate_proj = nn.Linear(config.width, config.mlp_width, bias=False)
        self.up_proj = nn.Linear(config.width, config.mlp_width, bias=False)
        self.down_proj = nn.Linear(config.mlp_width, config.width, bias=False)


class _Convolutions(nn.Module):
    """DFlash 2's causal convolutions along the block: one before a sublayer, and one after it.

    Each kernel is a fixed part for each channel, plus a part for each group of channels that is
    computed from the token's input to the sublayer.
    """

    def __init__(self, config: BlockConfig) -> None:
        super().__init__()
        self.base_kernel = mx.zeros((2, config.conv_size, config.width))
        outputs = 2 * config.conv_size * config.width // config.conv_group
        self.kernel_projection = nn.Linear(config.width, outputs, bias=False)


class _Layer(nn.Module):
    def __init__(self, config: BlockConfig, mask: LayerMask) -> None:
        super().__init__()
        self.self_attn, self.mlp = _Attention(config, mask), _FeedForward(config)
        self.input_layernorm = nn.RMSNorm(config.width, config.eps)
        self.post_attention_layernorm = nn.RMSNorm(config.width, config.eps)
        if config.style == "gemma4":
            self.pre_feedforward_layernorm = nn.RMSNorm(config.width, config.eps)
            self.post_feedforward_layernorm = nn.RMSNorm(config.width, config.eps)
            self.layer_scalar = mx.ones(1)
        if config.conv_size:
            self.attention_conv, self.mlp_conv = _Convolutions(config), _Convolutions(config)


# A layer runs as two functions of its weights, which a backend can trace, with attention between.

_Conv = tuple[mx.array, Weight] | None  # the fixed part, and what computes the other


def _convolved(x: mx.array, conv: _Conv, computed: Sequence[mx.array], which: int) -> mx.array:
    """`which` is 0 before the sublayer, and 1 after it."""
    if conv is None:
        return x
    (_, size, _), block = conv[0].shape, x.shape[1]
    own = mx.split(mx.unflatten(computed[0], -1, (2 * size, -1, 1)), 2 * size, axis=2)
    groups = own[0].shape[3], -1
    base = mx.split(conv[0].reshape(2 * size, *groups), 2 * size)
    padded = mx.unflatten(mx.pad(x, [(0, 0), (size - 1, 0), (0, 0)]), -1, groups)
    lags = (padded[:, size - 1 - lag :][:, :block] for lag in range(size))
    terms = [(base[i] + own[i].squeeze(2)) * x for i, x in enumerate(lags, which * size)]
    return sum(terms[1:], terms[0]).flatten(2)


def _before_attention(
    kernels: Kernels, x: mx.array, norm: Norm, conv: _Conv, size: int, *weights: Weight
) -> list[list[mx.array]]:
    """The heads, and the convolutions' computed part."""
    x = kernels.rms_norm(x, norm)
    computed = [kernels.matmul(x, conv[1])] if conv else []
    heads = kernels.linear(_convolved(x, conv, computed, 0), weights)
    return [[mx.unflatten(y, -1, (-1, size)) for y in heads], computed]


def _after_attention(
    kernels: Kernels,
    x: mx.array,
    out: mx.array,
    computed: list[mx.array],
    norms: list[Norm],
    convs: tuple[_Conv, _Conv],
    scalar: mx.array | None,
    projection: Weight,
    *mlp: Weight,
) -> mx.array:
    attended = _convolved(kernels.matmul(out, projection), convs[0], computed, 1)
    if scalar is not None:  # Gemma normalises what leaves each sublayer, too
        x, normed = kernels.add_norm(x, attended, norms[1], norms[0])
        fed = kernels.matmul(geglu(*kernels.linear(normed, mlp[:2])), mlp[2])
        return (x + kernels.rms_norm(fed, norms[2])) * scalar
    x, normed = kernels.add_norm(x, attended, norms[0])
    computed = [kernels.matmul(normed, convs[1][1])] if convs[1] else []
    hidden = kernels.swiglu(_convolved(normed, convs[1], computed, 0), mlp[0], mlp[1])
    return x + _convolved(kernels.matmul(hidden, mlp[2]), convs[1], computed, 1)


def _fuse_layer(kernels: Kernels, layer: _Layer) -> Run:
    attn, mlp = layer.self_attn, layer.mlp
    convs = tuple(
        (conv.base_kernel, *required(conv.kernel_projection)) if conv else None
        for conv in map(layer.get, ("attention_conv", "mlp_conv"))
    )
    qkv = required(*filter(None, map(attn.get, ("q_proj", "k_proj", "v_proj"))))
    before = norm_of(layer.input_layernorm), convs[0], attn.config.head_size, *qkv
    norms = [norm_of(layer[name]) for name in _LATER_NORMS if name in layer]
    later = required(attn.o_proj, mlp.gate_proj, mlp.up_proj, mlp.down_proj)
    after = norms, convs, layer.get("layer_scalar"), *later

    def run(x: mx.array, contexts: Sequence[tuple[KVCache, int]]) -> mx.array:
        heads, computed = kernels.compiled(_before_attention, x, *before)
        if attn.gated:  # each head's query is followed by the gate of its output
            heads[0], gates = heads[0][:, :, ::2], heads[0][:, :, 1::2]
        parts = zip(*(mx.split(whole, len(contexts)) for whole in heads), strict=True)
        outputs = [attn.attend(kernels, own, *at) for own, at in zip(parts, contexts, strict=True)]
        out = mx.concatenate(outputs).swapaxes(1, 2)
        out = (out * mx.sigmoid(gates) if attn.gated else out).flatten(2)
        return kernels.compiled(_after_attention, x, out, computed, *after)

    return run


BLOCK = Family(lambda model: model, None, {_Layer: _fuse_layer})


class _Selector(nn.Module):
    """DFlash 2's score for a candidate token, given the token before it."""

    def __init__(self, config: BlockConfig) -> None:
        super().__init__()
        self.hidden_projection = nn.Linear(config.width, config.selector_rank, bias=False)
        self.predecessor_codebook = nn.Embedding(config.vocab_size, config.selector_rank)
        self.successor_codebook = nn.Embedding(config.vocab_size, config.selector_rank)

    def successors(self, states: mx.array, candidates: mx.array) -> mx.array:
        """`[drafts, candidates, rank]`: all of the score that no earlier draft is needed for."""
        return self.successor_codebook(candidates) * self.hidden_projection(states)[:, None]

    def __call__(self, previous: mx.array, successors: mx.array) -> mx.array:
        return (self.predecessor_codebook(previous) * successors).astype(mx.float32).sum(-1)


class Markov(nn.Module):
    """DSpark's term for every token, given the token before it."""

    def __init__(self, vocab_size: int, rank: int, output_size: int) -> None:
        super().__init__()
        self.markov_w1 = nn.Embedding(vocab_size, rank)
        self.markov_w2 = nn.Linear(rank, output_size, bias=False)

    def __call__(self, previous: mx.array) -> mx.array:
        return self.markov_w2(self.markov_w1(previous))

    def between(self, previous: mx.array, outputs: mx.array) -> mx.array:
        """`[drafts, previous, outputs]`: the term for these candidates alone."""
        weight = weight_of(self.markov_w2)
        assert weight is not None
        rows = Kernels().embed(outputs, weight) if weight.bits else weight.matrix[outputs]
        return self.markov_w1(previous) @ rows.swapaxes(1, 2)


class BlockModel(DraftNetwork):
    def __init__(self, config: BlockConfig, own_embedding: bool, own_output: bool) -> None:
        super().__init__(config, config.width, own_embedding, own_output)
        self.fc = nn.Linear(len(config.taps) * config.width, config.width, bias=False)
        self.hidden_norm = nn.RMSNorm(config.width, config.eps)
        self.layers = [_Layer(config, mask) for mask in config.masks]
        self.norm = nn.RMSNorm(config.width, config.eps)
        self.mask_embedding = mx.zeros(config.width)
        if config.selector_rank:
            self.candidate_selector = _Selector(config)
        if config.markov_rank:
            self.markov_head = Markov(config.vocab_size, config.markov_rank, config.output_size)

    @property
    def dtype(self) -> mx.Dtype:
        return self.norm.weight.dtype

    def new_context(self) -> BlockContext:
        return BlockContext([KVCache() for _ in self.layers])

    def read(self, taps: Sequence[mx.array], contexts: Sequence[BlockContext]) -> None:
        """Append to each context the target's states, as `[1, tokens, tapped layers * H]`."""
        x = self.hidden_norm(self.fc(mx.concatenate([*taps], axis=1).astype(self.dtype)))
        starts = list(accumulate(own.shape[1] for own in taps[:-1]))
        for index, layer in enumerate(self.layers):
            attention = layer.self_attn
            keys, values = (mx.split(y, starts, axis=2) for y in attention.keys_and_values(x))
            for context, k, v in zip(contexts, keys, values, strict=True):
                k = attention.rope(k, offset=context.position)
                context.caches[index].update_and_fetch(k, v)
        for context, own in zip(contexts, taps, strict=True):
            context.position += own.shape[1]

    def __call__(
        self, embeddings: mx.array, contexts: Sequence[BlockContext], kernels: Kernels
    ) -> mx.array:
        """From each request's last token as `[N, 1, H]`, the states `[N, drafts, H]` to score."""
        config = self.config
        shape = len(contexts), config.block_size - 1, config.width
        parts = [embeddings.astype(self.dtype), mx.broadcast_to(self.mask_embedding, shape)]
        x = mx.concatenate(parts, axis=1) * config.embedding_scale
        for index, layer in enumerate(self.layers):
            x = layer(x, [(own.caches[index], own.position) for own in contexts])
            if index == 0 and kernels.submit_every(x.size // x.shape[-1]):
                mx.async_eval(x)  # the device has been idle since the last pass
        return self.norm(x[:, config.first_draft :])

    def final_logits(self, logits: mx.array) -> mx.array:
        scale, cap = self.config.logit_scale, self.config.logit_cap
        logits = logits if scale == 1 else logits * scale
        return cap * mx.tanh(logits.astype(mx.float32) / cap) if cap else logits
