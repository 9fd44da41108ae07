"""The network of DFlash, DFlash 2 and DSpark, which drafts a whole block of tokens in one pass.

The block is the last token, and then mask tokens. Each layer attends over the block and over a
context, whose keys and values are made from the target's own hidden states. Parameters are named
as in the publishers' checkpoints. Shapes use N for requests, B for the block and H for the width.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from itertools import accumulate

import mlx.core as mx
import mlx.nn as nn
from mlx_lm.models.cache import KVCache
from mlx_lm.models.rope_utils import initialize_rope

from ..checkpoints import BlockConfig, LayerMask
from ..kernels import Kernels
from .layers import weight_of

# Layers with full attention were trained on short texts, and draft worse if they see more.
MAX_CONTEXT = 4096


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

    def __call__(
        self, x: mx.array, contexts: Sequence[tuple[KVCache, int]], kernels: Kernels
    ) -> mx.array:
        queries = mx.unflatten(self.q_proj(x), -1, (self.config.heads, -1))
        if self.gated:
            queries, gates = mx.split(queries, 2, axis=-1)
        inputs = self.q_norm(queries).swapaxes(1, 2), *self.keys_and_values(x)
        parts = zip(*(mx.split(whole, len(contexts)) for whole in inputs), contexts, strict=True)
        outputs = [self._attend(q, k, v, cache, at, kernels) for q, k, v, (cache, at) in parts]
        out = mx.concatenate(outputs).swapaxes(1, 2)
        return self.o_proj((out * mx.sigmoid(gates) if self.gated else out).flatten(2))

    def _attend(
        self, q: mx.array, k: mx.array, v: mx.array, cache: KVCache, position: int, kernels: Kernels
    ) -> mx.array:
        # The block goes into the cache's spare room, which saves a copy of the whole context.
        k, v = cache.update_and_fetch(self.rope(k, offset=position), v)
        cache.trim(block := q.shape[2])
        seen = block + min(cache.offset, self.mask.window or MAX_CONTEXT)
        k, v, mask = k[:, :, -seen:], v[:, :, -seen:], _mask(self.mask, block, seen)
        q = self.rope(q, offset=position)
        if kernels.name == "cpu" and isinstance(mask, mx.array):
            return _attend_by_products(q * self.scale, k, v, mask, kernels).astype(q.dtype)
        return kernels.attend(q, k, v, None, self.scale, mask)


def _attend_by_products(
    q: mx.array, k: mx.array, v: mx.array, mask: mx.array, kernels: Kernels
) -> mx.array:
    """The CPU's attention kernel takes no mask array, and MLX's own is several times slower."""
    grouped = q.reshape(1, k.shape[1], -1, q.shape[3])
    grouped, k, v = (x.astype(mx.float32) for x in (grouped, k, v))
    scores = kernels.product(grouped, k, False, True)
    scores = mx.where(mask, mx.unflatten(scores, 2, (-1, q.shape[2])), -mx.inf).flatten(2, 3)
    return kernels.product(kernels.softmax(scores), v).reshape(q.shape)


def _mask(rule: LayerMask, block: int, seen: int) -> mx.array | str | None:
    """For a block whose own keys are the last of the `seen` ones."""
    if not (rule.window and rule.slides and seen > rule.window):
        return "causal" if rule.causal else None
    distance = mx.arange(seen - block, seen)[:, None] - mx.arange(seen)
    return (distance < rule.window) & (distance >= 0) if rule.causal else distance < rule.window


class _FeedForward(nn.Module):
    def __init__(self, config: BlockConfig) -> None:
        super().__init__()
        self.gelu = config.style == "gemma4"
        self.gate_proj = nn.Linear(config.width, config.mlp_width, bias=False)
        self.up_proj = nn.Linear(config.width, config.mlp_width, bias=False)
        self.down_proj = nn.Linear(config.mlp_width, config.width, bias=False)

    def __call__(self, x: mx.array, kernels: Kernels) -> mx.array:
        if self.gelu:
            return self.down_proj(nn.gelu_approx(self.gate_proj(x)) * self.up_proj(x))
        gate, up = weight_of(self.gate_proj), weight_of(self.up_proj)
        assert gate and up
        return self.down_proj(kernels.swiglu(x, gate, up))


class _Convolutions(nn.Module):
    """DFlash 2's causal convolutions along the block: one before a sublayer, and one after it.

    Each kernel is a fixed part for each channel, plus a part for each group of channels that is
    computed from the token's input to the sublayer.
    """

    def __init__(self, config: BlockConfig) -> None:
        super().__init__()
        self.groups = config.width // config.conv_group
        self.base_kernel = mx.zeros((2, config.conv_size, config.width))
        outputs = 2 * config.conv_size * self.groups
        self.kernel_projection = nn.Linear(config.width, outputs, bias=False)

    def __call__(self, x: mx.array) -> list[mx.array]:
        """The two kernels, each `[N, B, kernel size, H]`."""
        base = mx.unflatten(self.base_kernel, -1, (self.groups, -1))
        own = mx.unflatten(self.kernel_projection(x), -1, (*base.shape[:3], 1))
        return [kernel.squeeze(2) for kernel in mx.split((base + own).flatten(-2), 2, axis=2)]


@mx.compile
def _convolve(x: mx.array, kernel: mx.array) -> mx.array:
    block, size = kernel.shape[1:3]
    padded = mx.pad(x, [(0, 0), (size - 1, 0), (0, 0)])
    out = kernel[:, :, 0] * x
    for lag in range(1, size):
        out += kernel[:, :, lag] * padded[:, size - 1 - lag :][:, :block]
    return out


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

    def __call__(
        self, x: mx.array, contexts: Sequence[tuple[KVCache, int]], kernels: Kernels
    ) -> mx.array:
        def run(sublayer: nn.Module, conv: str, x: mx.array, *args: object) -> mx.array:
            if conv not in self:
                return sublayer(x, *args, kernels)
            before, after = self[conv](x)
            return _convolve(sublayer(_convolve(x, before), *args, kernels), after)

        attended = run(self.self_attn, "attention_conv", self.input_layernorm(x), contexts)
        if "layer_scalar" in self:  # Gemma normalises what leaves each sublayer, too
            x = x + self.post_attention_layernorm(attended)
            fed = self.mlp(self.pre_feedforward_layernorm(x), kernels)
            return (x + self.post_feedforward_layernorm(fed)) * self.layer_scalar
        x = x + attended
        return x + run(self.mlp, "mlp_conv", self.post_attention_layernorm(x))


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


class BlockModel(nn.Module):
    """It embeds and scores with the target's matrices, unless it is given its own."""

    def __init__(self, config: BlockConfig, own_embedding: bool, own_output: bool) -> None:
        super().__init__()
        self.config = config
        self.fc = nn.Linear(len(config.taps) * config.width, config.width, bias=False)
        self.hidden_norm = nn.RMSNorm(config.width, config.eps)
        self.layers = [_Layer(config, mask) for mask in config.masks]
        self.norm = nn.RMSNorm(config.width, config.eps)
        self.mask_embedding = mx.zeros(config.width)
        if own_embedding:
            self.embed_tokens = nn.Embedding(config.vocab_size, config.width)
        if own_output:
            self.lm_head = nn.Linear(config.width, config.output_size, bias=False)
        if config.output_size < config.vocab_size:
            self.d2t = mx.zeros(config.output_size, mx.int32)  # each output's token, less its index
        if config.selector_rank:
            self.candidate_selector = _Selector(config)
        if config.markov_rank:
            self.markov_head = Markov(config.vocab_size, config.markov_rank, config.output_size)

    @property
    def dtype(self) -> mx.Dtype:
        return self.norm.weight.dtype

    @property
    def token_ids(self) -> mx.array | None:
        """The token of each output, or None if that is its index."""
        return (self.d2t + mx.arange(len(self.d2t))).astype(mx.uint32) if "d2t" in self else None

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
            x = layer(x, [(own.caches[index], own.position) for own in contexts], kernels)
        return self.norm(x[:, config.first_draft :])

    def final_logits(self, logits: mx.array) -> mx.array:
        scale, cap = self.config.logit_scale, self.config.logit_cap
        logits = logits if scale == 1 else logits * scale
        return cap * mx.tanh(logits.astype(mx.float32) / cap) if cap else logits
