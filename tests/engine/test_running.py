"""Threads, interleaved generators, waits for the device, and memory."""

import gc
from concurrent.futures import ThreadPoolExecutor

import mlx.core as mx
import pytest
from mlx.utils import tree_flatten
from mlx_lm.models.cache import make_prompt_cache
from scripted import Run, run, stream
from tiny import PROMPT, WIDTH

import mlx_mtp


def on_a_fresh_thread(work):
    with ThreadPoolExecutor(1) as pool:
        return pool.submit(work).result()


@pytest.mark.parametrize("options", [{}, {"temp": 1.5, "top_k": 9, "seed": 1}])
def test_generating_on_other_threads(folder, options):
    loaded = mlx_mtp.load(folder)
    runs = [on_a_fresh_thread(lambda: run(loaded, **options)) for _ in range(2)]
    assert runs[0].mixed and runs[0].tokens == runs[1].tokens == run(loaded, **options).tokens
    assert runs[0].logprobs.shape[0] == 40


def test_a_prompt_cache_moves_between_threads(loaded):
    caches, plain = make_prompt_cache(loaded[0]), run(loaded, depth=0).tokens
    on_a_fresh_thread(lambda: run(loaded, 10, prompt_cache=caches))
    later = on_a_fresh_thread(lambda: run(loaded, 29, plain[10:11], prompt_cache=caches))
    assert later.mixed and later.tokens == plain[11:]


def test_two_generators_interleave(loaded):
    calls = [{"prompt": PROMPT[:5], "depth": 2, "temp": 1.5, "seed": 1}, {"depth": 5}]
    steps = zip(*(stream(loaded, **options) for options in calls), strict=True)
    for responses, options in zip(zip(*steps, strict=True), calls, strict=True):
        ours, alone = Run(responses), run(loaded, **options)
        assert ours.mixed and (ours.tokens, ours.drafts) == (alone.tokens, alone.drafts)


def test_the_consumer_stays_on_its_own_stream(llama):
    own = mx.default_stream(mx.default_device())
    assert all(mx.default_stream(mx.default_device()) == own for _ in stream(llama, 6))


@pytest.fixture
def waits(monkeypatch):
    """For each read that has to wait: whether later work was queued behind what it waits for."""
    found, queued, places, done = [], [], {}, 0

    def queueing(*trees, queue=mx.async_eval):
        queued.append(trees)  # which also keeps the arrays' ids from being reused
        for _, array in tree_flatten(trees):
            places.setdefault(id(array), len(queued))
        queue(*trees)

    def reading(read):
        def watched(array, *more):
            nonlocal done
            place = places.get(id(array), len(queued) + 0.5)
            if place > done or id(array) not in places:
                found.append(place < len(queued))
                done = place
            return read(array, *more)

        return watched

    monkeypatch.setattr(mx, "async_eval", queueing)
    monkeypatch.setattr(mx, "eval", reading(mx.eval))
    for name in ("item", "tolist", "__int__", "__float__", "__bool__"):
        monkeypatch.setattr(mx.array, name, reading(getattr(mx.array, name)))
    return found


@pytest.mark.parametrize("options", [{}, {"temp": 1.0, "seed": 1, "repetition_penalty": 1.2}])
def test_a_drafting_cycle_waits_once(loaded, waits, options):
    responses = stream(loaded, **options)
    next(responses)
    waits.clear()
    ours = Run(responses)
    assert ours.mixed and len(waits) == ours.stats.cycles


def test_plain_decoding_queues_a_pass_before_it_reads_a_token(loaded, waits):
    responses = stream(loaded, 20, depth=0)
    next(responses)
    waits.clear()
    list(responses)
    assert waits == [True] * 18 + [False]


def memory():
    gc.collect()
    mx.synchronize()
    return mx.get_active_memory()


@pytest.mark.parametrize("options", [{"depth": 3}, {"depth": "auto", "presence_penalty": 0.5}])
def test_memory_grows_only_with_the_kv_cache(qwen, options):
    per_token = 2 * 2 * WIDTH * 4  # keys and values, in the model's one such layer and the head's
    levels = [memory() for r in stream(qwen, 1300, **options) if r.generation_tokens % 1024 == 100]
    # The slack is for one pass's arrays and the head's backlog. A state a cycle would be 30 MB.
    assert levels[1] - levels[0] < 1024 * per_token + 1_500_000


def test_memory_returns_to_a_steady_level(qwen):
    def after_requests(count):
        for _ in range(count):
            run(qwen, 6, PROMPT[:8], prompt_cache=make_prompt_cache(qwen[0]))
        return memory()

    steady = after_requests(2)
    assert after_requests(30) - steady < 100_000
