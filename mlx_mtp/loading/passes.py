"""Times a model's passes as decoding runs them."""

import time
from itertools import cycle, islice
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
    logits: mx.array  # of the same tokens, however many rounds are timed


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

    def time(self, tokens: int, rounds: int = 1) -> Timed:
        """A pass's time in the quickest of so many rounds, after one pass that warms up.

        Half of each is rejected, so that the next pays for a rollback. A round begins and ends on
        an idle device. A host that is held up can then only make it seem longer.
        """
        caches, timings = self._caches.fork(False), []
        texts = cycle(self._text[start : start + tokens] for start in (PROMPT, PROMPT + tokens))
        passes = (self._run(caches, text, tokens > 1) for text in texts)
        mx.eval(next(passes))
        # As in plain decoding, a pass of one token is built while the one before it runs.
        built, per_round = ([next(passes)], 2) if tokens == 1 else ([], 1)
        for _ in range(rounds):
            began = time.perf_counter()
            for _ in range(per_round):
                mx.async_eval(logits := built.pop() if built else next(passes))
                built += islice(passes, tokens == 1)
            mx.eval(logits)
            timings.append(Timed((time.perf_counter() - began) / per_round, logits))
        return timings[0]._replace(seconds=min(seconds for seconds, _ in timings))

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
