"""Says which calls the C++ kernels take, and puts them into the graph.

The kernels trust their inputs, so every shape is checked in `launches`, once per case.
"""

import ctypes
import math
import os
from collections.abc import Sequence
from typing import Any

import mlx.core as mx
import mlx.nn as nn
from mlx_lm.models.cache import KVCache
from mlx_lm.models.rope_utils import Llama3RoPE

from ...errors import MTPError
from ..backend import Backend, Case, Launch, row_band
from ..operands import DeltaRows, Norm, PickRule, TailCache, Weight
from ..picking import split_key
from ..reference import Rope
from .build import NATIVE, load_bridge, load_kernels

FLOATS = (mx.float32, mx.float16, mx.bfloat16)
BLOCK = 32  # what the widest vectors decode at a time
MAX_HEAD_SIZE = 512
MAX_THREADS = 16  # memory, not arithmetic, is the limit beyond this


class CpuKernels(Backend):
    """A launch is `(threads,)`. No result depends on it."""

    name = "cpu"

    def __init__(self, target: str = NATIVE) -> None:
        super().__init__()
        self.threads = _thread_count()
        self._call = load_bridge()
        library, version = load_kernels(target)
        self.version = f"{version}-{self.threads}"
        names = (*_TAKES, "append", "product", "softmax", "sigmoid")
        self._kernel = {name: ctypes.cast(library[name], ctypes.c_void_p).value for name in names}

    def launches(self, case: Case) -> Sequence[Launch]:
        if not _TAKES[case.op](*case.shape):
            return ()
        return [(n,) for n in dict.fromkeys((self.threads, max(1, self.threads // 2), 1))]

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
        inputs = [x, gain, *extra]
        shape: list[Any] = [x.dtype, width, gain is not None and (gain.dtype, gain.shape)]
        for matrix, bias, scales, biases, bits, group_size in weights:
            inputs += matrix, bias, scales, biases
            dtype = (matrix if scales is None else scales).dtype
            shape.append((dtype, bits, group_size, *matrix.shape))
        launch = self.choose(Case(op, tuple(shape), row_band(x.size // (width or 1))))
        return self._call(self._kernel[op], *launch, inputs, outputs, (eps,)) if launch else None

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
    ) -> mx.array:
        batch, rows, width = queries.shape
        periods, turning = _rope_settings(rope)
        causal = isinstance(mask, str) or (mask is None and rows == 1)
        prefix = cache.prefix if type(cache) is TailCache else _NO_PREFIX
        launch = None
        if causal and turning and type(cache) in (KVCache, TailCache):
            position = prefix.offset + cache.offset
            held = {c.keys.dtype for c in (cache, prefix) if c.keys is not None}
            uniform = held <= {queries.dtype} and queries.dtype == keys.dtype == values.dtype
            shape = (queries.dtype, head_size, width, keys.shape[-1], values.shape[-1])
            if uniform:
                launch = self.choose(Case("attention", shape, row_band(rows)))
        if not launch:
            return super().attention(queries, keys, values, cache, head_size, rope, scale, mask)

        heads = keys.shape[-1] // head_size
        _reserve(cache, (batch, heads, rows, head_size), keys.dtype)
        append, turn, held_rows = self._kernel["append"], (position, *turning, batch), cache.offset
        [cache.keys] = self._call(append, 1, (cache.keys, keys, periods), (), (*turn, held_rows))
        no_turn = (0, 0, 1, 1, batch, held_rows)
        [cache.values] = self._call(append, 1, (cache.values, values, None), (), no_turn)
        cache.offset += rows
        return self._call(
            self._kernel["attention"],
            *launch,
            (queries, periods, prefix.keys, prefix.values, cache.keys, cache.values),
            ((queries.shape, queries.dtype),),
            (*turn, prefix.offset, cache.offset, heads, scale),
        )[0]

    def gated_delta(
        self,
        state: mx.array,
        past: DeltaRows | None,
        kept: int,
        queries: mx.array,
        rows: DeltaRows,
        commit: bool,
    ) -> tuple[mx.array, mx.array]:
        shape = (queries.dtype, state.dtype, queries.shape[2], *state.shape)
        launch = self.choose(Case("gated_delta", shape, row_band(queries.shape[1])))
        if not launch:
            return super().gated_delta(state, past, kept, queries, rows, commit)
        out, state = self._call(
            self._kernel["gated_delta"],
            *launch,
            (state, queries, *rows, *(past or (None,) * 4)),
            ((rows.values.shape, queries.dtype), (state.shape, state.dtype)),
            (kept if past else 0, int(commit)),
        )
        return out, state

    def pick(
        self, logits: mx.array, rule: PickRule, keys: Sequence[int], ids: mx.array | None = None
    ) -> tuple[mx.array, mx.array]:
        rows, size = logits.shape
        launch = self.choose(Case("pick", (logits.dtype, size), row_band(rows)))
        if not launch:
            return super().pick(logits, rule, keys, ids)
        words = [word for key in keys for word in split_key(key)]
        outputs = (((rows,), mx.uint32), (logits.shape, mx.float32))
        tokens, logprobs = self._call(
            self._kernel["pick"], *launch, (logits, ids), outputs, (*rule, *words)
        )
        return tokens, logprobs

    def product(
        self, a: mx.array, b: mx.array, turn_a: bool = False, turn_b: bool = False
    ) -> mx.array:
        (rows, depth), (terms, cols) = (
            x.shape[-2:][:: -1 if turn else 1] for x, turn in ((a, turn_a), (b, turn_b))
        )
        stack = a.shape[:-2]
        if not (_is_dense(a) and _is_dense(b) and depth == terms and stack == b.shape[:-2]):
            return super().product(a, b, turn_a, turn_b)
        outputs, args = (((*stack, rows, cols), mx.float32),), (math.prod(stack), turn_a, turn_b)
        return self._call(self._kernel["product"], self.threads, (a, b), outputs, args)[0]

    def softmax(self, x: mx.array) -> mx.array:
        return self._change_rows("softmax", x) if _is_dense(x) else super().softmax(x)

    def sigmoid(self, x: mx.array) -> mx.array:
        return self._change_rows("sigmoid", x) if _is_dense(x) else super().sigmoid(x)

    def _change_rows(self, op: str, x: mx.array) -> mx.array:
        return self._call(self._kernel[op], self.threads, (x,), ((x.shape, x.dtype),), ())[0]


_NO_PREFIX = KVCache()


def _thread_count() -> int:
    text = os.environ.get("MLX_MTP_THREADS")
    if not text:
        return min(len(os.sched_getaffinity(0)), MAX_THREADS)
    if not text.isdecimal() or not 1 <= int(text) <= 64:
        raise MTPError(f"MLX_MTP_THREADS is {text!r}; set it to a number from 1 to 64")
    return int(text)


def _rope_settings(rope: Any) -> tuple[mx.array | None, tuple[float, ...]]:
    """Periods, and (dims, base, scale). The second is empty for a rope that the kernel lacks."""
    if type(rope) is nn.RoPE and not rope.traditional:
        return None, (rope.dims, rope.base, rope.scale)
    if type(rope) is Llama3RoPE and not rope.traditional:
        return rope._freqs, (rope.dims, 1, 1)
    return None, ()


def _reserve(cache: Any, shape: tuple[int, ...], dtype: mx.Dtype) -> None:
    """Have the cache grow, in its own way, until rows of `shape` fit."""
    if cache.keys is None or cache.offset + shape[2] > cache.keys.shape[2]:
        blank = mx.zeros(shape, dtype)
        cache.update_and_fetch(blank, blank)
        cache.trim(shape[2])


def _is_dense(x: mx.array) -> bool:
    return x.dtype == mx.float32 and x.ndim > 1 and x.size > 0


def _promotes_to(dtype: mx.Dtype, other: mx.Dtype) -> bool:
    return other in FLOATS and dtype in (other, mx.float32)


def _takes_norm(dtype: mx.Dtype, width: int, gain: mx.Dtype, gain_shape: tuple[int, ...]) -> bool:
    return _promotes_to(dtype, gain) and gain_shape == (width,) and width % BLOCK == 0


def _takes_linear(dtype: mx.Dtype, width: int, norm: Any, *weights: tuple[Any, ...]) -> bool:
    kind, bits, _ = packing = weights[0][:3]
    return (
        _promotes_to(dtype, kind)
        and bits in (0, 4, 8)
        and width % BLOCK == 0 < width
        and (not norm or _takes_norm(dtype, width, *norm))
        and all(w[:3] == packing and w[4:] == (width * (bits or 32) // 32,) for w in weights)
    )


def _takes_attention(dtype: mx.Dtype, size: int, queries: int, keys: int, values: int) -> bool:
    fits = size % BLOCK == 0 and size <= MAX_HEAD_SIZE
    return dtype in FLOATS and fits and keys == values and queries % keys == keys % size == 0


def _takes_gated_delta(dtype: mx.Dtype, state: mx.Dtype, key_heads: int, *shape: int) -> bool:
    batch, heads, _, key_size = shape
    fits = batch == 1 and key_size % BLOCK == heads % key_heads == 0
    return dtype in FLOATS and state == mx.float32 and fits


_TAKES: dict[str, Any] = {
    "rms_norm": _takes_norm,
    "linear": _takes_linear,
    "swiglu": lambda *shape: _takes_linear(*shape) and shape[3][3] == shape[4][3],
    "attention": _takes_attention,
    "gated_delta": _takes_gated_delta,
    "pick": lambda dtype, size: dtype in FLOATS and size > 0,
}
