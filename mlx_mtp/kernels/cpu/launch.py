"""Puts the calls that the C++ kernels take into the graph."""

import ctypes
import math
import os
from collections.abc import Sequence
from itertools import chain
from typing import Any

import mlx.core as mx

from ...errors import MTPError
from ..backend import TOKEN_BUCKETS, Backend, Case, Launch, token_bucket
from ..moe import experts_shape
from ..operands import (
    DecoderLayer,
    DecoderLayers,
    DeltaInputs,
    DeltaWeights,
    Mask,
    Norm,
    PackedCache,
    Rope,
    SamplingParams,
    Weight,
    WindowMask,
)
from ..sampling import split_key
from .build import NATIVE, load_bridge, load_kernels
from .cases import (
    TAKES,
    attend_case,
    attention_case,
    is_causal,
    is_plain_cache,
    is_usual_rope,
    linear_case,
)
from .slots import BoundLayers, advance, outgrows, prefix_of, rope_operands, weight_slots

# A prefill's parts stay apart: some may never be wanted, and MLX can free what lies between them.
MAX_JOINED_TOKENS = 32
# In one operation. MLX's work on one grows with the square of its outputs.
MAX_JOINED_CACHES = 16
MAX_THREADS = 16  # memory, not arithmetic, is the limit beyond this


