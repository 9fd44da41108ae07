"""Whole models on the Metal backend's fusions, against mlx-lm."""

import gc
from copy import deepcopy

import families
import mlx.core as mx
import mlx.nn as nn
import mlx.optimizers as optim
import mlx_lm
import pytest
import tiny
from emulator import metal_backend
from mlx.utils import tree_flatten
from mlx_lm.tuner.utils import linear_to_lora_layers

from mlx_mtp.kernels import Kernels, Tree
from mlx_mtp.kernels.backend import EXPERTS as GROUP
from mlx_mtp.kernels.backend import FUSIONS
from mlx_mtp.kernels.metal import MetalKernels
from mlx_mtp.models import Target, attach
from mlx_mtp.models.layers import weights_of
from mlx_mtp.models.merging import _SAME_INPUT, merge_projections

EXPERTS = {"experts_swiglu", "experts_down"}
QWEN = {"gated_delta_layer", "add_norm", "norm_rope", "route", *EXPERTS}
LAUNCHED = {
    "qwen3_5_moe": QWEN,
    "qwen3_next": QWEN,
    "glm4_moe": {"add_norm", "norm_rope", "route", *EXPERTS},
    "deepseek_v3": {"add_norm", "route", *EXPERTS},
    "gemma4": {"add_norm", "norm_rope", "route", *EXPERTS},
    "nemotron_h": {"route"},
    "gemma4_edge": {"add_norm", "norm_rope"},
}
TOKENS = mx.array(tiny.PROMPT[:8])


class Traced(MetalKernels):
    """It launches no kernel, so it runs anywhere."""

    ops = ()


class MergesOnly(Traced):
    outputs = frozenset()  # of its products
    compiled = Kernels.compiled  # on a CPU, a trace costs seconds of compilation

    def matmul(self, x, weight):
        self.outputs |= {len(weight.matrix)}
        return super().matmul(x, weight)


def mixed(path, layer):
    """As in mixed-precision uploads: the gates' small projections stay in floats."""
    return hasattr(layer, "to_quantized") and not path.endswith(("in_proj_a", "in_proj_b"))


def twins(folder, kernels, **quantisation):
    stock, ours = (mlx_lm.load(str(folder))[0] for _ in range(2))
    for model in (stock, ours) if quantisation else ():
        nn.quantize(model, **quantisation)
    attach(ours.eval(), kernels, None)
    return stock, ours


def logits_in_passes(model):
    """Four tokens of which two are rejected, then one, then the rest."""
    target, parts = Target(model), []
    caches = target.fresh_caches()
    for tokens, accepted in (TOKENS[mx.array([0, 1, 7, 7])], 2), (TOKENS[2:3], 1), (TOKENS[3:], 5):
        caches.begin(len(tokens), Tree.chain(len(tokens)) if len(tokens) > accepted else None)
        parts.append(target(tokens, caches)[0][:accepted])
        caches.keep(range(accepted))
    return mx.concatenate(parts)


def assert_same_logits(stock, ours):
    expected = stock(TOKENS[None])[0]
    assert mx.abs(logits_in_passes(ours) - expected).max() < 1e-4 * mx.abs(expected).max()


def merged_widths(model):
    groups = (
        weights_of(*(module[name] for name in names if name in module)) or ()
        for module in model.layers[0].modules()
        for names in _SAME_INPUT
    )
    return sorted(len(w.merged.whole.matrix) for group in groups for w in group if w.merged)


@pytest.mark.parametrize("name", LAUNCHED)
def test_a_family_on_its_fusions(name):
    with metal_backend(checked=False) as kernels:
        kernels.default_plan = dict.fromkeys(kernels.group(FUSIONS) + kernels.group(GROUP), 0)
        stock, ours = twins(families.folders(name)[0], kernels)
        assert_same_logits(stock, ours)
        assert set(kernels.log.kernels) == LAUNCHED[name]
        assert not kernels.log.copies


@pytest.mark.parametrize(
    ("quantisation", "widths"),
    [
        ({}, [256, 388]),
        ({"bits": 3}, [256, 388]),
        ({"bits": 6, "class_predicate": mixed}, [4, 256, 384]),
        ({"mode": "mxfp4"}, [256, 388]),
    ],
    ids=["plain", "3 bits", "mixed", "mxfp4"],
)
def test_projections_merge_in_any_format(qwen_folder, quantisation, widths):
    kernels = MergesOnly()
    stock, ours = twins(qwen_folder, kernels, **quantisation)
    assert_same_logits(stock, ours)
    assert merged_widths(ours) == widths
    assert set(widths) <= kernels.outputs


