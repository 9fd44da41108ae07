"""Rejected and unseen drafts leave no trace, and the caller's cache is right on every exit."""

import random
import signal
import sys
from contextlib import contextmanager
from itertools import count, islice
from pathlib import Path
from unittest.mock import patch

import mlx.core as mx
import mlx.nn as nn
import mlx_lm
import numpy as np
import pytest
import tiny
from mlx_lm.models.cache import (
    RotatingKVCache,
    load_prompt_cache,
    make_prompt_cache,
    save_prompt_cache,
)
from scripted import assert_cache_holds, run, run_mlx_lm, scripted, stream
from tiny import PROMPT

import mlx_mtp


@pytest.fixture(scope="module", params=["llama", "qwen", "window"])
def pair(request, tmp_path_factory):
    """A model as we load it and as mlx-lm does, for each kind of cache, and its greedy ids."""
    if request.param == "window":
        kinds = ["sliding_attention", "full_attention"]
        folder = tmp_path_factory.mktemp("window")
        tiny.write_llama(folder, sliding_window=16, layer_types=kinds)
    else:
        folder = request.getfixturevalue(f"{request.param}_folder")
    stock = mlx_lm.load(str(folder))
    return mlx_mtp.load(folder), stock, run_mlx_lm(stock, 20).tokens


@pytest.mark.parametrize("right", range(5))
def test_the_cache_after_closing_at_each_token(pair, right):
    loaded, stock, plain = pair
    for taken in range(1, 8):
        caches = make_prompt_cache(loaded[0])
        with scripted(plain, right):
            responses = stream(loaded, 20, depth=4, prompt_cache=caches)
            seen = list(islice(responses, taken))
            responses.close()
        assert [response.token for response in seen] == plain[:taken]
        assert_cache_holds(caches, stock[0], PROMPT + plain[:taken])
    assert seen[-1].stats.trace[0].accepted == right


@pytest.mark.parametrize("depth", [0, 3])
@pytest.mark.parametrize("taken", range(1, 7))
def test_either_library_continues_from_the_cache(pair, tmp_path, taken, depth):
    loaded, stock, plain = pair
    caches, file = make_prompt_cache(loaded[0]), str(tmp_path / "cache.safetensors")
    with scripted(plain):
        responses = stream(loaded, 6, depth=depth, prompt_cache=caches)
        list(islice(responses, taken))
        if taken < 6:  # the last response finds the caches settled already
            responses.close()
    save_prompt_cache(file, caches)
    following, expected = plain[taken : taken + 1], plain[taken + 1 : taken + 9]
    assert run(loaded, 8, following, prompt_cache=caches).tokens == expected
    assert run_mlx_lm(stock, 8, following, prompt_cache=load_prompt_cache(file)).tokens == expected


@pytest.mark.parametrize("right", range(4))
def test_rejected_tokens_change_no_bit_of_later_logits(pair, right):
    loaded, _, plain = pair
    runs = []
    for wrong_by in (1, 57):
        with scripted(plain, right, wrong_by):
            runs.append(run(loaded, 20, depth=4))
    assert runs[0].drafts != runs[1].drafts and runs[0].tokens == plain
    np.testing.assert_array_equal(runs[0].logprobs, runs[1].logprobs)


@contextmanager
def failing_last_layer(model, failing, error):
    """In pass number `failing`, all the layers but the last have run when `error` is raised."""
    passes, mlp = count(), model.layers[-1].mlp

    class Failing(nn.Module):
        def __call__(self, x):
            if next(passes) == failing:
                raise error
            return mlp(x)

    with patch.object(model.layers[-1], "mlp", Failing()):
        yield


@pytest.mark.parametrize("error", [RuntimeError, KeyboardInterrupt])
@pytest.mark.parametrize("depth", [0, 3])
def test_an_error_in_mid_pass(pair, depth, error):
    loaded, stock, plain = pair
    # Passes 0 and 1 read the prompt in chunks, and pass 2 its last token.
    for failing, prompt_read in enumerate([0, 20, len(PROMPT) - 1, *[len(PROMPT)] * 3]):
        seen, caches = [], make_prompt_cache(loaded[0])
        options = {"depth": depth, "prompt_cache": caches, "prefill_step_size": 20}
        failure = failing_last_layer(loaded[0], failing, error)
        with scripted(plain, right=2), failure, pytest.raises(error):
            seen.extend(response.token for response in stream(loaded, 20, **options))
        assert len(seen) == max(0, failing - 3) * (3 if depth else 1)
        assert_cache_holds(caches, stock[0], PROMPT[:prompt_read] + seen)


