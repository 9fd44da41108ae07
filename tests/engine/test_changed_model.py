"""A model that overflows, is padded or has changed gives no wrong text."""

import mlx.core as mx
import pytest
import tiny
from mlx_lm.models.cache import make_prompt_cache
from mlx_lm.tokenizer_utils import BPEStreamingDetokenizer, SPMStreamingDetokenizer
from mlx_lm.tuner.utils import linear_to_lora_layers
from scripted import forcing, run, run_mlx_lm, stream
from tiny import PROMPT

import mlx_mtp


@pytest.mark.parametrize("kernels", ["auto", "stock"])
@pytest.mark.parametrize("options", [{"depth": 0}, {"depth": 3, "temp": 1.0, "top_p": 0.9}])
def test_activations_that_overflow_float16_end_the_generation(tmp_path, kernels, options):
    loaded = mlx_mtp.load(tiny.write_llama(tmp_path, dtype=mx.float16), kernels=kernels)
    mlp, cache = loaded[0].layers[0].mlp, mlx_mtp.PrefixCache()
    for layer in (mlp.up_proj, mlp.gate_proj):
        layer.weight = layer.weight * 2000
    with pytest.raises(mlx_mtp.MTPError, match=r"token 1 are not finite.*--dtype bfloat16"):
        run(loaded, prefix_cache=cache, **options)
    assert cache.nbytes == 0


@pytest.mark.parametrize("value", [mx.nan, mx.inf])
@pytest.mark.parametrize("options", [{"depth": 0}, {"depth": 3}, {"temp": 1.0, "top_k": 5}])
def test_one_bad_logit_ends_it_at_that_token(llama, value, options):
    def spoil(history, logits):
        spoilt = (mx.arange(tiny.VOCAB) == 300) & (len(history) == len(PROMPT) + 5)
        return mx.where(spoilt, value, logits)

    seen = []
    with pytest.raises(mlx_mtp.MTPError, match="token 6 are not finite"):
        seen.extend(stream(llama, logits_processors=[spoil], **options))
    assert len(seen) == 5


def add_adapter(model):
    linear_to_lora_layers(model, 2, {"rank": 2, "scale": 5.0, "dropout": 0.0})
    for module in model.modules():
        if "lora_b" in module:
            module.lora_b = mx.random.normal(module.lora_b.shape, key=mx.random.key(0))
    model.eval()


def rescale_adapter(model):
    for module in model.modules():
        if "lora_b" in module:
            module.scale = 0.5


def train_one_weight(model):
    model.layers[0].update({"input_layernorm": {"weight": -model.layers[0].input_layernorm.weight}})


def test_no_cache_outlives_the_weights_that_filled_it(folder):
    loaded, cache = mlx_mtp.load(folder), mlx_mtp.PrefixCache()
    run(loaded, 8, prefix_cache=cache)
    for change in (add_adapter, rescale_adapter, train_one_weight):
        run(loaded, 2, prompt_cache=(own := make_prompt_cache(loaded[0])))
        assert run(loaded, 8, prefix_cache=cache).last.cached_tokens == len(PROMPT) - 1
        change(loaded[0])
        ours = run(loaded, 8, prefix_cache=cache)
        assert ours.last.cached_tokens == 0 and ours.tokens == run_mlx_lm(loaded, 8).tokens
        with pytest.raises(mlx_mtp.MTPError, match=r"weights have changed.*make a new one"):
            run(loaded, 2, prompt_cache=own)
        with pytest.raises(mlx_mtp.MTPError, match="weights have changed"):
            mlx_mtp.batch_generate(*loaded, [PROMPT], [own], 2)


def test_nor_does_one_that_ends_with_a_recurrent_state(tmp_path):
    loaded = mlx_mtp.load(tiny.write_qwen(tmp_path))
    layers = loaded[0].language_model.model.layers
    layers.append(layers[0])
    run(loaded, 2, prompt_cache=(own := make_prompt_cache(loaded[0])))
    loaded[0].set_dtype(mx.bfloat16)
    with pytest.raises(mlx_mtp.MTPError, match="weights have changed"):
        run(loaded, 2, prompt_cache=own)


@pytest.mark.parametrize("kind", [BPEStreamingDetokenizer, SPMStreamingDetokenizer])
def test_padding_of_the_output_layer_has_no_text(tmp_path, kind):
    model, tokenizer = mlx_mtp.load(tiny.write_llama(tmp_path, vocab_size=tiny.VOCAB + 64))
    tokenizer._detokenizer = kind(tokenizer._tokenizer)
    tokens = [ord("a"), tiny.VOCAB + 9, ord("b")]
    ours = run((model, tokenizer), 3, logits_processors=[forcing(tokens)])
    assert (ours.tokens, ours.text) == (tokens, "ab")
