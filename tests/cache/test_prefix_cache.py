"""A generation that starts from the prefix cache is the one that starts from nothing."""

import random

import families
import mlx.core as mx
import pytest
import tiny
import tiny_families
from mlx_lm.models import falcon_h1, mamba
from mlx_lm.models.cache import KVCache, make_prompt_cache
from scripted import held_bytes, run, run_mlx_lm, stream, text

from mlx_mtp import MTPError, PrefixCache, load
from mlx_mtp.cache import Caches
from mlx_mtp.cache.entry import MAX_SNAPSHOTS
from mlx_mtp.models import Target

SYSTEM, QUESTION = text(0, 40), text(1, 20)


def warm_as_cold(loaded, cache, prompt, count=6, breakpoints=(), **options):
    warm = run(loaded, count, prompt, prefix_cache=cache, prefix_marks=breakpoints, **options)
    cold = run(loaded, count, prompt, prefix_cache=PrefixCache(0), **options)
    assert warm.tokens == cold.tokens and cold.last.cached_tokens == 0
    assert warm.logprobs == pytest.approx(cold.logprobs, abs=0.1 if "kv_bits" in options else 2e-3)
    assert warm.last.prompt_tokens == len(prompt) and cache.nbytes <= cache.max_bytes
    return warm, cold


def converse(loaded, **options):
    """What agents do to a conversation. Each step must reuse what it shares with an earlier one."""
    cache, first = PrefixCache(), SYSTEM + QUESTION
    reply = warm_as_cold(loaded, cache, first, breakpoints=[40, 57], **options)[0].tokens
    steps = [
        (first + reply + text(2, 9), 64),  # the next turn
        (SYSTEM + text(3, 20), 39),  # another conversation
        (first + reply + text(2, 9) + text(4, 5), 73),  # the first again
        (first[:57] + text(5, 12), 56),  # the template drops the reasoning
        (first, 59),  # a retry
    ]
    for prompt, at_least in steps:
        warm, cold = warm_as_cold(loaded, cache, prompt, **options)
        assert warm.last.cached_tokens >= at_least
        assert warm.drafts == cold.drafts  # so the head's cache came along


@pytest.mark.parametrize("depth", [0, 3])
def test_a_conversation_is_reused_with_and_without_drafts(loaded, depth):
    converse(loaded, depth=depth, temp=0.8, seed=1, repetition_penalty=1.3)


@pytest.mark.parametrize("name", tiny_families.NAMES)
def test_every_family_reuses_a_conversation(name):
    converse(families.loaded(name))


@pytest.mark.parametrize("kind", [mamba, falcon_h1])
def test_so_does_a_cache_that_cannot_be_rolled_back(llama, kind):
    sizes = {"model_type": "any", "vocab_size": tiny.VOCAB, "hidden_size": 32}
    sizes |= {"intermediate_size": 32, "num_hidden_layers": 1, "state_size": 4, "conv_kernel": 4}
    sizes |= {"use_bias": False, "use_conv_bias": True, "time_step_rank": 2, "head_dim": 16}
    sizes |= {"mamba_d_ssm": 32, "mamba_n_heads": 2, "mamba_d_head": 16, "mamba_d_state": 32}
    mx.random.seed(0)
    model = kind.Model(kind.ModelArgs.from_dict(sizes))
    converse((model, llama[1]), depth=0, logit_bias={tiny.END: -99, tiny.OTHER_END: -99})


def test_the_warm_text_is_mlx_lms(loaded, stock):
    cache = PrefixCache()
    prompt = SYSTEM + run(loaded, 20, SYSTEM, prefix_cache=cache).tokens + QUESTION
    warm = run(loaded, 30, prompt, prefix_cache=cache)
    assert warm.last.cached_tokens >= 58 and warm.mixed
    assert warm.tokens == run_mlx_lm(stock, 30, prompt).tokens


