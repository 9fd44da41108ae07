"""`generate` with models from elsewhere, and with bad arguments."""

import mlx.core as mx
import mlx_lm
import numpy as np
import pytest
import tiny
from mlx_lm.models.cache import KVCache
from other_families import write_other
from scripted import run, run_mlx_lm
from tiny import PROMPT

import mlx_mtp
from mlx_mtp import MTPError
from mlx_mtp.checkpoints import context_size


def test_generate_returns_the_text_for_any_form_of_prompt(llama, capsys):
    expected = mlx_lm.generate(*llama, PROMPT, max_tokens=12)
    for prompt in (bytes(PROMPT).decode(), tuple(PROMPT), mx.array(PROMPT), np.array(PROMPT)):
        assert mlx_mtp.generate(*llama, prompt, max_tokens=12) == expected
    assert not capsys.readouterr().out
    mlx_mtp.generate(*llama, PROMPT, max_tokens=12, verbose=True, num_draft_tokens=2)
    printed = capsys.readouterr().out
    assert f"\n{expected}\n" in printed and "tokens/s" in printed and "at depth 2" in printed


def test_a_model_from_mlx_lms_loader(folder):
    loaded = mlx_lm.load(str(folder))
    expected = run_mlx_lm(loaded).tokens
    ours = run(loaded, depth="auto", drafter="auto")
    assert ours.tokens == expected and "mlx_mtp.load" in ours.stats.mtp_off


@pytest.mark.parametrize("family", ["qwen3", "gemma3_text"])
def test_another_family_drafts_from_its_text(tmp_path, family):
    folder = write_other(tmp_path, family)
    loaded, stock = mlx_mtp.load(folder), mlx_lm.load(str(folder))
    assert run(loaded, 10, depth=0).tokens == run_mlx_lm(stock, 10).tokens
    # A random text of two letters makes for copies that are right and wrong.
    options = {"temp": 2.0, "seed": 1, "logit_bias": {65: 50.0, 66: 50.0}}
    ours, plain = run(loaded, drafter="ngram", **options), run(stock, depth=0, **options)
    assert ours.mixed and ours.tokens == plain.tokens
    np.testing.assert_allclose(ours.logprobs, plain.logprobs, atol=1e-3)


def test_a_cache_that_cannot_roll_back_is_never_drafted_on(tmp_path):
    loaded = mlx_mtp.load(write_other(tmp_path, "mamba"))
    ours = run(loaded, 12, depth="auto", drafter="auto")
    assert ours.tokens == run_mlx_lm(mlx_lm.load(str(tmp_path)), 12).tokens
    assert "cannot be rolled back" in ours.stats.mtp_off
    with pytest.raises(MTPError, match="use depth 0"):
        next(mlx_mtp.stream_generate(*loaded, PROMPT, drafter="ngram"))


def test_max_kv_size_equals_mlx_lms(tmp_path):
    loaded = mlx_mtp.load(write_other(tmp_path, "qwen3"))
    expected = run_mlx_lm(loaded, 60, max_kv_size=16)
    ours = run(loaded, 60, max_kv_size=16, depth="auto", drafter="auto")
    np.testing.assert_allclose(ours.logprobs, expected.logprobs, atol=1e-3)
    with pytest.raises(MTPError, match="a reused prefix would change the text"):
        run(loaded, max_kv_size=16, prefix_cache=mlx_mtp.PrefixCache())


@pytest.mark.parametrize(
    "options, cause",
    [
        ({"prompt": ""}, "the prompt is empty"),
        ({"prompt": [tiny.VOCAB]}, "token ids from 0 to 319"),
        ({"prompt": [{"role": "user", "content": "Hi"}]}, "apply_chat_template"),
        ({"prompt": "caf\udce9"}, "not UTF-8"),
        ({"prompt": [65] * 4096}, "4,096 tokens"),
        ({"count": 0}, "max_tokens is 0"),
        ({"count": 2.5}, "whole number"),
        ({"depth": -1}, "depth is -1"),
        ({"depth": 32}, "from 0 to 31"),
        ({"num_draft_tokens": 2}, "only one"),
        ({"drafter": "eagle"}, "auto, mtp, "),
        ({"stop": [""]}, "stop string"),
        ({"stop": 13}, "stop string"),
        ({"temp": -1}, "temp is -1"),
        ({"temp": float("nan")}, "temp is nan"),
        ({"top_p": 90}, "from 0 to 1"),
        ({"temp": 1, "sampler": print}, "both sampler and temp"),
        ({"logit_bias": {tiny.VOCAB: 1}}, "logit_bias names token 320"),
        ({"xtc_special_tokens": [tiny.VOCAB]}, "xtc_special_tokens is 320"),
        ({"repetition_penalty": -1}, "repetition_penalty is -1"),
        ({"kv_bits": 7}, "kv_bits is 7"),
        ({"kv_bits": 4, "kv_group_size": 128, "quantized_kv_start": 0}, "smaller kv_group_size"),
        ({"prompt_cache": [KVCache()]}, "this model's 2 caches"),
        ({"draft_model": object()}, "draft_model"),
        ({"input_embeddings": object()}, "not a matrix"),
        ({"input_embeddings": mx.zeros((3, 8))}, "3 rows for 36 tokens"),
        ({"input_embeddings": mx.zeros((36, 7))}, "a width of 7"),
        ({"input_embeddings": mx.zeros(1), "prefix_cache": 1}, "no images or prefix_cache"),
        ({"json_schema": "{}"}, "as an object"),
        ({"prompt": None}, "neither text nor"),
    ],
)
def test_bad_arguments_get_a_cause_and_a_cure(llama, options, cause):
    with pytest.raises(MTPError, match=cause) as caught:
        run(llama, **options)
    assert "; " in str(caught.value) and "\n" not in str(caught.value)


def test_an_unknown_keyword_is_not_ignored(llama):
    with pytest.raises(TypeError, match="temperature"):
        run(llama, temperature=0.5)


@pytest.mark.parametrize(
    "scaling, size",
    [
        (None, 1000),
        ({"rope_type": "yarn", "factor": 4.0, "original_max_position_embeddings": 1000}, 4000),
        ({"rope_type": "llama3", "factor": 32.0, "original_max_position_embeddings": 100}, 1000),
    ],
)
def test_the_context_size_counts_rope_scaling(scaling, size):
    config = {"max_position_embeddings": 1000, "rope_scaling": scaling}
    assert context_size(config) == context_size({"text_config": config}) == size


def test_a_cache_that_cannot_be_quantised_is_refused_before_any_text(llama, tmp_path):
    windows = {"layer_types": ["sliding_attention", "full_attention"], "sliding_window": 16}
    windowed = mlx_mtp.load(tiny.write_llama(tmp_path, **windows))
    for loaded, group_size in ((windowed, 64), (llama, 128)):
        with pytest.raises(mlx_mtp.MTPError, match="cannot be quantised"):
            next(mlx_mtp.stream_generate(*loaded, "a", kv_bits=8, kv_group_size=group_size))
