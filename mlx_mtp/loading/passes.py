"""The whole passes of a model that the first-use check times and compares with stock MLX."""

import functools
import hashlib
import time
from collections.abc import Callable
from itertools import cycle, islice
from pathlib import Path
from typing import Any

import mlx.core as mx
from mlx.utils import tree_flatten
from mlx_lm.models.cache import ArraysCache, KVCache, QuantizedKVCache, make_prompt_cache

from ..cache import Caches, WindowCache
from ..models import Segment, Target

KvFormat = tuple[int, int]  # bits and group size

CHECK_TEXT = (
    "The river rises in the hills to the north, and for its first ten miles it is hardly more "
    "than a stream. Below the old mill it widens, turns east through the water meadows, and "
    "passes under three stone bridges before it reaches the town, where barges used to unload."
)
# In each pass, each request's tokens and how many of them are accepted. Together they reach every
# bucket of token counts, follow a rejection with a pass of another length, and end in batches.
SCHEDULE = (
    [(17, 17)], [(4, 2)], [(1, 1)], [(2, 1)], [(3, 3)], [(7, 4)], [(1, 1)], [(2, 2)], [(12, 7)],
    [(4, 3), (4, 4)], [(1, 1), (3, 2)],
)  # fmt: skip
_LENGTH = sum(segments[0][1] for segments in SCHEDULE)
_SECOND_LENGTH = sum(accepted for segments in SCHEDULE for _, accepted in segments[1:])
_MOST_GROWTH = 512  # tokens that timed passes may add to their context


class CheckPasses:
    """A `WholeModel`. Two requests read one text, so one plain pass gives the answer for both."""

    def __init__(self, target: Target, kv: KvFormat | None) -> None:
        self._target, self._kv = target, kv
        self.seconds = pass_timer(target, kv=kv)
        weights = dict(tree_flatten(target.model.parameters()))
        layout = [(name, weight.shape, weight.dtype) for name, weight in weights.items()]
        identity = type(target.model), layout, _wiring_version()
        self.key = hashlib.sha256(repr(identity).encode()).hexdigest()[:16]

    def plain(self) -> list[mx.array]:
        stock = self._empty_caches()
        logits = self._target.model(self._text[None], cache=stock)[0]
        return self._results([logits, logits[:_SECOND_LENGTH]], stock)

    def speculative(self) -> list[mx.array]:
        stock = self._empty_caches()
        requests = self._target.caches(stock), self._target.caches(self._empty_caches())
        logits: list[list[mx.array]] = [[], []]
        for sizes in SCHEDULE:
            segments = [
                self._segment(caches, sum(map(len, so_far)), *size)
                for caches, so_far, size in zip(requests, logits, sizes, strict=False)
            ]
            for index, output in enumerate(self._target.forward(segments)):
                assert output.logits is not None
                logits[index].append(output.logits[: sizes[index][1]])
                requests[index].commit(sizes[index][1])
            mx.eval(logits)
        requests[0].settle()
        return self._results(list(map(mx.concatenate, logits)), stock)

    @functools.cached_property
    def _text(self) -> mx.array:
        ids = self._target.attachment.check_tokens or range(_LENGTH)  # if it has no tokenizer
        return mx.array(list(islice(cycle(ids), _LENGTH)), mx.uint32) % self._target.vocab_size

    def _empty_caches(self) -> list[Any]:
        stock = make_prompt_cache(self._target.model)
        if self._kv:
            caches = self._target.caches(stock)
            caches.quantise(*self._kv)
            pairs = zip(stock, caches.layers, strict=True)
            stock = [new if type(new) is QuantizedKVCache else old for old, new in pairs]
        return stock

    def _segment(self, caches: Caches, start: int, length: int, accepted: int) -> Segment:
        """The text from `start`, then wrong drafts if these caches can take them back."""
        wrong = 0 if caches.obstacle else length - accepted
        caches.begin(accepted + wrong, provisional=start > 0 and accepted + wrong > 1)
        drafts = self._text[::-1][:wrong]
        return Segment(mx.concatenate([self._text[start : start + accepted], drafts]), caches)

    def _results(self, arrays: list[mx.array], stock: list[Any]) -> list[mx.array]:
        """Adds the keys, values and recurrent states. Other kinds of cache show in the logits."""
        caches = self._target.caches(stock)
        for layer, cache in enumerate(caches.layers):
            if type(cache) in (KVCache, QuantizedKVCache, WindowCache):
                start = max(0, _LENGTH - getattr(cache, "max_size", _LENGTH))
                arrays += caches.keys_and_values(layer, start, _LENGTH)
            elif type(stock[layer]) is ArraysCache:
                arrays += [part for part in stock[layer].cache if part is not None]
        mx.eval(arrays)
        return arrays


def pass_timer(
    target: Target, context: int = 0, kv: KvFormat | None = None
) -> Callable[[int], float]:
    """Gives the seconds that a verify pass of so many tokens takes, after about `context` tokens.

    Half of each pass is accepted, so that the next one pays for the rollback as in decoding.
    """
    caches, added = None, 0

    def run(caches: Caches, count: int, provisional: bool) -> mx.array | None:
        caches.begin(count, provisional)
        tokens = mx.arange(count, dtype=mx.uint32) % target.vocab_size
        [(logits, _)] = target.forward([Segment(tokens, caches)])
        caches.commit((count + 1) // 2 if provisional and not caches.obstacle else count)
        return logits

    def seconds(count: int) -> float:
        nonlocal caches, added
        if caches is None or added > _MOST_GROWTH:
            caches, added = target.fresh_caches(), 0
            if context:
                run(caches, context, provisional=False)
            if kv:
                caches.quantise(*kv)
            if context:
                caches.evaluate()
        added += count
        began = time.perf_counter()
        mx.eval(run(caches, count, provisional=count > 1))
        return time.perf_counter() - began

    return seconds


@functools.cache
def _wiring_version() -> str:
    """Changes with the code that joins a model to the kernels."""
    package = Path(__file__).parents[1]
    paths = (p for name in ("cache", "kernels", "models") for p in (package / name).rglob("*.py"))
    return hashlib.sha256(b"".join(path.read_bytes() for path in sorted(paths))).hexdigest()
