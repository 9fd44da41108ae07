"""Whatever a user does to the loaded model has the effect that it has on mlx-lm's."""

import random
import re
from contextlib import ExitStack, contextmanager
from copy import copy
from functools import wraps
from unittest.mock import patch

import families
import mlx.core as mx
import mlx.nn as nn
import mlx_lm
import numpy as np
import pytest
import tiny
import tiny_families
from mlx_lm.models import llama as mlx_llama
from mlx_lm.models.cache import KVCache, make_prompt_cache
from mlx_lm.tuner.utils import linear_to_lora_layers
from scripted import run, run_mlx_lm, stream

import mlx_mtp
from mlx_mtp.kernels import Tree
from mlx_mtp.models import Segment, Target
from mlx_mtp.models import target as target_module

TOKENS = mx.array(tiny.PROMPT[:4], mx.uint32)


def spoilt(out):
    if isinstance(out, tuple):
        first = next(i for i, part in enumerate(out) if part.dtype == mx.float32)
        return (*out[:first], spoilt(out[first]), *out[first + 1 :])
    return out if out is None else 0.5 * out + 0.1 * out[..., ::-1]


def spoiling(function):
    return wraps(function)(lambda *args, **kwargs: spoilt(function(*args, **kwargs)))


class Wrapper(nn.Module):
    def __init__(self, inner, change=spoilt):
        super().__init__()
        self["inner"], self.change = inner, change

    def __getattr__(self, name):
        return self[name] if name in self else getattr(self["inner"], name)

    def __call__(self, *args, **kwargs):
        self.last_call = args  # as a module that records does
        return self.change(self.inner(*args, **kwargs))


def module_at(model, path):
    for name in filter(None, path.split(".")):
        model = model[int(name) if name.isdigit() else name]
    return model


# Each change is made to one model, gives the model to run, and is then undone.


@contextmanager
def swap_class(model, path):
    module = module_at(model, path)
    kind = type(module)
    module.__class__ = type("Spoilt", (kind,), {"__call__": spoiling(kind.__call__)})
    yield model
    module.__class__ = kind


@contextmanager
def patch_method(model, path):
    kinds = type(module_at(model, path)).__mro__
    kind = next(kind for kind in kinds if not kind.__module__.startswith("mlx_mtp"))
    with patch.object(kind, "__call__", spoiling(kind.__call__)):
        yield model


@contextmanager
def wrap(model, path):
    if not path:
        yield Wrapper(model)
        return
    above, _, name = path.rpartition(".")
    parent, key = module_at(model, above), int(name) if name.isdigit() else name
    parent[key] = Wrapper(inner := parent[key])
    yield model
    parent[key] = inner


@contextmanager
def edit_in_place(model, path):
    arrays = [a for a in module_at(model, path).values() if isinstance(a, mx.array)]
    saved = [*map(copy, arrays)]
    for array in arrays:
        array[..., ::2] = 0.5 * array[..., ::2]
    yield model
    for array, old in zip(arrays, saved, strict=True):
        array[:] = old


CHANGES = swap_class, patch_method, wrap, edit_in_place


def through_the_engine(model):
    """Two passes. Where the caches roll back, the first has a wrong draft."""
    target = Target(model)
    caches, parts = target.fresh_caches(), []
    for tokens in (
        TOKENS[:2] if caches.without_rollback else TOKENS[mx.array([0, 1, 0])],
        TOKENS[2:],
    ):
        tree = Tree.chain(3) if len(tokens) > 2 else None
        parts.append(target.forward([Segment(tokens, caches, tree)])[0].logits[:2])
        caches.keep(range(2))
    return mx.concatenate(parts)


def called_directly(model):
    return model(TOKENS[None], cache=make_prompt_cache(model))[0]


def sweep(ours, stock, rng):
    """Returns the share of the changes that moved the logits."""
    intact, moved, modules = called_directly(stock), [], stock.named_modules()
    rng.shuffle(modules)
    through_the_engine(ours), called_directly(ours)  # so that there is something to go stale
    # A path that several layers have is tried in one of them.
    alike = {re.sub(r"\d+", "", path) + type(m).__name__: (path, m) for path, m in modules}
    for path, module in alike.values():
        has_arrays = any(isinstance(value, mx.array) for value in module.values())
        change = rng.choice(CHANGES if has_arrays else CHANGES[:-1])
        way = rng.choice([through_the_engine] * 3 + [called_directly])
        with change(stock, path) as model:
            expected = called_directly(model)
        with change(ours, path) as model:
            assert mx.abs(way(model) - expected).max() < 2e-3, (path, change, way)
        moved.append(mx.abs(expected - intact).max().item() > 4e-3)
    assert Target(ours).packs
    return np.mean(moved)


