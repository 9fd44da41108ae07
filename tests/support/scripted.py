"""Runs generations for the tests, with the head's own drafts or with scripted ones."""

import gc
import random
from contextlib import contextmanager
from unittest.mock import patch

import mlx.core as mx
import mlx_lm
import numpy as np
from mlx.utils import tree_flatten
from mlx_lm.models.cache import ArraysCache, CacheList, RotatingKVCache, make_prompt_cache
from tiny import PROMPT

import mlx_mtp
from mlx_mtp.drafters import Draft
from mlx_mtp.drafters.mtp import HeadDrafter


class Run:
    """A finished generation."""

    def __init__(self, responses):
        self.responses = list(responses)
        self.last = self.responses[-1]
        self.tokens = [response.token for response in self.responses]
        self.text = "".join(response.text for response in self.responses)

    @property
    def stats(self):
        return self.last.stats

    @property
    def logprobs(self):
        return np.array(mx.stack([r.logprobs for r in self.responses]).astype(mx.float32))

    @property
    def drafts(self):
        return [cycle.drafts for cycle in self.stats.trace]

    @property
    def mixed(self):
        """Whether drafts were both accepted and rejected."""
        return 0 < self.stats.accepted < self.stats.drafted


def stream(loaded, count=40, prompt=PROMPT, **options):
    return mlx_mtp.stream_generate(
        *loaded, prompt, count, **{"depth": 3, "drafter": "mtp", **options}
    )


def run(loaded, count=40, prompt=PROMPT, **options):
    return Run(stream(loaded, count, prompt, **options))


def run_mlx_lm(loaded, count=40, prompt=PROMPT, **options):
    return Run(mlx_lm.stream_generate(*loaded, prompt, count, **options))


@contextmanager
def scripted(tokens, right=None, wrong_by=1):
    """The head drafts `tokens`, the text to come, but errs after `right` drafts in each cycle."""

    def propose(self, requests, depths):
        return [*map(draft, requests, depths)]

    def draft(request, depth):
        drafts = (tokens[len(request.tokens) - len(request.prompt) :] + [0] * depth)[:depth]
        good = depth if right is None else right
        return Draft.of([drafts[:good] + [(t + wrong_by) % 256 for t in drafts[good:]]])

    with patch.object(HeadDrafter, "propose", propose):
        yield


def text(seed, size):
    return random.Random(seed).choices(range(65, 113), k=size)


def held_bytes():
    gc.collect()
    mx.synchronize()
    return mx.get_active_memory()


def forcing(tokens, prompt=PROMPT):
    """A logits processor that makes the model say `tokens`."""

    def force(history, logits):
        wanted = tokens[len(history) - len(prompt)]
        return mx.where(mx.arange(logits.shape[-1]) == wanted, logits, -mx.inf)

    return force


def assert_cache_holds(caches, model, tokens):
    """`caches` are stock ones, and match what mlx-lm's `model` makes of `tokens`."""
    expected = make_prompt_cache(model)
    if tokens:
        model(mx.array([tokens]), cache=expected)
    assert [type(cache) for cache in caches] == [type(cache) for cache in expected]
    for ours, theirs in zip(caches, expected, strict=True):
        assert getattr(ours, "offset", None) == getattr(theirs, "offset", None)
        if tokens:
            for (_, a), (_, b) in zip(_contents(ours), _contents(theirs), strict=True):
                np.testing.assert_allclose(np.array(a), np.array(b), atol=1e-4)


def _contents(cache):
    if isinstance(cache, CacheList):  # the indexer's values are never read
        return _contents(cache[0]) + _contents(cache[1])[:1]
    if isinstance(cache, ArraysCache):
        return tree_flatten(cache.cache)
    if isinstance(cache, RotatingKVCache):  # the entries that the next token will see
        parts = cache._temporal_order(cache.keys), cache._temporal_order(cache.values)
        return tree_flatten([part[:, :, 1 - cache.max_size :] for part in parts])
    return tree_flatten(cache.keys_and_values())
