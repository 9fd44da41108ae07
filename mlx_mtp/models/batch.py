"""One pass of a model for several requests, whose tokens lie end to end with no padding."""

from collections.abc import Callable, Sequence
from itertools import accumulate
from typing import Any, NamedTuple

import mlx.core as mx

from ..cache import Caches
from ..kernels import PackedCache, Placement, Tree, TreePlacement

Hidden = dict[int, mx.array]  # [1, tokens, width], by the layer that it leaves


class Segment(NamedTuple):
    """One request's part of a pass."""

    tokens: mx.array  # [tokens]
    caches: Caches
    drafts: Tree | None = None  # how the tokens hang together, if some may be rolled back
    placement: Placement | None = None  # None for plain text
    embeddings: mx.array | None = None  # [1, tokens, width]; in place of the tokens' own


class Forward(NamedTuple):
    """What a pass gives one request."""

    logits: mx.array | None  # [tokens, vocabulary]
    hidden: Hidden


class Batch:
    """What the model is called with. Making one begins the pass in each request's caches."""

    def __init__(self, segments: Sequence[Segment]) -> None:
        self._segments, lengths = segments, [len(segment.tokens) for segment in segments]
        self._starts = list(accumulate(lengths[:-1]))
        self.tokens = mx.concatenate([segment.tokens for segment in segments])
        for segment, length in zip(segments, lengths, strict=True):
            segment.caches.begin(length, segment.drafts)
        given = [*map(_placement, segments)]
        placements = [own or Placement() for own in given] if any(given) else []
        self.caches: list[Any] = segments[0].caches.layers  # a lone chain runs as in mlx-lm
        if len(segments) > 1 or placements:
            by_layer = zip(*(segment.caches.layers for segment in segments), strict=True)
            self.caches = [PackedCache(own, lengths, placements) for own in by_layer]

    def inputs(self, embed: Callable[[mx.array], mx.array]) -> dict[str, Any]:
        """Further keywords for the decoder: the embeddings, if a request has its own."""
        if all(segment.embeddings is None for segment in self._segments):
            return {}
        parts = [embed(s.tokens) if s.embeddings is None else s.embeddings for s in self._segments]
        return {"input_embeddings": mx.concatenate(parts, axis=1)}

    def split(self, logits: mx.array | None, hidden: Hidden) -> list[Forward]:
        """Each request's part of the `[1, tokens, ...]` results."""
        states = {layer: self._parts(whole) for layer, whole in hidden.items()}
        scores = None if logits is None else self._parts(logits)
        return [
            Forward(
                scores[at].squeeze(0) if scores else None, {n: s[at] for n, s in states.items()}
            )
            for at in range(len(self._segments))
        ]

    def _parts(self, whole: mx.array) -> list[mx.array]:
        return [*mx.split(whole, self._starts, axis=1)] if self._starts else [whole]


def _placement(segment: Segment) -> Placement | None:
    tokens, _, tree, placement, _ = segment
    if tree is None or tree.is_chain:
        return placement
    return TreePlacement(tree, len(tokens), placement or Placement())
