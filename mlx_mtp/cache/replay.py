"""Rolls a recurrent state back, by running the accepted tokens again from the state before them."""

from collections.abc import Callable
from typing import Any

import mlx.core as mx
from mlx.utils import tree_map
from mlx_lm.models.cache import ArraysCache

from ..kernels import Tree

_CALLS = "calls_to_replay"  # an attribute that a cache has only during a pass with drafts


def note_call(function: Callable[..., Any], args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
    """For a layer, before a call that advances its cache. Arrays are `[1, tokens, ...]`."""
    for value in (*args, *kwargs.values()):
        if type(value) is ArraysCache and hasattr(value, _CALLS):
            getattr(value, _CALLS).append((function, args, kwargs))


class Replay:
    """For mlx-lm's `ArraysCache`, in a model whose layers all use `note_call`.

    A replay is lazy, so it runs as part of the next pass. A pass that is accepted whole needs none.
    """

    def __init__(self, cache: ArraysCache) -> None:
        self.cache = cache
        self.begin(0, None)

    def begin(self, tokens: int, drafts: Tree | None) -> None:
        self.held, self.before, self.calls = tokens, list(self.cache.cache), list[Any]()
        if drafts:
            setattr(self.cache, _CALLS, self.calls)

    def keep(self, count: int) -> None:
        def kept(value: Any) -> Any:
            return value[:, :count] if isinstance(value, mx.array) else value

        vars(self.cache).pop(_CALLS, None)
        if count < self.held:
            self.held, self.cache.cache = count, list(self.before)
            for function, args, kwargs in self.calls if count else ():
                function(*map(kept, args), **tree_map(kept, kwargs))
