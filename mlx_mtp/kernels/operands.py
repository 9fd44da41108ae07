"""What the kernel operations take, besides plain arrays."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property
from itertools import accumulate
from operator import is_
from typing import Any, NamedTuple

import mlx.core as mx
from mlx_lm.models.cache import KVCache

from .tree import Tree, TreeMask, TreeRope


class Layout(NamedTuple):
    """All that a kernel's case needs to know of a `Weight`."""

    dtype: mx.Dtype | None  # of a plain matrix or of the scales; None if the biases have another
    bits: int
    group_size: int
    shape: tuple[int, ...]  # unpacked


class _WeightFields(NamedTuple):
    matrix: mx.array
    bias: mx.array | None = None
    scales: mx.array | None = None
    biases: mx.array | None = None
    bits: int = 0  # 0 when not quantised
    group_size: int = 0
    mode: str = "affine"  # the other modes, such as mxfp4, have no `biases`


class Weight(_WeightFields):
    """A linear layer's `(outputs, inputs)` matrix: plain, or in one of MLX's quantisations.

    Routed experts have a stack of them.
    """

    merged: "Merged | None" = None  # set on the first of several that are rows of one matrix

    def __deepcopy__(self, memo: object) -> "Weight":
        """MLX cannot copy the type in a layout."""
        return self

    @cached_property
    def layout(self) -> Layout:
        matrix, _, scales, biases, bits, group_size, _ = self
        dtype = (matrix if scales is None else scales).dtype
        *outer, words = matrix.shape
        shape = *outer, words * 32 // (bits or 32)
        alike = biases is None or biases.dtype == dtype
        return Layout(dtype if alike else None, bits, group_size, shape)

    def rows(self, outputs: mx.array | slice) -> "Weight":
        """The layer that computes only these outputs."""
        bias, scales, biases = (
            None if part is None else part[outputs]
            for part in (self.bias, self.scales, self.biases)
        )
        return self._replace(matrix=self.matrix[outputs], bias=bias, scales=scales, biases=biases)


class Merged(NamedTuple):
    """A matrix whose rows are those of a first weight, and then those of `others`."""

    whole: Weight
    others: tuple[Weight, ...]
    starts: list[int]  # the first row of each of the others


def merged_start(weights: Sequence[Weight]) -> Merged | None:
    """The matrix that the first few of `weights` are rows of, if none has been replaced since."""
    merged = weights[0].merged
    if merged is None or len(weights) <= len(merged.others):
        return None
    return merged if all(map(is_, merged.others, weights[1:])) else None


class Norm(NamedTuple):
    """An RMS norm over the last axis."""

    gain: mx.array
    eps: float


class SigmoidRouter(NamedTuple):
    """How DeepSeek, GLM and Nemotron choose experts. The fields are in mlx-lm's order."""

    bias: mx.array  # for each expert: it counts in the choice, but not in the score
    top_k: int
    groups: int
    kept_groups: int
    scale: float
    normalise: bool


class DeltaWrites(NamedTuple):
    """What some tokens write into a gated-delta state."""

    keys: mx.array  # (1, tokens, key heads, key size)
    values: mx.array  # (1, tokens, value heads, value size)
    decay: mx.array  # (1, tokens, value heads), float32
    beta: mx.array  # (1, tokens, value heads)

    def first(self, count: int) -> "DeltaWrites":
        return DeltaWrites(*(part[:, :count] for part in self))


class DeltaInputs(NamedTuple):
    """What a gated-delta layer's input projections give, named as in its checkpoints."""

    qkv: mx.array  # (1, tokens, channels): all queries, then all keys, then all values
    z: mx.array  # (1, tokens, value heads * value size): the output's gate
    b: mx.array  # (1, tokens, value heads): how strongly a token writes
    a: mx.array  # (1, tokens, value heads): how much of the state it forgets

    def first(self, count: int) -> "DeltaInputs":
        return DeltaInputs(*(part[:, :count] for part in self))

    def rows(self, rows: list[int]) -> "DeltaInputs":
        index = mx.array(rows)
        return DeltaInputs(*(mx.take(part, index, axis=1) for part in self))


class DeltaSpan(NamedTuple):
    """One request's part of the arrays of a gated-delta layer's batch."""

    slot: int  # of its state and its window
    past_start: int
    accepted: int
    start: int
    tokens: int
    commit: bool


class DeltaWeights(NamedTuple):
    """A gated-delta layer's parameters between its projections. The arrays are contiguous."""

    conv: mx.array  # (channels, taps, 1)
    a_log: mx.array  # (value heads,)
    dt_bias: mx.array  # (value heads,)
    norm: Norm  # over a value head
    key_size: int


class SamplingParams(NamedTuple):
    """How a token is sampled from logits. The fields mean what they mean in mlx-lm."""

    temp: float = 0.0
    top_p: float = 0.0
    min_p: float = 0.0
    min_tokens_to_keep: int = 1
    top_k: int = 0

    @property
    def filters(self) -> bool:
        return self.temp > 0 and (0 < self.top_p < 1 or self.min_p > 0 or self.top_k > 0)