def test_random_edits_and_early_exits_never_change_the_text(loaded):
    draw, cache, texts = random.Random(0), PrefixCache(1_500_000), [SYSTEM]
    reused = 0
    for step in range(16):
        source = draw.choice(texts[-4:])
        prompt = source[: draw.choice([len(source), draw.randint(1, len(source))])]
        prompt += text(step, draw.choice([0, 1, 30]))
        options = {"depth": draw.randint(0, 4), "prefill_step_size": draw.choice([16, 64])}
        warm, _ = warm_as_cold(loaded, cache, prompt, 5, **options)
        reused += warm.last.cached_tokens
        responses = stream(loaded, 20, prompt, prefix_cache=cache, **options)
        texts.append(prompt + [next(responses).token for _ in range(draw.randint(1, 9))])
        responses.close()
    assert reused > 100


def test_a_parting_that_was_not_foreseen_is_ready_the_next_time(qwen):
    cache = PrefixCache()
    runs = [warm_as_cold(qwen, cache, [*SYSTEM, 33 + i, *QUESTION])[0] for i in range(3)]
    assert [each.last.cached_tokens for each in runs] == [0, 0, 40]


def test_a_cancelled_prefill_is_taken_up_where_it_stopped(loaded):
    def leave(done, total):
        if done == 64:
            raise InterruptedError

    cache, prompt = PrefixCache(), text(0, 100)
    with pytest.raises(InterruptedError):
        run(
            loaded,
            5,
            prompt,
            prefix_cache=cache,
            prefill_step_size=32,
            prompt_progress_callback=leave,
        )
    warm, cold = warm_as_cold(loaded, cache, prompt)
    assert warm.last.cached_tokens >= 63 and warm.drafts == cold.drafts


@pytest.mark.parametrize("error", [RuntimeError, KeyboardInterrupt])
def test_a_pass_that_fails_leaves_the_cache_sound(loaded, monkeypatch, error):
    cache, real, passes = PrefixCache(), Target.forward, iter(range(5))
    run(loaded, 5, SYSTEM + QUESTION, prefix_cache=cache, prefix_marks=[40, 57])

    def failing(*arguments, **keywords):
        outputs = real(*arguments, **keywords)
        if next(passes) == 4:
            raise error
        return outputs

    with monkeypatch.context() as patch, pytest.raises(error):
        patch.setattr(Target, "forward", failing)
        run(loaded, 30, SYSTEM + text(2, 20), prefix_cache=cache)
    reused = warm_as_cold(loaded, cache, SYSTEM + text(2, 20))[0].last.cached_tokens
    assert reused in ((39, 40) if error is RuntimeError else (59,))


@pytest.mark.parametrize(("size", "start"), [(10, 20), (60, 0), (21, 20)])
def test_a_quantised_cache_is_reused_and_follows_plain_decoding(loaded, monkeypatch, size, start):
    options, cache = {"kv_bits": 8, "quantized_kv_start": start}, PrefixCache()
    prompt, real, kinds = text(0, size), Caches.begin, []
    monkeypatch.setattr(
        Caches, "begin", lambda c, *a, **k: (kinds.append(c.quantised), real(c, *a, **k))
    )
    plain = run(loaded, 24, prompt, depth=0, prefix_cache=PrefixCache(0), **options)
    for _ in range(2):
        warm = run(loaded, 24, prompt, prefix_cache=cache, **options)
        assert warm.tokens == plain.tokens and warm.mixed and kinds[-1]
    assert warm.last.cached_tokens == size - 1 or size < 16
    warm_as_cold(loaded, cache, prompt[:18] + text(1, 30), **options)
    assert run(loaded, 2, prompt, prefix_cache=cache).last.cached_tokens == 0  # another format