@pytest.mark.parametrize(
    ("bits", "products"), [((4, 4, 4, 8), [3072, 48, 48]), ((5, 4, 4, 4), [2048, 1120])]
)
def test_a_merged_matrix_keeps_a_size_that_mlxs_fast_kernel_takes(bits, products):
    net, kernels = nn.Module(), MergesOnly()
    for name, outputs, own in zip(_SAME_INPUT[2], (2048, 1024, 48, 48), bits, strict=True):
        net[name] = nn.QuantizedLinear(64, outputs, False, bits=own)
    merge_projections(net)
    outputs = kernels.linear(x := mx.ones((2, 64)), weights_of(*net.values()))
    assert kernels.outputs == set(products)
    assert all(map(mx.allclose, outputs, (layer(x) for layer in net.values())))


def test_merged_weights_are_held_once(qwen_folder):
    def held():
        gc.collect()
        mx.synchronize()
        return mx.get_active_memory()

    def sizes(kernels):
        before = held()
        model, _ = mlx_lm.load(str(qwen_folder), lazy=True)
        attach(model, kernels, None)
        mx.eval(model(TOKENS[None]))
        loaded, merges = held() - before, merged_widths(model)
        model.set_dtype(mx.float16)
        mx.eval(model.parameters())
        return loaded, held() - before, merges

    *plain, _ = sizes(Kernels())
    *merged, widths = sizes(MergesOnly())
    assert widths
    assert merged == pytest.approx(plain, rel=0.05)


def test_a_merged_model_saves_what_it_loaded(qwen_folder, tmp_path):
    stock, ours = twins(qwen_folder, MergesOnly(), bits=4)
    mlx_lm.utils.save_model(tmp_path, ours)
    saved, expected = tiny.read_tensors(tmp_path), dict(tree_flatten(stock.parameters()))
    assert saved.keys() == expected.keys()
    assert all(mx.array_equal(saved[name], expected[name]) for name in saved)


@pytest.mark.parametrize("lora", [False, True])
def test_a_merged_model_trains_and_then_uses_its_new_weights(qwen_folder, lora):
    def loss(model):
        return nn.losses.cross_entropy(model(TOKENS[None, :-1])[0], TOKENS[1:]).mean()

    stock, ours = twins(qwen_folder, MergesOnly())
    before = logits_in_passes(ours)
    for model in stock, ours:
        if lora:  # on one of the merged layers, and not the first
            model.freeze()
            mx.random.seed(0)
            config = {"rank": 2, "scale": 9.0, "dropout": 0.0, "keys": ["mlp.up_proj"]}
            linear_to_lora_layers(model, 3, config)
        _, gradients = nn.value_and_grad(model.train(), loss)(model)
        optim.SGD(0.01).update(model, gradients)
        model.eval()
    assert_same_logits(stock, ours)
    assert mx.abs(logits_in_passes(ours) - before).max() > 0.1


@pytest.mark.parametrize("name", ["in_proj_qkv", "in_proj_z"])
def test_editing_one_parameter_in_place_ends_its_merge_alone(qwen_folder, name):
    stock, ours = twins(qwen_folder, MergesOnly())
    assert_same_logits(stock, ours)
    for model in stock, ours:
        model.layers[0].linear_attn[name].weight[:40] = 0
    assert_same_logits(stock, ours)
    assert merged_widths(ours) == [256]


def test_a_used_model_can_be_copied_and_the_copy_changed(qwen_folder):
    stock, ours = twins(qwen_folder, MergesOnly())
    assert_same_logits(stock, ours)
    copies = deepcopy(stock), deepcopy(ours)
    for model in copies:
        model.layers[0].mlp.up_proj.weight *= -1
    assert_same_logits(*copies)
    assert_same_logits(stock, ours)


def test_traces_serve_other_weights_and_end_with_their_plan():
    kernels = Traced()
    for seed, bits in enumerate((8, 8, 4)):
        stock, ours = twins(families.folders("qwen3_5_moe")[0], kernels, bits=bits, group_size=32)
        noise = mx.random.uniform(shape=(tiny.WIDTH,), key=mx.random.key(seed))
        for layer in *stock.layers, *ours.layers:
            layer.post_attention_layernorm.weight = noise
        assert_same_logits(stock, ours)
    assert len(kernels.derived) == 3
    kernels.default_plan = {}
    kernels.forget_choices()
    assert_same_logits(stock, ours)
    assert not kernels.derived
