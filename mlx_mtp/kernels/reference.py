"""The kernel interface. Each operation is defined here in plain MLX operations."""

from collections.abc import Callable, Sequence
from typing import Any, Self, TypeVar

import mlx.core as mx
import mlx.nn as nn
from mlx_lm.models import activations, deepseek_v3, gated_delta
from mlx_lm.models.base import quantized_scaled_dot_product_attention

from .moe import gated_experts, geglu
from .operands import (
    DecoderLayers,
    DeltaInputs,
    DeltaSpan,
    DeltaWeights,
    DeltaWrites,
    Mask,
    Norm,
    PackedCache,
    Rope,
    SamplingParams,
    SigmoidRouter,
    TailCache,
    Weight,
    next_position,
    packing_of,
    stock_mask,
    unshifted,
)
from .sampling import filtered, gumbel, log_probabilities
from .tree import Tree

T = TypeVar("T")


class Kernels:
    """Stock MLX: the oracle of the conformance suite, and every backend's fallback.

    A backend has an `Op` for each operation that it has a kernel for. All operations are lazy,
    and take their arguments by position.
    """

    name = "stock"
    merges = False  # whether `linear` gains from weights that are rows of one matrix
    max_decode_tokens = 16  # of a pass with drafts: the few-token kernels end here

    def __init__(self) -> None:
        self.pass_seconds: dict[int, float] = {}  # by a pass's tokens, where that has been timed

    def __deepcopy__(self, memo: object) -> Self:
        """A copy of a model shares its kernels."""
        return self

    def forget_times(self) -> None:
        """Decoding has shown that `pass_seconds` were measured while the machine was busy."""
        self.pass_seconds.clear()

    def is_on(self, name: str, tokens: int) -> bool:
        """Whether passes of so many tokens are to use the backend's own form of an operation."""
        return False

    def submit_every(self, tokens: int) -> int:
        """After how many layers a pass gives the device what it has built. 0 is at its end."""
        return 0

    def compiled(self, function: Callable[..., T], x: mx.array, *operands: Any) -> T:
        """`function(self, x, *operands)`, which a backend may trace once and then replay.

        So it may depend on its arguments alone, and change none. `x` is `(..., width)`.
        """
        return function(self, x, *operands)

    def embed(self, tokens: mx.array, weight: Weight) -> mx.array:
        """These rows of a quantised matrix, as numbers."""
        matrix, _, scales, biases, bits, group_size, mode = weight.rows(tokens)
        assert scales is not None
        return mx.dequantize(matrix, scales, biases, group_size, bits, mode)

    def rms_norm(self, x: mx.array, norm: Norm) -> mx.array:
        return mx.fast.rms_norm(x, norm.gain, norm.eps)

    def add_norm(
        self,
        x: mx.array,
        y: mx.array,
        norm: Norm,
        y_norm: Norm | None = None,
        scale: mx.array | None = None,
    ) -> list[mx.array]:
        """`(x + y_norm(y)) * scale`, and its norm. The scale has one element."""
        total = x + (self.rms_norm(y, y_norm) if y_norm else y)
        total = total if scale is None else total * scale
        return [total, self.rms_norm(total, norm)]

    def linear(
        self,
        x: mx.array,
        weights: Sequence[Weight],
        norm: Norm | None = None,
        residual: mx.array | None = None,
    ) -> list[mx.array]:
        """`residual + weight(norm(x))` for each weight. `x` is `(..., inputs)`."""
        if norm is not None:
            x = self.rms_norm(x, norm)
        outputs = [self.matmul(x, weight) for weight in weights]
        return outputs if residual is None else [residual + y for y in outputs]

    def matmul(self, x: mx.array, weight: Weight) -> mx.array:
        """`linear` for one weight with nothing folded in."""
        matrix, bias, scales, biases, bits, group_size, mode = weight
        if scales is None:
            return x @ matrix.T if bias is None else mx.addmm(bias, x, matrix.T)
        y = mx.quantized_matmul(x, matrix, scales, biases, True, group_size, bits, mode)
        return y if bias is None else y + bias

    def swiglu(self, x: mx.array, gate: Weight, up: Weight, norm: Norm | None = None) -> mx.array:
        """`silu(gate(n)) * up(n)`, where `n` is `norm(x)`."""
        return activations.swiglu(*self.linear(x, (gate, up), norm))

    def route(self, logits: mx.array, top_k: int, normalise: bool) -> list[mx.array]:
        """A softmax router: each token's `top_k` experts, the likeliest last, and their scores.

        With `normalise` a token's scores add up to 1.
        """
        shares = mx.softmax(logits, axis=-1, precise=True)
        indices = mx.stop_gradient(mx.argsort(shares, axis=-1)[..., -top_k:])
        scores = mx.take_along_axis(shares, indices, axis=-1)
        return [indices, scores / scores.sum(axis=-1, keepdims=True) if normalise else scores]

    def route_sigmoid(self, logits: mx.array, router: SigmoidRouter) -> list[mx.array]:
        """Each token's experts, in any order, and their scores in float32."""
        return list(deepseek_v3.group_expert_select(logits, *router))

    def experts(
        self,
        x: mx.array,
        indices: mx.array,
        scores: mx.array,
        gate: Weight,
        up: Weight,
        down: Weight,
    ) -> mx.array:
        """The SwiGLU experts that `indices` names for each token, summed by their `scores`.

        `x` is `(..., width)`, and those two are `(..., top_k)`. The weights have no bias.
        """
        return gated_experts(activations.swiglu, x, indices, scores, gate, up, down)

    def gelu_experts(self, x: mx.array, *operands: Any) -> mx.array:
        """`experts`, with GELU in place of SiLU."""
        return gated_experts(geglu, x, *operands)

    def norm_rope(
        self,
        queries: mx.array,
        keys: mx.array,
        norms: tuple[Norm, Norm] | None,
        rope: Rope,
        position: Any,
        values: mx.array | None = None,
    ) -> list[mx.array]:
        """Norm and turn `(batch, tokens, heads, size)` into `(batch, heads, tokens, size)`.

        Any `values` get the keys' norm without its gain, and do not turn.
        """
        if norms:
            queries, keys = self.rms_norm(queries, norms[0]), self.rms_norm(keys, norms[1])
        found = [rope(x.swapaxes(1, 2), offset=position) for x in (queries, keys)]
        if values is not None and norms:
            found.append(mx.fast.rms_norm(values, None, norms[1].eps).swapaxes(1, 2))
        return found

    def attention(
        self,
        queries: mx.array,
        keys: mx.array,
        values: mx.array,
        cache: Any,
        head_size: int,
        rope: Rope,
        scale: float,
        mask: Any,
        norms: tuple[Norm, Norm] | None = None,
    ) -> mx.array:
        """Turn queries and keys, append to mlx-lm's `cache` (if any), and attend over all of it.

        The inputs and the result are `(batch, tokens, heads * head_size)`.
        `norms` are for each head of the queries and of the keys, and come first. With them, the
        queries may have an axis for the heads.
        With a `PackedCache`, `mask` is a list of each request's.
        """
        if type(cache) is PackedCache:
            assert isinstance(mask, list)
            parts = zip(cache.split(queries, keys, values), cache.ropes(rope), mask, strict=True)
            outputs = [
                self.attention(q, k, v, own, head_size, own_rope, scale, own_mask, norms)
                for (q, k, v, own), own_rope, own_mask in parts
            ]
            return mx.concatenate(outputs, axis=1)
        batch, tokens = queries.shape[:2]
        rope, shift = unshifted(rope)
        heads, position = (batch, tokens, -1, head_size), next_position(cache) + shift
        queries, keys = queries.reshape(heads), keys.reshape(heads)
        values = values.reshape(heads).transpose(0, 2, 1, 3)
        queries, keys = self.norm_rope(queries, keys, norms, rope, position)
        if cache is not None:
            keys, values = cache.update_and_fetch(keys, values)
        out = self.attend(queries, keys, values, cache, scale, mask)
        return out.transpose(0, 2, 1, 3).reshape(batch, tokens, -1)

    def attend(
        self,
        queries: mx.array,
        keys: Any,
        values: Any,
        cache: Any,
        scale: float,
        mask: Mask,
    ) -> mx.array:
        """The last step of `attention`, on `(batch, heads, tokens, head_size)`.

        `keys` and `values` are what `cache` handed out: triples if it is quantised. The arrays may
        be slices or transposed, but not along their last axis.
        """
        if type(cache) is TailCache:
            return _attend_with_prefix(queries, keys, values, cache.prefix, scale)
        mask = stock_mask(mask, keys)
        if isinstance(keys, mx.array):
            return mx.fast.scaled_dot_product_attention(
                queries, keys, values, scale=scale, mask=mask
            )
        bits, group_size = packing_of(keys, queries.shape[-1])
        return quantized_scaled_dot_product_attention(
            queries, keys, values, scale, mask, group_size, bits
        )

    def decoder_layers(
        self, x: mx.array, layers: DecoderLayers, caches: Sequence[Any], mask: Any
    ) -> mx.array:
        """Llama layers, one after another, each with its cache."""
        for (norms, weights, head_size, rope, scale), cache in zip(layers, caches, strict=True):
            queries, keys, values = self.linear(x, weights[:3], norms[0])
            out = self.attention(queries, keys, values, cache, head_size, rope, scale, mask)
            [x] = self.linear(out, weights[3:4], None, x)
            x = self.add_feed_forward(x, norms[1], *weights[4:])
        return x

    def add_feed_forward(
        self, x: mx.array, norm: Norm, gate: Weight, up: Weight, down: Weight
    ) -> mx.array:
        """The second half of most layers."""
        return self.linear(self.swiglu(x, gate, up, norm), (down,), None, x)[0]

    def gated_delta_layer(
        self,
        state: mx.array,
        window: mx.array,
        past: DeltaInputs | None,
        accepted: int,
        inputs: DeltaInputs,
        weights: DeltaWeights,
        commit: bool,
        tree: Tree | None = None,
    ) -> list[mx.array]:
        """All of a gated-delta layer between its projections, for one request.

        The first `accepted` tokens of `past` run before `inputs`. Returns the outputs of `inputs`,
        then the state and the convolution's `window`: after them if `commit`, else before them.
        `inputs` may be the rows of a `tree`, which is never committed.
        """
        _, heads, value_size, key_size = state.shape
        replayed = [past.first(accepted)] if past is not None and accepted else []
        accepted = accepted if replayed else 0
        padded = mx.concatenate([window, *(part.qkv for part in (*replayed, inputs))], axis=1)
        channels = padded.shape[-1]
        sequences, taps = padded, weights.conv.shape[1]
        if tree:  # each token is convolved with its own path
            rows = [[*range(start, start + taps)] for start in range(accepted)]
            rows += [[taps - 1 + accepted + row for row in own] for own in tree.lookback(taps)]
            sequences = padded[0, mx.array(rows)]
        mixed = nn.silu(mx.conv1d(sequences, weights.conv, groups=channels)).reshape(
            1, -1, channels
        )
        key_width = (channels - heads * value_size) // 2
        queries, keys, values = mx.split(mixed, [key_width, 2 * key_width], axis=-1)
        queries, keys = (mx.unflatten(t, -1, (-1, key_size)) for t in (queries, keys))
        queries, keys = gated_delta.normalize_qk(queries, keys, inv_scale=key_size**-0.5, eps=1e-6)
        values = mx.unflatten(values, -1, (-1, value_size))

        def written(source: DeltaInputs, span: slice) -> DeltaWrites:
            decay = gated_delta.compute_g(weights.a_log, source.a, weights.dt_bias)
            return DeltaWrites(keys[:, span], values[:, span], decay, mx.sigmoid(source.b))

        earlier = written(replayed[0], slice(accepted)) if replayed else None
        writes = written(inputs, slice(accepted, None))
        out, state = self.gated_delta(
            state, earlier, accepted, queries[:, accepted:], writes, commit, tree
        )
        normed = mx.fast.rms_norm(out, *weights.norm)
        out = activations.precise_swiglu(out, inputs.z.reshape(out.shape), normed)
        start = mixed.shape[1] if commit else accepted
        # A copy, since a slice would keep a whole prefill chunk alive.
        return [out.flatten(2), state, mx.contiguous(padded[:, start : start + window.shape[1]])]

    def gated_delta_batch(
        self,
        states: mx.array,
        windows: mx.array,
        past: DeltaInputs,
        spans: Sequence[DeltaSpan],
        inputs: DeltaInputs,
        weights: DeltaWeights,
    ) -> list[mx.array]:
        """`gated_delta_layer` for chains that lie end to end. Their states come out stacked."""
        results = []
        for slot, past_start, accepted, start, tokens, commit in spans:
            held = states[slot : slot + 1], windows[slot : slot + 1]
            earlier = DeltaInputs(*(part[:, past_start:] for part in past))
            own = DeltaInputs(*(part[:, start : start + tokens] for part in inputs))
            results.append(self.gated_delta_layer(*held, earlier, accepted, own, weights, commit))
        outputs, *held_after = map(list, zip(*results, strict=True))
        return [mx.concatenate(outputs, axis=1), *map(mx.concatenate, held_after)]

    def gated_delta(
        self,
        state: mx.array,
        past: DeltaWrites | None,
        accepted: int,
        queries: mx.array,
        writes: DeltaWrites,
        commit: bool,
        tree: Tree | None = None,
    ) -> tuple[mx.array, mx.array]:
        """Apply the first `accepted` tokens of `past` to `state`, then run `writes` from there.

        Returns the outputs of `writes`, and the state after them if `commit`, else before them.
        `state` is `(1, value heads, value size, key size)` in float32.
        """
        if past is not None and accepted:
            past = past.first(accepted)
            _, state = _delta_rule(past.keys, past, state)
        if tree:  # each path from the top to a leaf runs as a chain
            paths = [tree.paths[leaf] for leaf in tree.leaves]
            chains = ([x[:, mx.array(path)] for x in (queries, *writes)] for path in paths)
            outputs = [_delta_rule(own[0], DeltaWrites(*own[1:]), state)[0] for own in chains]
            run = [row for path in paths for row in path]
            order = mx.array([run.index(row) for row in range(len(tree))])
            return mx.concatenate(outputs, axis=1)[:, order], state
        out, after = _delta_rule(queries, writes, state)
        return out, after if commit else state

    def sample(
        self,
        logits: mx.array,
        params: SamplingParams,
        keys: Sequence[int],
        ids: mx.array | None = None,
    ) -> tuple[mx.array, mx.array]:
        """`argmax(filtered logprobs / temp + gumbel(key, id))` for each row of `logits`.

        `keys` has a 64-bit noise key per row. `ids` (uint32) names the columns of a trimmed
        vocabulary. Returns uint32 token ids, and the unfiltered log-probabilities in float32.
        """
        scores, logprobs = logits, log_probabilities(logits)
        if params.temp > 0:
            columns = mx.arange(logits.shape[-1], dtype=mx.uint32) if ids is None else ids
            scores = filtered(logprobs, params) / params.temp + gumbel(columns, keys)
        best = mx.argmax(scores, axis=-1)
        return best if ids is None else ids[best], logprobs

    # Training's operations, on many tokens. Only on a CPU are MLX's own too slow.

    def product(
        self, a: mx.array, b: mx.array, transpose_a: bool = False, transpose_b: bool = False
    ) -> mx.array:
        """`a @ b` for matrices or stacks of them, each transposed first if its flag says so."""
        return (a.swapaxes(-1, -2) if transpose_a else a) @ (
            b.swapaxes(-1, -2) if transpose_b else b
        )

    def softmax(self, x: mx.array) -> mx.array:
        return mx.softmax(x, axis=-1)

    def sigmoid(self, x: mx.array) -> mx.array:
        return mx.sigmoid(x)


def _delta_rule(
    queries: mx.array, writes: DeltaWrites, state: mx.array
) -> tuple[mx.array, mx.array]:
    # The conditions under which mlx-lm uses its own Metal kernel.
    on_metal = mx.default_device() == mx.gpu and mx.metal.is_available()
    if on_metal and queries.shape[-1] % 32 == 0:
        return gated_delta.gated_delta_kernel(queries, *writes, state)
    out, state = mx.fast.gated_delta_update(queries, *writes, state)  # one launch on CUDA
    return out, state


def _attend_with_prefix(
    query: mx.array, keys: mx.array, values: mx.array, prefix: Any, scale: float
) -> mx.array:
    """One token's attention over two buffers. Joining the scores spares a copy of the buffers."""
    early_keys, early_values = prefix.keys_and_values()
    grouped = query.reshape(1, keys.shape[1], -1, query.shape[-1]) * scale
    scores = mx.concatenate([grouped @ k.swapaxes(-1, -2) for k in (early_keys, keys)], axis=-1)
    early, late = mx.split(mx.softmax(scores, axis=-1, precise=True), [prefix.offset], axis=-1)
    return (early @ early_values + late @ values).reshape(query.shape)