def test_an_interrupt_while_quantising_leaves_no_mixture(llama, monkeypatch):
    options, cache = {"kv_bits": 2, "quantized_kv_start": 20}, PrefixCache()
    real, layers = KVCache.to_quantized, iter(range(99))

    def interrupted(layer, **packing):
        if layer.offset and next(layers) == 1:
            raise KeyboardInterrupt
        return real(layer, **packing)

    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(KVCache, "to_quantized", interrupted)
        run(llama, 2, SYSTEM, prefix_cache=cache, **options)
    assert [{type(layer) for layer in prefix.kv} for prefix in cache._prefixes] == [{KVCache}] * 2
    assert warm_as_cold(llama, cache, SYSTEM, **options)[0].last.cached_tokens == 19


def test_mlx_lms_own_window_is_reused_and_a_snapshot_holds_no_more_than_it(tmp_path):
    kinds = ["sliding_attention", "full_attention"]
    loaded = load(tiny.write_llama(tmp_path, sliding_window=16, layer_types=kinds))
    converse(loaded)
    run(loaded, 2, text(0, 100), prefix_cache=(cache := PrefixCache()))
    snapshots = cache._prefixes[0].snapshots.values()
    assert {state.keys.shape[2] for each in snapshots for state in each.states} == {16}


def test_another_model_finds_nothing(llama, llama_folder):
    cache = PrefixCache()
    run(llama, 2, SYSTEM, prefix_cache=cache)
    assert run(load(llama_folder), 2, SYSTEM, prefix_cache=cache).last.cached_tokens == 0


@pytest.mark.parametrize("name", ["qwen3_next", "gemma4", "glm4_moe"])
def test_the_budget_covers_what_is_really_held(name):
    loaded, cache = families.loaded(name), PrefixCache(1_200_000)
    for seed in range(5):
        prompt = SYSTEM + text(seed, 60)
        run(loaded, 3, prompt, prefix_cache=cache, prefill_step_size=32, prefix_marks=[40])
    counted, full = cache.nbytes, held_bytes()
    cache.shrink(0)
    assert 600_000 < counted <= 1_200_000
    assert full - held_bytes() == pytest.approx(counted, rel=0.2)


def test_a_text_beyond_the_budget_keeps_its_start(loaded):
    whole, prompt = PrefixCache(), text(0, 600)
    run(loaded, 2, prompt, prefix_cache=whole, prefill_step_size=200)
    part = PrefixCache(whole.nbytes * 2 // 3)
    run(loaded, 2, prompt, prefix_cache=part, prefill_step_size=200)
    assert 200 <= warm_as_cold(loaded, part, prompt)[0].last.cached_tokens < 599


def test_a_long_conversation_is_held_once_with_few_snapshots_and_its_breakpoints(qwen):
    cache, prompt = PrefixCache(), SYSTEM + QUESTION
    for turn in range(12):
        breakpoints = [40, len(prompt) - 3]
        prompt += run(qwen, 4, prompt, prefix_cache=cache, prefix_marks=breakpoints).tokens + text(
            turn, 20
        )
    (prefix,) = cache._prefixes
    assert len(prefix.snapshots) == MAX_SNAPSHOTS
    assert warm_as_cold(qwen, cache, SYSTEM + text(20, 9))[0].last.cached_tokens == 40


def test_a_long_hybrid_generation_grows_only_by_its_kv_cache(qwen):
    responses, held = stream(qwen, 560, prefix_cache=PrefixCache(), temp=1.0, seed=0), {}
    for response in responses:
        if response.generation_tokens in (40, 40 + 512):
            held[response.generation_tokens] = held_bytes()
    kv_bytes = 512 * 2 * 2 * tiny.HEAD_SIZE * 4  # keys and values, of the model and of the head
    assert held[40 + 512] - held[40] < 1.5 * kv_bytes


def test_what_cannot_go_with_it_is_refused(llama):
    for cause, options in {
        "prompt_cache": {"prompt_cache": make_prompt_cache(llama[0])},
        "mark": {"prefix_marks": [-1]},
        "not a PrefixCache": {"prefix_cache": []},
    }.items():
        with pytest.raises(MTPError, match=cause):
            run(llama, **{"prefix_cache": PrefixCache(), **options})