def test_an_interrupt_inside_a_windows_update(tmp_path):
    kinds = ["sliding_attention", "full_attention"]
    loaded = mlx_mtp.load(tiny.write_llama(tmp_path, sliding_window=16, layer_types=kinds))
    caches, trim = make_prompt_cache(loaded[0]), RotatingKVCache._trim
    responses = stream(loaded, prompt_cache=caches)
    seen = [next(responses).token]

    def trim_keys_only(cache, size, array, append=None):
        if array is cache.values:
            raise KeyboardInterrupt
        return trim(cache, size, array, append)

    with patch.object(RotatingKVCache, "_trim", trim_keys_only), pytest.raises(KeyboardInterrupt):
        seen.extend(response.token for response in responses)
    assert_cache_holds(caches, loaded[0], PROMPT + seen)


@pytest.mark.parametrize("failing", range(6))
def test_an_error_in_a_callers_processor(pair, failing):
    loaded, stock, plain = pair
    seen, caches = [], make_prompt_cache(loaded[0])

    def processor(history, logits):
        if len(history) == len(PROMPT) + failing:
            raise RuntimeError
        return logits

    responses = stream(loaded, 20, prompt_cache=caches, logits_processors=[processor])
    with scripted(plain), pytest.raises(RuntimeError):
        seen.extend(response.token for response in responses)
    assert seen == plain[:failing]
    assert_cache_holds(caches, stock[0], PROMPT + seen)


def test_a_window_that_keeps_its_first_tokens_is_not_drafted_on(llama):
    """Over several tokens mlx-lm's mask hides those tokens, so drafting would change the text."""

    def window():
        return [RotatingKVCache(16, keep=4) for _ in llama[0].layers]

    expected = run_mlx_lm(llama, prompt_cache=window())
    ours = run(llama, depth="auto", drafter="auto", prompt_cache=window())
    assert ours.tokens == expected.tokens and not ours.stats.drafted
    with pytest.raises(mlx_mtp.MTPError, match=r"cannot draft.*use depth 0"):
        run(llama, drafter="mtp", prompt_cache=window())


def test_nan_in_the_head_costs_only_drafts(folder, stock):
    loaded = mlx_mtp.load(folder)
    norm = loaded[0].mtp.head.norm
    norm.weight = mx.full(norm.weight.shape, mx.nan)
    for options in ({}, {"temp": 1.0, "top_p": 0.9, "seed": 1}, {"repetition_penalty": 1.3}):
        ours = run(loaded, 20, **options)
        assert ours.stats.drafted and ours.tokens == run(stock, 20, depth=0, **options).tokens
        assert all(token < tiny.VOCAB for drafts in ours.drafts for token in drafts)


@pytest.mark.parametrize("depth", [0, 3])
def test_ctrl_c_at_any_moment_of_a_step(pair, depth):
    """A real signal, sent as the engine or a cache calls its nth function."""
    loaded, stock, plain = pair

    def generate(at):
        calls, seen, caches = count(), [], make_prompt_cache(loaded[0])

        def interrupt(frame, event, _):
            folder = Path(frame.f_code.co_filename).parent.name
            counted = event == "call" and folder in ("engine", "cache", "drafters", "sampling")
            if counted and frame.f_code.co_name != "__exit__" and next(calls) == at:
                signal.raise_signal(signal.SIGINT)

        responses = stream(loaded, 6, depth=depth, prompt_cache=caches)
        seen.append(next(responses).token)
        sys.setprofile(interrupt)
        try:
            seen.extend(response.token for response in responses)
        except KeyboardInterrupt:
            return None, seen, caches
        finally:
            sys.setprofile(None)
        return next(calls), seen, caches

    total = generate(-1)[0]
    for at in random.Random(0).sample(range(total), 20):
        finished, seen, caches = generate(at)
        assert finished is None and seen == plain[: len(seen)]
        assert_cache_holds(caches, stock[0], PROMPT + seen)