class CpuKernels(Backend):
    """A launch is `(threads,)`. No result depends on it."""

    name = "cpu"
    max_decode_tokens = 32

    def __init__(self, target: str = NATIVE) -> None:
        super().__init__()
        self.threads = _thread_count()
        bridge = load_bridge()
        self._call, self._bind = bridge.call, bridge.bind
        library, version = load_kernels(target)
        self.version = f"{version}-{self.threads}"
        names = (*TAKES, *_UNTUNED)
        self._kernel = {name: ctypes.cast(library[name], ctypes.c_void_p).value for name in names}

    def launches(self, case: Case) -> Sequence[Launch]:
        if not TAKES[case.op](*case.shape):
            return ()
        return [(n,) for n in dict.fromkeys((self.threads, max(1, self.threads // 2), 1))]

    def choose(self, case: Case) -> Launch | None:
        """A kernel that was chosen for any token count runs at all of them.

        Stock MLX sums in another order, so if it took some counts, a token's bits would depend on
        its batch.
        """
        try:
            return self.plan[case]
        except KeyError:
            launch = self.decide(case)
            if not launch and any(self.decide(case._replace(tokens=n)) for n in TOKEN_BUCKETS):
                launch = (self.threads,)
            return self.plan.setdefault(case, launch)

    def embed(self, tokens: mx.array, weight: Weight) -> mx.array:
        dtype, _, _, (*_, width) = layout = weight.layout
        if not (tokens.ndim and self.choose(Case("embed", (tokens.dtype, layout), 1))):
            return super().embed(tokens, weight)
        outputs = (((*tokens.shape, width), dtype),)
        return self._call(self._kernel["embed"], 1, (tokens, *weight[:4]), outputs, ())[0]

    def rms_norm(self, x: mx.array, norm: Norm) -> mx.array:
        shape = (x.dtype, x.shape[-1], norm.gain.dtype, norm.gain.shape)
        if not self.choose(Case("rms_norm", shape, 1)):
            return super().rms_norm(x, norm)
        outputs = ((x.shape, x.dtype),)
        return self._call(self._kernel["rms_norm"], 1, (x, norm.gain), outputs, (norm.eps,))[0]

    def linear(
        self,
        x: mx.array,
        weights: Sequence[Weight],
        norm: Norm | None = None,
        residual: mx.array | None = None,
    ) -> list[mx.array]:
        outputs = [((*x.shape[:-1], len(w.matrix)), x.dtype) for w in weights]
        if residual is None or [(residual.shape, residual.dtype)] == outputs:
            found = self._project("linear", x, weights, norm, [residual], outputs)
            if found:
                return found
        return super().linear(x, weights, norm, residual)

    def matmul(self, x: mx.array, weight: Weight) -> mx.array:
        outputs = [((*x.shape[:-1], len(weight.matrix)), x.dtype)]
        found = self._project("linear", x, (weight,), None, [None], outputs)
        return found[0] if found else super().matmul(x, weight)

    def swiglu(self, x: mx.array, gate: Weight, up: Weight, norm: Norm | None = None) -> mx.array:
        outputs = [((*x.shape[:-1], len(gate.matrix)), x.dtype)]
        found = self._project("swiglu", x, (gate, up), norm, [], outputs)
        return found[0] if found else super().swiglu(x, gate, up, norm)

    def _project(
        self,
        op: str,
        x: mx.array,
        weights: Sequence[Weight],
        norm: Norm | None,
        extra: list[mx.array | None],
        outputs: Sequence[tuple[tuple[int, ...], mx.Dtype]],
    ) -> list[mx.array] | None:
        gain, eps = norm or (None, 0.0)
        width = x.shape[-1]
        launch = self.choose(linear_case(op, x.dtype, x.size // (width or 1), width, norm, weights))
        if not launch:
            return None
        inputs = [x, gain, *extra, *weight_slots(weights)]
        return self._call(self._kernel[op], *launch, inputs, outputs, (eps,))

    def attention(
        self,
        queries: mx.array,
        keys: mx.array,
        values: mx.array,
        cache: Any,
        head_size: int,
        rope: Rope,
        scale: float,
        mask: mx.array | str | None,
        norms: tuple[Norm, Norm] | None = None,
    ) -> mx.array:
        if norms:
            queries, keys = (
                self.rms_norm(x.reshape(*x.shape[:2], -1, head_size), norm).flatten(2)
                for x, norm in zip((queries, keys), norms, strict=True)
            )
        batch, tokens, width = queries.shape
        dtype, widths = queries.dtype, (width, keys.shape[-1], values.shape[-1])
        alike = dtype == keys.dtype == values.dtype
        taken = alike and is_usual_rope(rope) and is_plain_cache(cache, dtype)
        taken = taken and is_causal(mask, tokens)
        launch = taken and self.choose(attention_case(dtype, tokens, head_size, *widths))
        if not launch:
            return super().attention(queries, keys, values, cache, head_size, rope, scale, mask)

        cached, shape = cache.offset, (batch, keys.shape[-1] // head_size, tokens, head_size)
        prefix, (periods, shift, *turning) = advance(cache, shape, dtype), rope_operands(rope)
        lengths = prefix.offset, cache.offset
        args = prefix.offset + cached + shift, *turning, batch, *lengths, shape[1], scale
        append, rotated, plain = (
            self._kernel["append"],
            (*args[:5], cached),
            (0, 0, 1, 1, batch, cached),
        )
        [cache.keys] = self._call(append, 1, (cache.keys, keys, periods), (), rotated, 1)
        [cache.values] = self._call(append, 1, (cache.values, values, None), (), plain, 1)
        inputs = queries, periods, prefix.keys, prefix.values, cache.keys, cache.values
        outputs = ((queries.shape, queries.dtype),)
        return self._call(self._kernel["attention"], *launch, inputs, outputs, args)[0]

    def attend(
        self, queries: mx.array, keys: Any, values: Any, cache: Any, scale: float, mask: Mask
    ) -> mx.array:
        prefix = prefix_of(cache)
        case = attend_case(queries, keys, values, prefix, mask)
        if not (case and (launch := self.choose(case))):
            return super().attend(queries, keys, values, cache, scale, mask)
        (batch, heads, _, _), (_, kv_heads, length, _) = queries.shape, keys.shape
        window = mask.window if isinstance(mask, WindowMask) else 0
        args = batch, heads, prefix.offset, length, kv_heads, scale, mask is not None, window
        queries = queries.swapaxes(1, 2)
        inputs = queries, prefix.keys, prefix.values, keys, values
        outputs = ((queries.shape, queries.dtype),)
        return self._call(self._kernel["attend"], *launch, inputs, outputs, args)[0].swapaxes(1, 2)

    # The next two join kernels that were each chosen already, so they need no check of their own.

    def decoder_layers(
        self, x: mx.array, layers: DecoderLayers, caches: Sequence[Any], mask: Any
    ) -> mx.array:
        if x.shape[0] * x.shape[1] > MAX_JOINED_TOKENS:
            return super().decoder_layers(x, layers, caches, mask)
        lengths, masks, by_layer = x.shape[1:2], [mask], [(cache,) for cache in caches]
        if type(caches[0]) is PackedCache:
            lengths, masks, by_layer = tuple(caches[0].lengths), mask, [c.caches for c in caches]
        dtype, causal = x.dtype, all(map(is_causal, masks, lengths))
        taken = causal and all(is_plain_cache(c, dtype) for own in by_layer for c in own)
        if launch := taken and self._joined_launch(x, layers, lengths[0]):
            return self._run_joined(launch, x, layers.derived, by_layer, lengths)
        if len(layers) == 1:
            return super().decoder_layers(x, layers, caches, mask)
        for single, cache in zip(layers.singles, caches, strict=True):
            x = self.decoder_layers(x, single, [cache], mask)
        return x

    def _joined_launch(
        self, x: mx.array, layers: DecoderLayers, query_length: int
    ) -> Launch | None:
        """None unless every layer's parts have kernels. With a launch, the layers are bound."""
        if layers.derived is None:
            if not all(is_usual_rope(layer.rope) for layer in layers):
                return None
            layers.derived = BoundLayers(layers, self._bind)
        # Finding five cases a layer in the plan would take longer than all the rest of a call.
        key = x.dtype, x.shape, layers.derived.kinds
        if key not in self.plan.derived:
            launches = (self._layer_launch(x, layer, query_length) for layer in layers)
            if (first := next(launches)) and all(launches):
                self.plan.derived[key] = first
        return self.plan.derived.get(key)

    def _run_joined(
        self,
        launch: Launch,
        x: mx.array,
        bound: BoundLayers,
        by_layer: Sequence[Sequence[Any]],
        lengths: Sequence[int],
    ) -> mx.array:
        """`by_layer` has each request's cache for each layer, and `lengths` its new tokens."""
        shape, dtype = x.shape, x.dtype
        kernel, step = self._kernel["decoder_layers"], max(1, MAX_JOINED_CACHES // len(lengths))
        if any(map(outgrows, by_layer[0], lengths)):
            step = 1  # or all the joined layers' buffers would be held twice at once
        for first in range(0, len(by_layer), step):
            run, updated = slice(first, first + step), list[Any]()
            buffers, prefixes = list[Any](), list[Any]()
            args: list[float] = [shape[0], len(lengths), *lengths]
            for (heads, size), own_args, own in zip(
                bound.heads[run], bound.args[run], by_layer[run], strict=True
            ):
                args += own_args
                for cache, length in zip(own, lengths, strict=True):
                    prefix = advance(cache, (shape[0], heads, length, size), dtype)
                    buffers += cache.keys, cache.values
                    prefixes += prefix.keys, prefix.values
                    args += prefix.offset, cache.offset
                updated += own
            inputs = [*buffers, *prefixes, x, *chain.from_iterable(bound.inputs[run])]
            *buffers, x = self._call(kernel, *launch, inputs, ((shape, dtype),), args, len(buffers))
            for cache, keys, values in zip(updated, buffers[::2], buffers[1::2], strict=True):
                cache.keys, cache.values = keys, values
        return x

    def _layer_launch(self, x: mx.array, layer: DecoderLayer, query_length: int) -> Launch | None:
        (batch, length, width), dtype, (norms, weights, head_size, _, _) = x.shape, x.dtype, layer
        *sizes, last = (len(weight.matrix) for weight in weights[:4])
        parts = (
            linear_case("linear", dtype, batch * length, width, norms[0], weights[:3]),
            attention_case(dtype, query_length, head_size, *sizes),
            linear_case("linear", dtype, batch * length, sizes[0], None, weights[3:4]),
        )
        chosen = last == width and all(map(self.plan.get, parts))
        return self._feed_forward_launch(x, norms[1], *weights[4:]) if chosen else None

    def add_feed_forward(
        self, x: mx.array, norm: Norm, gate: Weight, up: Weight, down: Weight
    ) -> mx.array:
        if not (launch := self._feed_forward_launch(x, norm, gate, up, down)):
            return super().add_feed_forward(x, norm, gate, up, down)
        kernel = self._kernel["add_feed_forward"]
        inputs = x, norm.gain, *weight_slots((gate, up, down))
        return self._call(kernel, *launch, inputs, ((x.shape, x.dtype),), (norm.eps,))[0]

    def _feed_forward_launch(
        self, x: mx.array, norm: Norm, gate: Weight, up: Weight, down: Weight
    ) -> Launch | None:
        *outer, width = x.shape
        dtype, tokens = x.dtype, math.prod(outer)
        first = linear_case("swiglu", dtype, tokens, width, norm, (gate, up))
        second = linear_case("linear", dtype, tokens, len(gate.matrix), None, (down,))
        fits = tokens <= MAX_JOINED_TOKENS and len(down.matrix) == width
        return self.plan.get(first) if fits and self.plan.get(second) else None

    def route(self, logits: mx.array, top_k: int, normalise: bool) -> list[mx.array]:
        *tokens, count = logits.shape
        if not self.choose(Case("route", (logits.dtype, count, top_k), 1)):
            return super().route(logits, top_k, normalise)
        outputs = [((*tokens, top_k), dtype) for dtype in (mx.uint32, logits.dtype)]
        return self._call(self._kernel["route"], 1, (logits,), outputs, (int(normalise),))

    def experts(
        self,
        x: mx.array,
        indices: mx.array,
        scores: mx.array,
        gate: Weight,
        up: Weight,
        down: Weight,
    ) -> mx.array:
        shape = experts_shape(x, indices, scores, gate, up, down)
        launch = self.choose(Case("experts", shape, token_bucket(x.size // x.shape[-1])))
        if not launch:
            return super().experts(x, indices, scores, gate, up, down)
        inputs = x, indices, scores, *weight_slots((gate, up, down))
        return self._call(self._kernel["experts"], *launch, inputs, ((x.shape, x.dtype),), ())[0]

    def gated_delta_layer(
        self,
        state: mx.array,
        window: mx.array,
        past: DeltaInputs | None,
        accepted: int,
        inputs: DeltaInputs,
        weights: DeltaWeights,
        commit: bool,
    ) -> list[mx.array]:
        dtype, (_, tokens, channels) = inputs.qkv.dtype, inputs.qkv.shape
        shape = dtype, state.dtype, channels, weights.conv.shape, window.shape, *state.shape
        launch = self.choose(Case("gated_delta_layer", shape, token_bucket(tokens)))
        if not launch:
            return super().gated_delta_layer(state, window, past, accepted, inputs, weights, commit)
        return self._call(
            self._kernel["gated_delta_layer"],
            *launch,
            (state, window, *inputs, *(past or (None,) * 4), *weights[:3], weights.norm.gain),
            ((inputs.z.shape, dtype), (state.shape, state.dtype), (window.shape, dtype)),
            (accepted if past else 0, int(commit), weights.norm.eps),
        )

    def sample(
        self,
        logits: mx.array,
        params: SamplingParams,
        keys: Sequence[int],
        ids: mx.array | None = None,
    ) -> tuple[mx.array, mx.array]:
        count, size = logits.shape
        launch = self.choose(Case("sample", (logits.dtype, size), token_bucket(count)))
        if not launch:
            return super().sample(logits, params, keys, ids)
        words = [word for key in keys for word in split_key(key)]
        outputs = (((count,), mx.uint32), (logits.shape, mx.float32))
        tokens, logprobs = self._call(
            self._kernel["sample"], *launch, (logits, ids), outputs, (*params, *words)
        )
        return tokens, logprobs

    def product(
        self, a: mx.array, b: mx.array, transpose_a: bool = False, transpose_b: bool = False
    ) -> mx.array:
        (rows, depth), (terms, cols) = (
            x.shape[-2:][:: -1 if flip else 1] for x, flip in ((a, transpose_a), (b, transpose_b))
        )
        stack = a.shape[:-2]
        if not (_is_dense(a) and _is_dense(b) and depth == terms and stack == b.shape[:-2]):
            return super().product(a, b, transpose_a, transpose_b)
        outputs, args = (
            (((*stack, rows, cols), mx.float32),),
            (math.prod(stack), transpose_a, transpose_b),
        )
        return self._call(self._kernel["product"], self.threads, (a, b), outputs, args)[0]

    def softmax(self, x: mx.array) -> mx.array:
        return self._change_rows("softmax", x) if _is_dense(x) else super().softmax(x)

    def sigmoid(self, x: mx.array) -> mx.array:
        return self._change_rows("sigmoid", x) if _is_dense(x) else super().sigmoid(x)

    def _change_rows(self, op: str, x: mx.array) -> mx.array:
        return self._call(self._kernel[op], self.threads, (x,), ((x.shape, x.dtype),), ())[0]


_UNTUNED = ("append", "decoder_layers", "add_feed_forward", "product", "softmax", "sigmoid")


def _thread_count() -> int:
    text = os.environ.get("MLX_MTP_THREADS")
    if not text:
        return min(len(os.sched_getaffinity(0)), MAX_THREADS)
    if not text.isdecimal() or not 1 <= int(text) <= 64:
        raise MTPError(f"MLX_MTP_THREADS is {text!r}; set it to a number from 1 to 64")
    return int(text)


def _is_dense(x: mx.array) -> bool:
    return x.dtype == mx.float32 and x.ndim > 1 and x.size > 0
