"""Runs a head's chained draft steps from every position of a text at once."""

from collections.abc import Callable, Iterator, Sequence

import mlx.core as mx

from ..models import Head
from .dataset import Sample


class _Cache:
    """Holds the keys and values of all steps, one after another."""

    def __init__(self) -> None:
        self.offset = 0  # the position of the next call's first token
        self._held: list[tuple[mx.array, mx.array]] = []

    def update_and_fetch(self, keys: mx.array, values: mx.array) -> list[mx.array]:
        self._held.append((keys, values))
        return [mx.concatenate([*parts], axis=2) for parts in zip(*self._held, strict=True)]


def unroll(
    head: Head,
    embed: Callable[[mx.array], mx.array],
    sample: Sample,
    starts: Sequence[range],
    earlier: Sequence[Sample] = (),
) -> Iterator[tuple[slice, mx.array]]:
    """For each step, the positions whose states the head predicts, and its predictions.

    A draft that starts at `t` sees, as in decoding, the first step's keys up to `t` and its own
    later steps' keys. `starts` has the starts that each step goes on with: the first range begins
    at 0, and each lies within the one before. The `earlier` tokens are context only.
    """

    def run(tokens: mx.array, states: mx.array, mask: mx.array | str) -> mx.array:
        embeddings = embed(tokens).astype(mx.float32)
        return head(embeddings, states[None].astype(mx.float32), cache, mask)[0]

    cache, context = _Cache(), 0
    for other in earlier:
        run(other.tokens[1:], other.states[:-1], "causal")  # only its keys and values get made
        cache.offset = context = context + len(other.tokens) - 1

    states, before = sample.states, starts[0]
    for step, span in enumerate(starts):
        own = mx.arange(span.start, span.stop)[:, None]
        sees = [own >= mx.arange(-context, starts[0].stop)]
        sees += [own == mx.arange(s.start, s.stop) for s in starts[1 : step + 1]]
        cache.offset = context + span.start + step
        predicted = slice(span.start + step + 1, span.stop + step + 1)
        states = states[span.start - before.start : span.stop - before.start]
        states, before = run(sample.tokens[predicted], states, mx.concatenate(sees, axis=1)), span
        yield predicted, states
