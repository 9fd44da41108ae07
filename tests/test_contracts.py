"""What we lean on in mlx-lm, and what a model that we loaded still owes it."""

import copy
import dataclasses
import inspect

import mlx.core as mx
import mlx.nn as nn
import mlx_lm
import numpy as np
import pytest
import tiny
from mlx.utils import tree_flatten
from mlx_lm import sample_utils
from mlx_lm.generate import generate_step, setup_arg_parser
from mlx_lm.models import cache as caches
from mlx_lm.utils import DEFAULT_ALLOW_PATTERNS, infer_quant_config
from scripted import run, run_mlx_lm
from tiny import PROMPT, WIDTH

import mlx_mtp
from mlx_mtp.cli.generate import generate as command
from mlx_mtp.engine import Options
from mlx_mtp.kernels import Tree
from mlx_mtp.models import Target
from mlx_mtp.sampling import make_settings


def assert_close(ours, theirs):
    np.testing.assert_allclose(np.array(ours), np.array(theirs), atol=2e-4, rtol=1e-4)


def normal(*shape):
    return mx.array(np.random.default_rng(sum(shape)).standard_normal(shape), mx.float32)


@pytest.mark.parametrize("bits", [None, 4])
def test_each_swapped_module_equals_its_parent(folder, tmp_path, bits):
    converted = tiny.convert(folder, tmp_path / "converted", bits=bits)
    ours, theirs = mlx_mtp.load(converted)[0], mlx_lm.load(str(converted))[0]
    parents, checked = dict(theirs.named_modules()), set()
    for name, module in ours.named_modules():
        parent = parents[name]
        assert isinstance(module, type(parent))
        if type(module) is type(parent) or "layers" in module:
            continue
        checked.add(type(module).__name__.removeprefix("Quantized"))
        if "weight" not in module:
            x = normal(2, 5, WIDTH)
            mask = ["causal"] if "self_attn" in module else []
            assert_close(module(x, *mask), parent(x, *mask))
            continue
        x = normal(2, 3, module.weight.shape[-1] * 32 // getattr(module, "bits", 32))
        assert_close(*(getattr(layer, "as_linear", layer)(x) for layer in (module, parent)))
    assert len(checked) >= 5 and checked > {"Linear", "Embedding", "RMSNorm"}


def test_layers_on_our_caches_equal_their_parents_on_stock_ones(loaded, stock):
    ours = Target(loaded[0]).caches(caches.make_prompt_cache(loaded[0]))
    theirs = caches.make_prompt_cache(stock[0])
    for count in (20, 1, 4):
        x = normal(1, count, WIDTH)
        ours.begin(count, Tree.chain(4) if count == 4 else None)
        for index, (layer, parent) in enumerate(
            zip(loaded[0].layers, stock[0].layers, strict=True)
        ):
            mask = None if getattr(layer, "is_linear", False) or count == 1 else "causal"
            assert_close(layer(x, mask, ours.layers[index]), parent(x, mask, theirs[index]))
        ours.keep(range(count))


def test_the_model_returns_the_state_after_the_last_norm(stock):
    text, tokens = getattr(stock[0], "language_model", stock[0]), mx.array([PROMPT])
    assert_close(text.lm_head(text.model(tokens)), stock[0](tokens))


def test_mlx_lm_drops_the_head_and_shifts_raw_norms_once(qwen_folder, tmp_path):
    raw = tiny.read_tensors(qwen_folder)["model.language_model.norm.weight"]
    for folder in (qwen_folder, tiny.convert(qwen_folder, tmp_path / "converted", head=False)):
        model, _ = mlx_lm.load(str(folder))
        assert not any("mtp" in name for name, _ in tree_flatten(model.parameters()))
        assert_close(model.language_model.model.norm.weight, raw + 1)
    assert {"*.json", "model*.safetensors"} <= set(DEFAULT_ALLOW_PATTERNS)


def test_a_matrixs_quantisation_is_told_from_its_shapes():
    weight, scales, _ = mx.quantize(normal(8, 128), 32, 6)
    found = infer_quant_config("m", nn.Linear(128, 8), {"m.weight": weight, "m.scales": scales})
    assert found == {"group_size": 32, "bits": 6, "mode": "affine"}


@pytest.mark.parametrize("kind", [caches.KVCache, caches.QuantizedKVCache])
def test_appending_caches_trim_exactly(kind):
    trimmed, direct = kind(), kind()
    start, rejected, later = (normal(1, 1, count, 64) for count in (254, 4, 3))
    for part in (start, rejected):
        trimmed.update_and_fetch(part, part)
    trimmed.trim(4)
    direct.update_and_fetch(start, start)
    results = (tree_flatten(cache.update_and_fetch(later, later)) for cache in (trimmed, direct))
    assert all(mx.array_equal(a, b) for (_, a), (_, b) in zip(*results, strict=True))


def test_a_window_is_in_time_order_after_several_tokens():
    cache, times = caches.RotatingKVCache(4), mx.arange(9).reshape(1, 1, 9, 1)
    for part in mx.split(times, [1, 2, 3, 4, 5, 6], axis=2):
        cache.update_and_fetch(part, part)
    assert cache.keys.flatten().tolist() == [3, 4, 5, 6, 7, 8]
    twin = caches.RotatingKVCache(1)
    twin.state = cache.state
    assert vars(twin).keys() == vars(cache).keys()
    assert all(vars(twin)[name] is value for name, value in vars(cache).items())


def test_every_argument_of_mlx_lms_factories_is_read_back():
    sampling = {"temp": 0.7, "top_p": 0.9, "min_p": 0.1, "min_tokens_to_keep": 2, "top_k": 5}
    sampling |= {"xtc_probability": 0.3, "xtc_threshold": 0.2, "xtc_special_tokens": [1]}
    assert sampling.keys() == inspect.signature(sample_utils.make_sampler).parameters.keys()
    sampler = sample_utils.make_sampler(**sampling)
    settings = make_settings(Options(sampler=sampler, seed=1), 100)
    assert settings == make_settings(Options(seed=1, **sampling), 100) and not settings.stateful
    penalties = {f"{kind}_penalty": 1.1 for kind in ("repetition", "presence", "frequency")}
    processors = sample_utils.make_logits_processors({1: 1.0}, **penalties)
    assert (
        len(processors) == 4
        and not make_settings(Options(logits_processors=processors), 100).stateful
    )


def test_we_take_mlx_lms_keywords_with_its_defaults():
    ours = {field.name: field.default for field in dataclasses.fields(Options)}
    elsewhere = {"prompt", "model", "stream", "sampler", "logits_processors"}
    theirs = inspect.signature(generate_step).parameters
    assert {
        name: theirs[name].default for name in theirs.keys() - elsewhere
    }.items() <= ours.items()
    parameters = list(inspect.signature(mlx_lm.load).parameters)
    assert list(inspect.signature(mlx_mtp.load).parameters)[: len(parameters)] == parameters


def test_the_command_takes_mlx_lms_text_flags():
    theirs = {flag for action in setup_arg_parser()._actions for flag in action.option_strings}
    ours = {flag for parameter in command.params for flag in parameter.opts}
    assert theirs - ours == {"-h", "--help"}


def test_mlx_lm_generates_with_our_model(loaded, stock):
    assert run_mlx_lm(loaded).tokens == run_mlx_lm(stock).tokens
    prompts = [PROMPT[:5], PROMPT[:20], PROMPT]
    ours, theirs = (mlx_lm.batch_generate(*m, prompts, max_tokens=10) for m in (loaded, stock))
    assert ours.texts == theirs.texts


def test_a_deep_copy_drafts_as_the_original(loaded):
    ours, original = run((copy.deepcopy(loaded[0]), loaded[1])), run(loaded)
    assert ours.mixed and (ours.tokens, ours.drafts) == (original.tokens, original.drafts)


def test_our_model_trains_as_mlx_lms(folder):
    tokens = mx.array([PROMPT[:8]])

    def gradients(model):
        def loss():
            return nn.losses.cross_entropy(model(tokens[:, :-1]), tokens[:, 1:]).mean()

        return dict(tree_flatten(nn.value_and_grad(model.train(), loss)()[1]))

    ours, theirs = gradients(mlx_mtp.load(folder)[0]), gradients(mlx_lm.load(str(folder))[0])
    assert ours.keys() == theirs.keys()
    for name, gradient in ours.items():
        assert_close(gradient, theirs[name])