@pytest.mark.parametrize("name", ["llama", "qwen", *tiny_families.NAMES])
def test_a_change_of_any_module_takes_effect(name, request):
    own = name in ("llama", "qwen")
    folder = request.getfixturevalue(f"{name}_folder") if own else families.folders(name)[0]
    ours, stock = mlx_mtp.load(folder, head=False)[0], mlx_lm.load(str(folder))[0]
    assert sweep(ours, stock, random.Random(name)) > 0.6


@pytest.mark.parametrize("before_loading", [False, True])
@pytest.mark.parametrize(
    ("owner", "name", "value"),
    [
        (mlx_llama, "swiglu", spoiling(mlx_llama.swiglu)),
        (mlx_llama, "swiglu", mx.compile(lambda gate, x: gate * x)),
        (mlx_llama.MLP, "__call__", nn.Identity.__call__),
        (mlx_llama, "create_attention_mask", lambda *_, **__: None),
        (mx.fast, "scaled_dot_product_attention", spoiling(mx.fast.scaled_dot_product_attention)),
        (KVCache, "update_and_fetch", lambda self, keys, values: (keys, values)),
    ],
)
def test_a_patch_takes_effect(llama_folder, llama, owner, name, value, before_loading):
    intact = run(llama, 6).tokens
    with patch.object(owner, name, value):
        ours = mlx_mtp.load(llama_folder) if before_loading else llama
        expected = run_mlx_lm(mlx_lm.load(str(llama_folder)), 6).tokens
        assert run(ours, 6, depth="auto", drafter="auto").tokens == expected != intact
        assert run_mlx_lm(ours, 6).tokens == expected
    assert Target(ours[0]).packs and run(ours, 6).tokens == intact


def change_rope(model):
    model.layers[0].self_attn.rope.base = 2.0


def negate(model):
    weight = model.layers[0].mlp.down_proj.weight
    weight[:] = -weight


def add_lora(model):
    mx.random.seed(0)
    linear_to_lora_layers(model, 1, {"rank": 2, "scale": 20.0, "dropout": 0.0})
    adapted = model.layers[-1].mlp.down_proj
    adapted.lora_b = mx.random.normal(adapted.lora_b.shape)


def quantise(model):
    nn.quantize(model, 32, 3)


def remove_mlp(model):
    model.layers[1].mlp = nn.Identity()


def remove_layer(model):
    model.model.layers = model.layers[1:]


def tie(model):
    model.args.tie_word_embeddings = True


@pytest.mark.parametrize(
    "change", [change_rope, negate, add_lora, quantise, remove_mlp, remove_layer, tie]
)
def test_a_change_without_new_code_costs_only_the_old_prefixes(llama_folder, change):
    ours, stock = mlx_mtp.load(llama_folder), mlx_lm.load(str(llama_folder))
    cache = mlx_mtp.PrefixCache()
    before = run(ours, 8, prefix_cache=cache).tokens
    change(ours[0])
    change(stock[0])
    first, second = (run(ours, 8, prefix_cache=cache) for _ in range(2))
    assert before != first.tokens == second.tokens == run_mlx_lm(stock, 8).tokens
    assert first.last.cached_tokens == 0 < second.last.cached_tokens and Target(ours[0]).packs


@pytest.mark.parametrize(
    ("name", "path"),
    [
        ("qwen3_next", "model.layers.0.mlp"),
        ("gemma4", "language_model.model.layers.2"),
        ("deepseek_v3", "model.layers.1.self_attn"),
        ("nemotron_h", "backbone.norm_f"),
    ],
)
def test_the_head_drafts_past_a_wrapper(name, path):
    ours, stock = families.load(name), mlx_lm.load(str(families.folders(name)[0]))
    with wrap(ours[0], path), wrap(stock[0], path):
        drafted = run(ours, 12)
        assert drafted.mixed and drafted.tokens == run_mlx_lm(stock, 12).tokens
        assert not Target(ours[0]).packs


@pytest.mark.parametrize("path", ["", "language_model.model.layers.0.linear_attn"])
def test_drafting_is_off_with_a_reason_where_a_wrapper_hides_a_state(qwen_folder, path):
    (ours, tokenizer), (stock, _) = mlx_mtp.load(qwen_folder), mlx_lm.load(str(qwen_folder))
    with wrap(ours, path) as ours, wrap(stock, path) as stock:
        plain = run((ours, tokenizer), 6, drafter="auto")
        assert plain.tokens == run_mlx_lm((stock, tokenizer), 6).tokens
        assert "cannot be rolled back" in plain.stats.mtp_off


