"""What the Metal and CUDA backends share: their programs, merged projections and traces."""

import functools
from collections.abc import Callable, Sequence
from itertools import pairwise
from operator import itemgetter
from typing import Any, ClassVar

import mlx.core as mx
from mlx.utils import tree_map

from ..backend import Backend
from ..cases import token_bucket, tokens_of
from ..operands import DecoderLayers, Norm, Weight, WindowMask, merged_start, stock_mask
from ..reference import Kernels, T
from .linear import Program
from .sources import Sources
from .tracing import traced

SUBMIT_EVERY = 4  # layers


def _project(kernels: Kernels, x: mx.array, norm: Norm, *weights: Weight) -> list[mx.array]:
    return kernels.linear(x, weights, norm)


def _between_attentions(
    kernels: Kernels,
    x: mx.array,
    out: mx.array,
    norm: Norm,
    next_norm: Norm | None,
    *weights: Weight,
) -> list[mx.array]:
    """The rest of a Llama layer. Returns its output, and any next one's three projections."""
    projection, gate, up, down, *qkv = weights
    x, normed = kernels.add_norm(x, kernels.matmul(out, projection), norm)
    y = kernels.matmul(kernels.swiglu(normed, gate, up), down)
    if next_norm is None:
        return [x + y]
    x, normed = kernels.add_norm(x, y, next_norm)
    return [x, *kernels.linear(normed, qkv)]


class GpuKernels(Backend):
    sources: Sources
    merges = True
    switches: ClassVar[Sequence[str]] = ("merge", "trace", "submit")

    def __init__(self) -> None:
        super().__init__()
        self.version = self.sources.version()
        self.program = functools.cache(lambda name: self.build(**self.sources.spec(name)))

    def build(self, **spec: Any) -> Program:
        """Make a kernel object. MLX compiles each variant when it first runs."""
        raise NotImplementedError

    def is_on(self, name: str, tokens: int) -> bool:
        """None is for a prompt: those come in too many sizes, and gain little."""
        return tokens <= self.max_decode_tokens and name in self.plan_for(token_bucket(tokens))

    def submit_every(self, tokens: int) -> int:
        return SUBMIT_EVERY * self.is_on("submit", tokens)

    def compiled(self, function: Callable[..., T], x: mx.array, *operands: Any) -> T:
        if self.is_on("trace", tokens_of(x)):
            traces, undecided = self.derived, self.undecided
            replay = traces.get(function) or traces.setdefault(function, traced(function, self))
            result = replay(x, *operands)
            if self.undecided == undecided:
                return result
            # The trace met a kernel that has yet to be checked. A plain call will check it.
            traces.pop(function, None)
        return function(self, x, *operands)

    def linear(
        self,
        x: mx.array,
        weights: Sequence[Weight],
        norm: Norm | None = None,
        residual: mx.array | None = None,
    ) -> list[mx.array]:
        """Merged weights take one product, and its outputs are views of that."""
        if residual is not None or not self.is_on("merge", tokens_of(x)):
            return super().linear(x, weights, norm, residual)
        x, outputs = self.rms_norm(x, norm) if norm else x, list[mx.array]()
        while rest := weights[len(outputs) :]:
            if merged := merged_start(rest):
                outputs += mx.split(self.matmul(x, merged.whole), merged.starts, axis=-1)
            else:
                outputs.append(self.matmul(x, rest[0]))
        return outputs

    def decoder_layers(
        self, x: mx.array, layers: DecoderLayers, caches: Sequence[Any], mask: Any
    ) -> mx.array:
        """A small model waits for the host, so all that lies between two attentions is a trace."""
        heads = self.compiled(_project, x, layers[0].norms[0], *layers[0].weights[:3])
        for layer, cache, following in zip(layers, caches, [*layers[1:], None], strict=True):
            (queries, keys, values), (_, _, size, rope, scale) = heads, layer
            out = self.attention(queries, keys, values, cache, size, rope, scale, mask)
            norm, weights = (following.norms[0], following.weights[:3]) if following else (None, ())
            operands = layer.norms[1], norm, *layer.weights[3:], *weights
            x, *heads = self.compiled(_between_attentions, x, out, *operands)
        return x

    def add_feed_forward(
        self, x: mx.array, norm: Norm, gate: Weight, up: Weight, down: Weight
    ) -> mx.array:
        return self.compiled(Kernels.add_feed_forward, x, norm, gate, up, down)

    def attend_in_parts(
        self, queries: mx.array, keys: Any, values: Any, scale: float, mask: Any, most: int
    ) -> mx.array:
        """Stock attention, in calls of at `most` so many tokens, on the keys they can see."""
        length, window = queries.shape[2], isinstance(mask, WindowMask) and mask.window
        if length <= most:
            return Kernels.attend(self, queries, keys, values, None, scale, mask)
        count, outputs, mask = -(-length // most), [], stock_mask(mask, keys)
        earlier = (keys if isinstance(keys, mx.array) else keys[0]).shape[2] - length
        starts = [length * index // count for index in range(count)]
        if most > self.max_decode_tokens:  # a prompt is paid for by whole tiles
            starts = [*range(0, length, most)]
        for start, stop in pairwise([*starts, length]):
            first = max(0, earlier + start + 1 - window) if window else 0
            seen, own = slice(first, earlier + stop if window or type(mask) is str else None), mask
            if isinstance(mask, str):  # which lines the last query up with the last key
                own = mask if stop - start > 1 else None
            elif mask is not None and mask.ndim > 1 and mask.shape[-2] > 1:
                own = mask[..., start:stop, seen]
            k, v = tree_map(itemgetter((..., seen, slice(None))), (keys, values))
            outputs.append(Kernels.attend(self, queries[:, :, start:stop], k, v, None, scale, own))
        return mx.concatenate(outputs, axis=2)
