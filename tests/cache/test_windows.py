"""Gemma 4's sliding windows, and its assistant's view of them."""

import families
import mlx.core as mx
import numpy as np
import pytest
from mlx_lm.models.cache import KVCache, QuantizedKVCache, RotatingKVCache, make_prompt_cache
from scripted import assert_cache_holds, run, run_mlx_lm
from teacher import draft_logits
from tiny import PROMPT
from tiny_families import WINDOW

from mlx_mtp.cache import WindowCache
from mlx_mtp.engine import PLAIN, Controller
from mlx_mtp.sampling import Sampler


@pytest.fixture(autouse=True)
def little_slack(monkeypatch):
    """So that a short text runs out of it again and again."""
    monkeypatch.setattr(KVCache, "step", 8)


def positions(start, end):
    return mx.arange(start, end).reshape(1, 1, -1, 1)


@pytest.mark.parametrize(
    "name, length, depth",
    [
        ("gemma4_edge", 12, 6),
        ("gemma4", 15, 1),
        ("gemma4_edge", 16, 2),
        ("gemma4", 17, 3),
        ("gemma4", 40, 4),
    ],
)
def test_drafting_carries_on_past_the_window(name, length, depth):
    loaded, stock, prompt = families.loaded(name), families.stock(name), (PROMPT * 2)[:length]
    caches = make_prompt_cache(loaded[0])
    ours = run(loaded, 64, prompt, depth=depth, prompt_cache=caches, prefill_step_size=9)
    assert ours.tokens == run_mlx_lm(stock, 64, prompt).tokens
    assert ours.mixed and any(c.accepted for c in ours.stats.trace if c.position > 2 * WINDOW)
    assert_cache_holds(caches, stock[0], prompt + ours.tokens)


def test_each_draft_reads_the_committed_tokens_and_no_others(monkeypatch):
    """After mlx-lm's ring, rejected drafts and plain cycles alike."""
    loaded, seen, choose = families.loaded("gemma4"), [], Controller.choose
    caches = make_prompt_cache(loaded[0])
    text = PROMPT + run_mlx_lm(loaded, 5, prompt_cache=caches).tokens + [70]
    guess = Sampler.draft_token_from

    def watched(sampler, logits, ids, drafts):
        if not drafts:
            seen.append(logits[0])
        return guess(sampler, logits, ids, drafts)

    with monkeypatch.context() as patch:
        patch.setattr(Sampler, "draft_token_from", watched)
        patch.setattr(
            Controller,
            "choose",
            lambda c, b: [choose(c, b), [PLAIN]][b[0].max_depth % 3 == 0],
        )
        ours = run(loaded, 16, text[-1:], prompt_cache=caches)
    cycles = [cycle for cycle in ours.stats.trace if cycle.drafts]
    assert ours.mixed and len(cycles) < ours.stats.cycles
    for cycle, logits in zip(cycles, seen, strict=True):
        said = text + ours.tokens[: cycle.position]
        expected = draft_logits(loaded[0], [*said, 0, 0], len(said) - 2)[0]
        np.testing.assert_allclose(np.array(logits), expected, atol=1e-3)


def test_a_window_is_copied_only_when_its_slack_runs_out(monkeypatch):
    monkeypatch.setattr(KVCache, "step", 32)
    cache, firsts = WindowCache(RotatingKVCache(WINDOW)), set()
    for start in range(0, 200, 2):
        keys, _ = cache.update_and_fetch(*[positions(start, start + 4)] * 2)
        assert mx.array_equal(keys, positions(max(0, start + 1 - WINDOW), start + 4))
        cache.trim(2)
        firsts.add(cache.first)
        assert cache.state[0].shape[2] <= WINDOW + 32
    assert len(firsts) <= 200 // 28 + 1
    assert mx.array_equal(cache.settle().keys, positions(200 - WINDOW, 200))


@pytest.mark.parametrize("kind", [KVCache, lambda: RotatingKVCache(WINDOW + 5)], ids=["all", "21"])
def test_a_callers_cache_may_hold_more_than_the_window(kind):
    loaded = families.loaded("gemma4")
    caches = [kind() if hasattr(c, "max_size") else c for c in make_prompt_cache(loaded[0])]
    ours, usual = run(loaded, 12, prompt_cache=caches), run(loaded, 12)
    assert ours.mixed and (ours.tokens, ours.drafts) == (usual.tokens, usual.drafts)


def test_the_assistant_reads_a_callers_quantised_cache():
    loaded = families.loaded("gemma4")

    def caches():
        usual = make_prompt_cache(loaded[0])
        return [QuantizedKVCache(bits=8) if type(c) is KVCache else c for c in usual]

    ours = run(loaded, 12, prompt_cache=caches())
    assert ours.mixed and ours.tokens == run_mlx_lm(loaded, 12, prompt_cache=caches()).tokens


@pytest.mark.parametrize("name", ["gemma4", "gemma4_edge"])
def test_kv_bits_quantise_the_full_layers(name):
    loaded, options = families.loaded(name), {"kv_bits": 8, "quantized_kv_start": 0}
    caches = make_prompt_cache(loaded[0])
    ours = run(loaded, 12, prompt_cache=caches, **options)
    assert ours.mixed and ours.tokens == run(loaded, 12, depth=0, **options).tokens
    assert ours.tokens[:4] == run_mlx_lm(loaded, 4).tokens
    assert {type(cache) for cache in caches} == {QuantizedKVCache, RotatingKVCache}
