"""One request's guesses for one pass."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from typing import cast

import mlx.core as mx

from ..kernels import Tree
from ..sampling import Token

Path = tuple[int, ...]  # tokens that may follow the text
Branches = dict[Path, float]  # the chance that the text goes on so


@dataclass
class Draft:
    """Row 0 of the pass is the request's last token, and row `i + 1` is `tokens[i]`."""

    tokens: mx.array | None = None  # uint32, which the device may still be computing
    tree: Tree | None = None  # of the pass's rows
    branches: Branches = field(default_factory=dict)  # all that its drafter thought of

    @classmethod
    def chain(cls, tokens: mx.array) -> "Draft":
        return cls(tokens, Tree.chain(1 + len(tokens)))

    @classmethod
    def of(cls, paths: Iterable[Sequence[int]]) -> "Draft":
        """The tree that has these paths. The first ones come first, depth before breadth.

        So the likeliest path is the pass's first rows, which stay where they are in the caches.
        """
        ranks: dict[Path, tuple[int, ...]] = {(): ()}
        for path in paths:
            for end in range(1, len(path) + 1):
                ranks.setdefault(node := tuple(path[:end]), (*ranks[node[:-1]], len(ranks)))
        rows = {node: row for row, node in enumerate(sorted(ranks, key=ranks.__getitem__))}
        if not (nodes := [*rows][1:]):
            return cls()
        tree = Tree((-1, *(rows[node[:-1]] for node in nodes)))
        return cls(mx.array([node[-1] for node in nodes], mx.uint32), tree)

    def __len__(self) -> int:
        return 0 if self.tokens is None else len(self.tokens)

    @property
    def depth(self) -> int:
        return max(self.tree.depths) if self.tree else 0

    @cached_property
    def ids(self) -> list[int]:
        return [] if self.tokens is None else cast(list[int], self.tokens.tolist())

    def child(self, row: int, token: Token) -> int | None:
        """The row that follows `row` and holds `token`, if there is one."""
        for child, parent in enumerate(self.tree.parents if self.tree else ()):
            if parent == row and self.ids[child - 1] == token.id:
                return child
        return None

    def first_chain(self) -> "Draft":
        """For a model or a cache that cannot take a tree."""
        if self.tree is None or self.tree.is_chain:
            return self
        return Draft.of([self.ids[: self.tree.leaves[0]]])