def test_a_function_in_a_layers_place_is_the_users_code(llama):
    model, layers = copy(llama[0]), llama[0].layers
    model.model = copy(model.model)
    model.model.layers = [lambda x, *_, **__: x, *layers[1:]]
    assert Target(model).has_user_code and not Target(llama[0]).has_user_code


def test_by_default_the_users_code_sees_the_passes_that_it_sees_in_mlx_lm(llama_folder):
    """It steers the last token of a pass, by an amount that nothing in the model holds."""
    ours, stock = mlx_mtp.load(llama_folder), mlx_lm.load(str(llama_folder))
    for model, _ in ours, stock:
        model.layers[0] = Wrapper(model.layers[0], lambda x: x.at[:, -1, :8].add(amount))
    options = {"depth": "auto", "drafter": "auto"}
    prefixes, own, texts = mlx_mtp.PrefixCache(), make_prompt_cache(ours[0]), []
    for amount in (0.5, -0.5):  # noqa: B007
        steered = run(ours, 8, prefix_cache=prefixes, **options)
        assert steered.tokens == run_mlx_lm(stock, 8).tokens and not steered.last.cached_tokens
        assert "code of yours" in steered.stats.mtp_off
        texts.append(steered.text)
        run(ours, 1, prompt_cache=own, **options)
    assert texts[0] != texts[1] and own[0].offset == 2 * (len(tiny.PROMPT) + 1)


@pytest.mark.parametrize(
    ("path", "fused"), [("model.layers.1.mlp", 3), ("lm_head", 4), ("model", 4), ("", 4)]
)
def test_only_the_changed_layer_loses_its_fusion(tmp_path, path, fused):
    model, _ = mlx_mtp.load(tiny.write_llama(tmp_path, num_hidden_layers=4), kernels="stock")
    kernels = model.mtp.kernels
    with ExitStack() as stack:
        model = stack.enter_context(wrap(model, path))
        spy = stack.enter_context(patch.object(kernels, "attention", wraps=kernels.attention))
        through_the_engine(model), called_directly(model)
    assert spy.call_count == 3 * fused


@pytest.mark.parametrize("change", [swap_class, edit_in_place])
def test_a_running_generation_takes_up_a_change(folder, stock, monkeypatch, change):
    monkeypatch.setattr(target_module, "WATCH_SHARE", float("inf"))
    path = max(path for path, _ in stock[0].named_modules() if path.endswith("0.mlp.down_proj"))
    ours, cache = mlx_mtp.load(folder), mlx_mtp.PrefixCache()

    def logprobs(model, responses):
        rows = [next(responses).logprobs for _ in range(3)]
        with change(model, path):
            return np.array(mx.stack(rows + [response.logprobs for response in responses]))

    expected = logprobs(stock[0], mlx_lm.stream_generate(*stock, tiny.PROMPT, 8))
    found = logprobs(ours[0], stream(ours, 8, depth=0, prefix_cache=cache))
    np.testing.assert_allclose(found, expected, atol=2e-3)
    assert cache.nbytes == 0 and not np.allclose(found, run(ours, 8).logprobs, atol=1e-2)


def test_a_gradient_outside_training_is_right_or_names_the_cure(folder, stock):
    def gradient(model):
        embeddings = mx.ones((1, 2, tiny.WIDTH))
        return mx.grad(lambda x: model(None, input_embeddings=x).sum())(embeddings)

    model, _ = mlx_mtp.load(folder, kernels="stock")
    assert mx.allclose(gradient(model), gradient(stock[0]), atol=1e-2)
    with patch.object(model.mtp.kernels, "name", "any other"):
        with pytest.raises(mlx_mtp.MTPError, match=r"call model\.train\(\)"):
            gradient(model)
        assert mx.allclose(gradient(model.train()), gradient(stock[0]), atol=1e-2)


@pytest.mark.parametrize("loader", [mlx_mtp.load, mlx_lm.load])
def test_dynamic_ntk_gives_one_text_however_it_is_cut_into_passes(tmp_path, loader):
    scaling = {"rope_type": "dynamic", "factor": 16.0}
    tiny.write_llama(tmp_path, max_position_embeddings=8, rope_scaling=scaling)
    loaded, prompt = loader(str(tmp_path)), tiny.PROMPT[:4] * 3
    expected = run_mlx_lm(mlx_lm.load(str(tmp_path)), 16, prompt, prefill_step_size=1)
    for options in {"depth": 0}, {"depth": 4}, {"depth": 2, "prefill_step_size": 5}:
        ours = run(loaded, 16, prompt, drafter="auto", draft_model=loaded[0], **options)
        np.testing.assert_allclose(ours.logprobs, expected.logprobs, atol=2e-3)
