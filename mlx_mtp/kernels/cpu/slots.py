"""Turns weights, ropes and caches into the input slots and arguments of the C++ kernels."""

from collections.abc import Callable, Sequence
from typing import Any

import mlx.core as mx
from mlx_lm.models.cache import KVCache
from mlx_lm.models.rope_utils import Llama3RoPE

from ..operands import DecoderLayers, TailCache, Weight, unshifted
from ..tree import Tree, TreeMask, TreeRope

_NO_PREFIX = KVCache()
MAX_TREE_ROWS = 128  # as in tensor.h


def weight_slots(weights: Sequence[Weight]) -> list[Any]:
    return [part for weight in weights for part in weight[:4]]


def prefix_of(cache: Any) -> Any:
    """The cache of the tokens that come before those of `cache`."""
    return cache.prefix if type(cache) is TailCache else _NO_PREFIX


def outgrows(cache: Any, tokens: int) -> bool:
    """Whether so many more tokens make `cache` replace its buffers."""
    return cache.keys is not None and cache.offset + tokens > cache.keys.shape[2]


def advance(cache: Any, shape: tuple[int, ...], dtype: mx.Dtype) -> Any:
    """Count the new tokens of `shape` into `cache`, which grows in its own way if they do not fit.

    Returns its prefix.
    """
    if cache.keys is None or outgrows(cache, shape[2]):
        blank = mx.zeros(shape, dtype)
        cache.update_and_fetch(blank, blank)
    else:
        cache.offset += shape[2]
    return prefix_of(cache)


def tree_of(mask: Any) -> Tree | None:
    return mask.tree if type(mask) is TreeMask else None


def tree_args(tree: Tree | None) -> tuple[int, ...]:
    assert tree is None or len(tree) <= MAX_TREE_ROWS
    return (len(tree), *tree.parents) if tree else (0,)


def own_rope(rope: Any) -> tuple[Any, int]:
    """The model's RoPE and its shift. The kernels take a tree's depths from its mask."""
    return unshifted(rope.rope if type(rope) is TreeRope else rope)


def rope_operands(rope: Any) -> tuple[Any, ...]:
    """Its periods if it has them, its shift, and the kernels' other three arguments."""
    rope, shift = own_rope(rope)
    if type(rope) is Llama3RoPE:
        return rope._freqs, shift, rope.dims, 1, 1
    return None, shift, rope.dims, rope.base, rope.scale


class BoundLayers:
    """What the `decoder_layers` kernel is given for each layer, in every pass alike."""

    def __init__(self, layers: DecoderLayers, bind: Callable[[list[Any]], list[Any]]) -> None:
        self.heads, self.inputs, self.args, kinds = [], [], [], set()
        for norms, weights, size, rope, scale in layers:
            gains, (periods, *turning) = [norm.gain for norm in norms], rope_operands(rope)
            layouts = [weight.layout for weight in weights]
            heads = layouts[1].shape[0] // size
            kinds.add((size, *[(gain.dtype, gain.shape) for gain in gains], *layouts))
            self.heads.append((heads, size))
            self.inputs.append(bind([periods, *gains, *weight_slots(weights)]))
            self.args.append((norms[0].eps, norms[1].eps, *turning, heads, scale))
        self.kinds = frozenset(kinds)
