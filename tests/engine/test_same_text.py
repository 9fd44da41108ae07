"""In float32, drafting never changes the text."""

import json

import mlx.core as mx
import mlx_lm
import numpy as np
import pytest
import tiny
from mlx.utils import tree_flatten
from mlx_lm.models.cache import QuantizedKVCache, make_prompt_cache
from mlx_lm.tuner.utils import linear_to_lora_layers
from scripted import run, run_mlx_lm, scripted

import mlx_mtp

DEPTHS = range(1, 7)


def assert_same_at_every_depth(loaded, expected, **options):
    for depth in (0, "auto", *DEPTHS):
        ours = run(loaded, len(expected), depth=depth, **options)
        assert ours.tokens == expected, f"depth {depth}"
        assert depth in (0, "auto") or ours.mixed  # what "auto" drafts depends on timings


@pytest.mark.parametrize("kernels", ["auto", "stock"])
def test_greedy_ids_equal_mlx_lms(folder, stock, kernels):
    expected = run_mlx_lm(stock, 200 if kernels == "auto" else 30).tokens
    assert_same_at_every_depth(mlx_mtp.load(folder, kernels=kernels), expected)


@pytest.mark.parametrize("bits", [4, 8])
def test_quantised_greedy_ids_equal_mlx_lms(folder, tmp_path, bits):
    converted = tiny.convert(folder, tmp_path / "converted", bits=bits)
    expected = run_mlx_lm(mlx_lm.load(str(converted))).tokens
    assert_same_at_every_depth(mlx_mtp.load(converted), expected)


@pytest.mark.parametrize("write", [tiny.write_llama, tiny.write_qwen])
def test_bfloat16_text_parts_only_at_a_near_tie(tmp_path, write):
    loaded = mlx_mtp.load(write(tmp_path, dtype=mx.bfloat16))
    plain = run(loaded, 60, depth=0)
    for depth in (1, 3, 6):
        ours = run(loaded, 60, depth=depth)
        assert ours.mixed
        for theirs, token, logprobs in zip(plain.tokens, ours.tokens, plain.logprobs, strict=True):
            assert logprobs[theirs] - logprobs[token] < 0.5
            if token != theirs:
                break


@pytest.mark.parametrize("filters", [{}, {"top_k": 8, "top_p": 0.9, "min_p": 0.02}])
def test_one_seed_gives_one_text(loaded, filters):
    options = {"temp": 1.5, **filters}
    expected = run(loaded, depth=0, seed=1, **options).tokens
    assert_same_at_every_depth(loaded, expected, seed=1, **options)
    assert run(loaded, seed=1, drafter="auto", **options).tokens == expected
    assert run(loaded, seed=2, **options).tokens != expected


def test_logprobs_equal_mlx_lms(loaded, stock):
    ours = run(loaded)
    assert ours.mixed
    np.testing.assert_allclose(ours.logprobs, run_mlx_lm(stock).logprobs, atol=1e-3)


def test_the_chunk_size_changes_neither_text_nor_drafts(loaded):
    whole = run(loaded)
    assert whole.mixed
    for size in (1, 2, 7, len(tiny.PROMPT) - 1):
        chunked = run(loaded, prefill_step_size=size)
        assert (chunked.tokens, chunked.drafts) == (whole.tokens, whole.drafts)


def test_prefill_reports_progress_as_mlx_lm_does(llama):
    ours, theirs = [], []
    run(llama, 2, prefill_step_size=16, prompt_progress_callback=lambda *a: ours.append(a))
    run_mlx_lm(llama, 2, prefill_step_size=16, prompt_progress_callback=lambda *a: theirs.append(a))
    assert ours == theirs


def test_a_prompt_of_one_token(loaded, stock):
    ours = run(loaded, prompt=[65])
    assert ours.mixed and ours.tokens == run_mlx_lm(stock, prompt=[65]).tokens


@pytest.mark.parametrize("keys", [None, ["self_attn.q_proj", "mlp.down_proj", "lm_head"]])
def test_lora_adapters(folder, stock, tmp_path, keys):
    model, _ = mlx_lm.load(str(folder))
    model.freeze()
    lora = {"rank": 4, "scale": 1.0, "dropout": 0.0}
    lora |= {"keys": [*keys, "language_model.lm_head"]} if keys else {}
    mx.random.seed(0)
    linear_to_lora_layers(model, 2, lora)
    trainable = tree_flatten(model.trainable_parameters())
    adapters = {name: 0.04 * mx.random.normal(tensor.shape) for name, tensor in trainable}
    mx.save_safetensors(str(tmp_path / "adapters.safetensors"), adapters)
    config = {"num_layers": 2, "lora_parameters": lora}
    (tmp_path / "adapter_config.json").write_text(json.dumps(config))

    expected = run_mlx_lm(mlx_lm.load(str(folder), adapter_path=str(tmp_path)))
    ours = run(mlx_mtp.load(folder, adapter_path=tmp_path))
    assert ours.mixed and ours.tokens == expected.tokens
    np.testing.assert_allclose(ours.logprobs, expected.logprobs, atol=1e-3)
    assert np.abs(ours.logprobs[0] - run_mlx_lm(stock, 1).logprobs[0]).max() > 0.02


@pytest.mark.parametrize("after", [-20, 0, 1, 2, 3, 4, 9])
def test_the_cache_is_quantised_at_the_token_where_mlx_lm_does_it(loaded, stock, after):
    options = {"kv_bits": 4, "quantized_kv_start": len(tiny.PROMPT) + after}
    expected = run_mlx_lm(stock, 16, **options)
    caches = make_prompt_cache(loaded[0])
    with scripted(expected.tokens, right=3):
        ours = run(loaded, 16, depth=4, prompt_cache=caches, **options)
    assert ours.mixed and ours.tokens == expected.tokens
    assert type(caches[-1]) is QuantizedKVCache
    # Quantising a token early or late moves these by over 0.2.
    np.testing.assert_allclose(ours.logprobs, expected.logprobs, atol=0.1)


@pytest.mark.parametrize("length", [3, 12, 15, 16, 17, 36])
def test_a_sliding_window_wraps(tmp_path, length):
    kinds = ["sliding_attention", "full_attention"]
    folder = tiny.write_llama(tmp_path, sliding_window=16, layer_types=kinds)
    prompt = tiny.PROMPT[:length]
    expected = run_mlx_lm(mlx_lm.load(str(folder)), 48, prompt)
    for depth in (1, 4):
        ours = run(mlx_mtp.load(folder), 48, prompt, depth=depth)
        assert ours.mixed and ours.tokens == expected.tokens
        assert any(response.from_draft for response in ours.responses[20:])
        np.testing.assert_allclose(ours.logprobs, expected.logprobs, atol=1e-3)
