"""A tree of tokens in one pass: where each token lies, and what it attends to.

The tokens are the rows of the pass, and of the cache, in any order that puts parents first. Each
one must come out as if the text had been its ancestors alone. So its position is its depth, and
it sees the cached text, its ancestors and itself.
"""

from collections.abc import Callable
from dataclasses import dataclass, field
from functools import cache, cached_property
from typing import Any

import mlx.core as mx
import numpy as np


@dataclass(frozen=True)
class Tree:
    parents: tuple[int, ...]  # each row's; -1 for a row that directly follows the cached text

    @staticmethod
    @cache
    def chain(rows: int) -> "Tree":
        return Tree(tuple(range(-1, rows - 1)))

    def __len__(self) -> int:
        return len(self.parents)

    @cached_property
    def is_chain(self) -> bool:
        return self == Tree.chain(len(self))

    @cached_property
    def paths(self) -> list[list[int]]:
        """For each row, the rows from the top of the tree down to it."""
        paths: list[list[int]] = []
        for row, parent in enumerate(self.parents):
            paths.append([*paths[parent], row] if parent >= 0 else [row])
        return paths

    @cached_property
    def depths(self) -> list[int]:
        return [len(path) - 1 for path in self.paths]

    @cached_property
    def path_bits(self) -> list[int]:
        """`paths` for a kernel, with a bit for each row."""
        return [sum(1 << row for row in path) for path in self.paths]

    def lookback(self, count: int) -> list[list[int]]:
        """The last `count` tokens of each row's path. The cached text's count back from -1."""
        return [[*range(-count, 0), *path][-count:] for path in self.paths]

    @property
    def leaves(self) -> list[int]:
        return sorted({*range(len(self))} - {*self.parents})


# A tree may grow over several passes. Then a pass's tokens are the tree's last rows, and the
# earlier ones are in the cache.


@dataclass(frozen=True)
class TreeRope:
    """A RoPE that turns each token by its depth in the tree, and not by its place in the cache."""

    rope: Callable[..., mx.array]
    tree: Tree

    def positions(self, tokens: int, offset: int) -> list[int]:
        top = offset + tokens - len(self.tree)
        return [top + depth for depth in self.tree.depths[-tokens:]]

    def __call__(self, x: mx.array, offset: Any) -> mx.array:
        positions = mx.array(self.positions(x.shape[2], offset))
        # MLX takes one offset for each member of a batch, so the tokens go as a batch.
        return self.rope(x.swapaxes(0, 2), offset=positions).swapaxes(0, 2)


@dataclass(frozen=True)
class TreeMask:
    """For the last `tokens` rows of a tree, whose rows are the last keys."""

    tree: Tree
    tokens: int
    window: int | None = None  # a query sees so many positions, its own included
    _arrays: dict[int, mx.array] = field(default_factory=dict, compare=False)

    def array(self, keys: int) -> mx.array:
        """`[tokens, keys]`, as MLX takes it. All layers of a pass share it."""
        if keys not in self._arrays:
            top = keys - len(self.tree)
            seen = np.zeros((self.tokens, keys), bool)
            seen[:, :top] = True
            for own, path in zip(seen, self.tree.paths[-self.tokens :], strict=True):
                own[top:][path] = True
            if self.window:
                positions = np.concatenate([np.arange(top), top + np.array(self.tree.depths)])
                seen &= positions[-self.tokens :, None] - positions < self.window
            self._arrays[keys] = mx.array(seen)
        return self._arrays[keys]