class WindowMask(NamedTuple):
    """Each query sees its own token and those before it, `window` in all.

    A kernel needs only that number, and `stock`, the same mask as MLX takes it, is then never run.
    """

    stock: mx.array | str
    window: int


Mask = WindowMask | TreeMask | mx.array | str | None


def stock_mask(mask: Mask, keys: Any) -> mx.array | str | None:
    """As MLX takes it, over these keys, which may be quantised."""
    if isinstance(mask, TreeMask):
        return mask.array((keys if isinstance(keys, mx.array) else keys[0]).shape[-2])
    return mask.stock if isinstance(mask, WindowMask) else mask


def packing_of(keys: Any, head_size: int) -> tuple[int, int]:
    """The bits and the group size of keys that a quantised cache handed out. Else zeros."""
    if isinstance(keys, mx.array):
        return 0, 0
    return keys[0].shape[-1] * 32 // head_size, head_size // keys[1].shape[-1]


class TailCache(KVCache):
    """A few provisional tokens that follow those of `prefix`, which stays untouched.

    A buffer that a queued operation still reads cannot be written in place, so chained draft
    steps that appended to the head's own cache would copy all of it each time.
    """

    step = 16

    def __init__(self, prefix: Any) -> None:
        super().__init__()
        self.prefix = prefix


Rope = Callable[..., mx.array]


@dataclass(frozen=True)
class ShiftedRope:
    """A RoPE for tokens whose positions lie `shift` beyond their places in the cache."""

    rope: Rope
    shift: int

    def __call__(self, x: mx.array, offset: Any) -> mx.array:
        return self.rope(x, offset=offset + self.shift)


def unshifted(rope: Any) -> tuple[Any, int]:
    """The model's own RoPE, which a kernel may know, and what to add to each position."""
    return (rope.rope, rope.shift) if type(rope) is ShiftedRope else (rope, 0)


class DecoderLayer(NamedTuple):
    """A Llama layer's parameters."""

    norms: tuple[Norm, Norm]
    weights: Sequence[Weight]  # the query, key, value, output, gate, up and down ones
    head_size: int
    rope: Rope
    scale: float


class DecoderLayers(tuple[DecoderLayer, ...]):
    """Consecutive layers. While this is kept, a backend need not look at their arrays again."""

    derived: Any = None  # what the backend has made of them

    @cached_property
    def singles(self) -> list["DecoderLayers"]:
        return [DecoderLayers([layer]) for layer in self]


class Placement:
    """How one request's tokens attend in a pass. This is for a chain of text."""

    def rope(self, own: Rope) -> Rope:
        return own

    def mask(self, own: Mask, window: int | None) -> Mask:
        return own


@dataclass
class TreePlacement(Placement):
    """For the last `tokens` rows of a tree, which follows a text that has the placement `text`."""

    tree: Tree
    tokens: int
    text: Placement

    def rope(self, own: Rope) -> Rope:
        return TreeRope(self.text.rope(own), self.tree)

    def mask(self, own: Mask, window: int | None) -> Mask:
        return TreeMask(self.tree, self.tokens, window)


class PackedCache:
    """One layer's caches for a pass whose input holds the tokens of several requests, end to end.

    Linear layers take that input whole. Whatever reads a cache runs on each request's own part.
    """

    __slots__ = ("caches", "lengths", "placements")

    def __init__(
        self, caches: Sequence[Any], lengths: Sequence[int], placements: Sequence[Placement] = ()
    ) -> None:
        """There are no `placements` if all the requests are chains of text."""
        self.caches, self.lengths, self.placements = caches, lengths, placements

    def __getitem__(self, part: int) -> "PackedCache":
        """For a layer that has a `CacheList`."""
        return PackedCache([cache[part] for cache in self.caches], self.lengths, self.placements)

    def make_mask(self, _: int, **options: Any) -> list[Any]:
        """A mask for each request. mlx-lm's models ask for it, and hand it to the layer unread."""
        masks = [
            cache.make_mask(length, **options) if hasattr(cache, "make_mask") else None
            for cache, length in zip(self.caches, self.lengths, strict=True)
        ]
        for index, placement in enumerate(self.placements):
            masks[index] = placement.mask(masks[index], options.get("window_size"))
        return masks

    def ropes(self, rope: Rope) -> list[Rope]:
        """What takes the place of the layer's `rope` for each request."""
        return [placement.rope(rope) for placement in self.placements] or [rope] * len(self.caches)

    def split(self, *arrays: mx.array) -> Iterator[tuple[Any, ...]]:
        """For each request, its part of each `(1, tokens, ...)` array, and then its cache."""
        starts = list(accumulate(self.lengths[:-1]))
        return zip(*(mx.split(x, starts, axis=1) for x in arrays), self.caches, strict=True)


def next_position(cache: Any) -> Any:
    """The position of the next token that `cache` takes: an int, or an array for a batch."""
    if cache is None:
        return 0
    return cache.prefix.offset + cache.offset if type(cache) is TailCache else cache.offset
