"""Samplers, filters and penalties mean what they mean in mlx-lm."""

import mlx.core as mx
import numpy as np
import pytest
import tiny
from mlx_lm import sample_utils
from mlx_lm.sample_utils import make_logits_processors, make_sampler
from scripted import run, run_mlx_lm, scripted

XTC = {"xtc_probability": 0.5, "xtc_threshold": 0.05}


def distribution(logprobs, temp, top_p=0, min_p=0, top_k=0, xtc_probability=0, xtc_threshold=0):
    """What mlx-lm's sampler draws from, by its own filters."""
    if top_p:
        logprobs = sample_utils.apply_top_p(logprobs, top_p)
    if min_p:
        logprobs = sample_utils.apply_min_p(logprobs, min_p)
    excluded = sample_utils.apply_xtc(logprobs, 1.0, xtc_threshold, [])
    shares = 0
    for chance, scores in ((1 - xtc_probability, logprobs), (xtc_probability, excluded)):
        scores = sample_utils.apply_top_k(scores, top_k) if top_k else scores
        shares += chance * mx.softmax(scores / temp, axis=-1)
    return np.array(shares, np.float64)


@pytest.mark.parametrize(
    "options",
    [
        {"temp": 1.5},
        {"temp": 2.0, "top_k": 4},
        {"temp": 1.3, "top_p": 0.9},
        {"temp": 2.0, "min_p": 0.05},
        {"temp": 1.5, "top_p": 0.99, "top_k": 5, **XTC},
    ],
    ids=lambda options: "-".join(options),
)
def test_samples_follow_the_models_distribution(llama, options):
    no_end = {tiny.END: -1e4, tiny.OTHER_END: -1e4}
    ours = run(llama, 1000, depth=2, seed=7, logit_bias=no_end, **options)
    assert ours.mixed
    logits = llama[0](mx.array([tiny.PROMPT + ours.tokens[:-1]]))[0, len(tiny.PROMPT) - 1 :]
    logits[:, list(no_end)] = -1e4
    shares = distribution(logits - mx.logsumexp(logits, axis=-1, keepdims=True), **options)
    own = shares[np.arange(1000), ours.tokens]
    assert own.min() > 0

    # A token's place in its distribution, the likeliest first, is uniform if it was drawn from it.
    scores = np.array(logits)
    likelier = (shares * (scores > scores[np.arange(1000), ours.tokens, None])).sum(axis=1)
    places = np.sort(likelier + own * np.random.default_rng(0).random(1000))
    distance = np.abs(places - (np.arange(1000) + 0.5) / 1000).max()
    assert distance < 1.95 / 1000**0.5  # Kolmogorov's bound for p = 0.001


@pytest.mark.parametrize(
    "options",
    [
        {"temp": 1.2},
        {"temp": 2.0, "top_p": 0.8, "top_k": 3},
        {"temp": 2.0, "min_p": 0.6, "min_tokens_to_keep": 2},
        {"temp": 1.0, **XTC, "xtc_special_tokens": list(range(60, 90))},
    ],
    ids=lambda options: "-".join(options),
)
def test_mlx_lms_sampler_equals_the_keywords(llama, options):
    keywords = run(llama, seed=3, **options)
    made = run(llama, seed=3, sampler=make_sampler(**options))
    assert keywords.mixed and keywords.tokens == run(llama, depth=0, seed=3, **options).tokens
    assert (made.tokens, made.drafts) == (keywords.tokens, keywords.drafts)


def test_a_sampler_at_temperature_0_is_greedy(loaded, stock):
    greedy = run(loaded)
    assert greedy.mixed and greedy.tokens == run_mlx_lm(stock).tokens
    for seed in range(5):
        made = run(loaded, seed=seed, sampler=make_sampler(temp=0))
        assert (made.tokens, made.drafts) == (greedy.tokens, greedy.drafts)


def test_mlxs_seed_governs_calls_that_give_none(llama):
    mx.random.seed(5)
    first, second = run(llama, temp=1.5).tokens, run(llama, temp=1.5).tokens
    mx.random.seed(5)
    assert run(llama, temp=1.5, depth=0).tokens == first != second


def test_xtc_spares_the_special_tokens(llama):
    options = {"temp": 1.0, "seed": 1, "xtc_probability": 1.0, "xtc_threshold": 0.01}
    spared = run(llama, xtc_special_tokens=list(range(tiny.VOCAB)), **options)
    assert spared.tokens == run(llama, temp=1.0, seed=1).tokens != run(llama, **options).tokens


@pytest.mark.parametrize(
    "options",
    [
        {"repetition_penalty": 1.5},
        {"repetition_penalty": 3.0, "repetition_context_size": 6},
        {"presence_penalty": 4.0},
        {"frequency_penalty": 2.0, "frequency_context_size": 40},
        {"logit_bias": {65: 9.0, ord("x"): -float("inf"), ord("~"): -20}},
    ],
    ids=lambda options: "-".join(options),
)
def test_penalties_and_bias_equal_mlx_lms(loaded, stock, options):
    expected = run_mlx_lm(stock, logits_processors=make_logits_processors(**options))
    keywords = run(loaded, depth=4, **options)
    made = run(loaded, depth=4, logits_processors=make_logits_processors(**options))
    assert keywords.mixed and keywords.tokens == expected.tokens
    assert (made.tokens, made.drafts) == (keywords.tokens, keywords.drafts)
    # Every position's penalty shows here, whether or not it changed the token.
    np.testing.assert_allclose(keywords.logprobs, expected.logprobs, atol=1e-3)


def test_the_head_drafts_under_the_same_bias(llama):
    ours = run(llama, logit_bias={65: 1000.0})
    assert ours.text == "A" * 40 and ours.stats.accepted == ours.stats.drafted > 0


@pytest.mark.parametrize("right", [0, 1, None])
def test_a_callers_processor_sees_each_history_once_and_in_order(loaded, right):
    seen, expected = [], list(range(41, 61))

    def count_on(history, logits):
        seen.append(history.tolist())
        return mx.where(mx.arange(tiny.VOCAB) == history[-1] + 1, logits, -mx.inf)

    with scripted(expected, right):
        ours = run(loaded, 20, [39, 40], logits_processors=[count_on])
    assert ours.tokens == expected and bool(ours.stats.accepted) == (right != 0)
    assert seen == [[39, 40, *expected[:count]] for count in range(20)]


def test_a_callers_sampler_is_not_called_past_the_end(llama):
    plain, calls = run(llama, depth=0), []

    def sampler(logprobs):
        calls.append(logprobs.shape)
        return mx.argmax(logprobs, axis=-1)

    with scripted(plain.tokens):
        ours = run(llama, depth=6, sampler=sampler, stop=plain.text[3])
    assert ours.stats.accepted == 3 and calls == [(1, tiny.VOCAB)] * 4


def test_a_callers_random_sampler_repeats_at_every_depth(llama):
    options = {"sampler": lambda logprobs: mx.random.categorical(logprobs), "seed": 4}
    ours = run(llama, **options)
    assert ours.mixed and ours.tokens == run(llama, depth=0, **options).tokens
