"""The CPU backend: the operations of `ops.py`, whole layers joined from them, and training's."""

import ctypes
import functools
import math
import os
from collections.abc import Sequence
from itertools import chain, combinations
from typing import Any

import mlx.core as mx

from ...errors import MTPError
from ..backend import Backend, Launch, Plan
from ..operands import DecoderLayer, DecoderLayers, Norm, PackedCache, Rope, Weight
from ..tree import Tree
from .attention import attention_case, is_causal, is_plain_cache, is_usual_rope
from .build import NATIVE, load_bridge, load_kernels
from .ops import OPS, linear_case
from .slots import BoundLayers, advance, outgrows, tree_args, tree_of, weight_slots

# A prefill's parts stay apart: some may never be wanted, and MLX can free what lies between them.
MAX_JOINED_TOKENS = 32
# In one operation. MLX's work on one grows with the square of its outputs.
MAX_JOINED_CACHES = 16
MAX_THREADS = 16  # memory, not arithmetic, is the limit beyond this


class CpuKernels(Backend):
    """Stock MLX is far slower here, so every kernel that is right runs, at every token count."""

    name = "cpu"
    ops = OPS
    stock_competes = False
    max_decode_tokens = 32

    def __init__(self, target: str = NATIVE) -> None:
        super().__init__()
        self.threads, self._bridge = _thread_count(), load_bridge()
        library, version = load_kernels(target)
        self.version = f"{version}-{self.threads}"
        self._address = functools.cache(
            lambda name: ctypes.cast(library[name], ctypes.c_void_p).value
        )

    def call(self, kernel: str, *arguments: Any) -> list[mx.array]:
        """Put a kernel into the graph. `call` in bridge.cpp has the arguments."""
        return self._bridge.call(self._address(kernel), *arguments)

    def follow(self, tokens: int, context: str, plan: Plan, seconds: float | None) -> None:
        """A pass is bound by memory, then by arithmetic, so its time rises along a convex curve.

        A time above that curve comes from another program on the cores.
        """
        super().follow(tokens, context, plan, seconds)
        times = self.pass_seconds
        for low, high in combinations(sorted(times), 2):
            times[low] = min(times[low], times[high])
        for low, middle, high in combinations(sorted(times), 3):
            line = times[low] + (times[high] - times[low]) * (middle - low) / (high - low)
            times[middle] = min(times[middle], line)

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
        """The kernel has no norms, so those come first."""
        if not norms:
            return super().attention(queries, keys, values, cache, head_size, rope, scale, mask)
        queries, keys = (
            self.rms_norm(x.reshape(*x.shape[:2], -1, head_size), norm).flatten(2)
            for x, norm in zip((queries, keys), norms, strict=True)
        )
        return self.attention(queries, keys, values, cache, head_size, rope, scale, mask)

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
        trees = [*map(tree_of, masks)]
        if launch := taken and self._joined_launch(x, layers, lengths[0], trees[0]):
            return self._run_joined(launch, x, layers.derived, by_layer, lengths, trees)
        if len(layers) == 1:
            return super().decoder_layers(x, layers, caches, mask)
        for single, cache in zip(layers.singles, caches, strict=True):
            x = self.decoder_layers(x, single, [cache], mask)
        return x

    def _joined_launch(
        self, x: mx.array, layers: DecoderLayers, query_length: int, tree: Tree | None
    ) -> Launch | None:
        """None unless every layer's parts have kernels. With a launch, the layers are bound."""
        if layers.derived is None:
            if not all(is_usual_rope(layer.rope) for layer in layers):
                return None
            layers.derived = BoundLayers(layers, self._bridge.bind)
        # Looking up five cases a layer would take longer than all the rest of a call.
        key = x.dtype, x.shape, layers.derived.kinds, tree is None
        if key not in self.derived:
            launches = (self._layer_launch(x, layer, query_length, tree) for layer in layers)
            if (first := next(launches)) and all(launches):
                self.derived[key] = first
        return self.derived.get(key)

    def _run_joined(
        self,
        launch: Launch,
        x: mx.array,
        bound: BoundLayers,
        by_layer: Sequence[Sequence[Any]],
        lengths: Sequence[int],
        trees: Sequence[Tree | None],
    ) -> mx.array:
        """`by_layer` has each request's cache for each layer, and `lengths` its new tokens."""
        shape, dtype = x.shape, x.dtype
        step = max(1, MAX_JOINED_CACHES // len(lengths))
        if any(map(outgrows, by_layer[0], lengths)):
            step = 1  # or all the joined layers' buffers would be held twice at once
        for first in range(0, len(by_layer), step):
            run, updated = slice(first, first + step), list[Any]()
            buffers, prefixes = list[Any](), list[Any]()
            args: list[float] = [shape[0], len(lengths), *lengths]
            args += chain.from_iterable(map(tree_args, trees))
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
            *buffers, x = self.call(
                "decoder_layers", *launch, inputs, ((shape, dtype),), args, len(buffers)
            )
            for cache, keys, values in zip(updated, buffers[::2], buffers[1::2], strict=True):
                cache.keys, cache.values = keys, values
        return x

    def _layer_launch(
        self, x: mx.array, layer: DecoderLayer, query_length: int, tree: Tree | None
    ) -> Launch | None:
        (batch, length, width), dtype, (norms, weights, head_size, _, _) = x.shape, x.dtype, layer
        *sizes, last = (len(weight.matrix) for weight in weights[:4])
        parts = (
            linear_case("linear", dtype, batch * length, width, norms[0], weights[:3]),
            attention_case(dtype, query_length, tree, head_size, *sizes),
            linear_case("linear", dtype, batch * length, sizes[0], None, weights[3:4]),
        )
        chosen = last == width and all(map(self.chosen.get, parts))
        return self._feed_forward_launch(x, norms[1], *weights[4:]) if chosen else None

    def add_feed_forward(
        self, x: mx.array, norm: Norm, gate: Weight, up: Weight, down: Weight
    ) -> mx.array:
        if not (launch := self._feed_forward_launch(x, norm, gate, up, down)):
            return super().add_feed_forward(x, norm, gate, up, down)
        inputs = x, norm.gain, *weight_slots((gate, up, down))
        return self.call("add_feed_forward", *launch, inputs, ((x.shape, x.dtype),), (norm.eps,))[0]

    def _feed_forward_launch(
        self, x: mx.array, norm: Norm, gate: Weight, up: Weight, down: Weight
    ) -> Launch | None:
        *outer, width = x.shape
        dtype, tokens = x.dtype, math.prod(outer)
        first = linear_case("swiglu", dtype, tokens, width, norm, (gate, up))
        second = linear_case("linear", dtype, tokens, len(gate.matrix), None, (down,))
        fits = tokens <= MAX_JOINED_TOKENS and len(down.matrix) == width
        return self.chosen.get(first) if fits and self.chosen.get(second) else None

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
        return self.call("product", self.threads, (a, b), outputs, args)[0]

    def softmax(self, x: mx.array) -> mx.array:
        return self._change_rows("softmax", x) if _is_dense(x) else super().softmax(x)

    def sigmoid(self, x: mx.array) -> mx.array:
        return self._change_rows("sigmoid", x) if _is_dense(x) else super().sigmoid(x)

    def _change_rows(self, op: str, x: mx.array) -> mx.array:
        return self.call(op, self.threads, (x,), ((x.shape, x.dtype),), ())[0]


def _thread_count() -> int:
    text = os.environ.get("MLX_MTP_THREADS")
    if not text:
        return min(len(os.sched_getaffinity(0)), MAX_THREADS)
    if not text.isdecimal() or not 1 <= int(text) <= 64:
        raise MTPError(f"MLX_MTP_THREADS is {text!r}; set it to a number from 1 to 64")
    return int(text)


def _is_dense(x: mx.array) -> bool:
    return x.dtype == mx.float32 and x.ndim > 1 and x.size > 0
