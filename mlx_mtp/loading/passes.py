"""Times a model's passes as decoding runs them."""

import time
from itertools import cycle, islice, pairwise
from typing import Any, NamedTuple

import mlx.core as mx
from mlx.utils import tree_map

from ..cache import Caches, VlmCache
from ..kernels import Tree
from ..models import Segment, Target

KvFormat = tuple[int, int]  # bits and group size

CHECK_TEXT = (
    "The river rises in the hills to the north, and for its first ten miles it is hardly more "
    "than a stream. Below the old mill it widens, turns east through the water meadows, and "
    "passes under three stone bridges before it reaches the town, where barges used to unload."
)
PROMPT = 32  # tokens: one tile of MLX's product


class Timed(NamedTuple):
    seconds: float
    logits: mx.array  # of the last pass


class Passes:
    """Every call of `time` goes on from the same text, of about `context` tokens."""

    def __init__(self, target: Target, context: int = 0, kv: KvFormat | None = None) -> None:
        self._target, self._caches = target, target.fresh_caches()
        ids = target.attachment.check_tokens or range(PROMPT)  # if it has no tokenizer
        self._text = mx.array([*islice(cycle(ids), 4 * PROMPT)], mx.uint32) % target.vocab_size
        self._run(self._caches, self._text[:PROMPT], drafts=False)
        mx.eval(self._caches.state)
        # Reading a long text would take a minute. mlx-vlm's indexers cannot be stretched so.
        if (repeats := context // PROMPT) > 1 and not isinstance(self._caches.layers[-1], VlmCache):
            kv_caches = [_repeated(cache, repeats) for cache in self._caches.kv()]
            self._caches.restore(kv_caches, self._caches.states(), repeats * PROMPT)
        if kv:
            self._caches.quantise(*kv)
        mx.eval(self._caches.state)

    def time(self, tokens: int, passes: int = 1) -> Timed:
        """The quickest of so many passes, after one that warms up.

        Half of each is rejected, so that the next pays for a rollback. A pass of one token is built
        while the one before it runs, as in plain decoding.
        """
        caches, queued, ends = self._caches.fork(False), list[mx.array](), []
        for index in range(1 + passes + (tokens == 1)):
            start = PROMPT + index % 2 * tokens
            queued.append(self._run(caches, self._text[start : start + tokens], tokens > 1))
            mx.async_eval(queued[-1])
            if len(queued) > (tokens == 1):
                mx.eval(logits := queued.pop(0))
                ends.append(time.perf_counter())
        mx.eval(queued)
        return Timed(min(end - start for start, end in pairwise(ends)), logits)

    def _run(self, caches: Caches, tokens: mx.array, drafts: bool) -> mx.array:
        tree = Tree.chain(len(tokens)) if drafts and not caches.without_rollback else None
        [(logits, _)] = self._target.forward([Segment(tokens, caches, tree)])
        if tree:
            caches.keep(range((len(tokens) + 1) // 2))
        assert logits is not None
        return logits


def _repeated(cache: Any, times: int) -> Any:
    if not cache.empty():
        stored = cache.keys_and_values()
        cache.keys, cache.values = tree_map(lambda part: mx.tile(part, (times, 1)), stored)
        cache.offset *= times
    return cache
