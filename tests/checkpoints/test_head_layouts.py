"""A head's tensors in each published layout, and heads that do not fit."""

from dataclasses import replace
from pathlib import Path

import families
import mlx.core as mx
import mlx.nn as nn
import mlx_lm
import numpy as np
import pytest
import tiny
import tiny_families
from mlx.utils import tree_flatten
from scripted import run
from tiny_families import NEXT_TOKEN_LAYER, one_by_one

from mlx_mtp import MTPError
from mlx_mtp.checkpoints import StoredHead
from mlx_mtp.kernels import Kernels
from mlx_mtp.models import attach, attach_head


def stored(name):
    _, folder = families.folders(name)
    tensors = tiny.read_tensors(folder)
    if name.startswith("gemma"):
        return StoredHead(folder, tensors, None, None, tiny_families.config_of(folder))
    prefix = "mtp." if name.startswith("qwen") else NEXT_TOKEN_LAYER
    own = {n.removeprefix(prefix): t for n, t in tensors.items() if n.startswith(prefix)}
    return StoredHead(Path(name), own, None, False)


def attached(name, head, dtype=mx.float32):
    model, _ = mlx_lm.utils.load_model(families.folders(name)[0])
    model.set_dtype(dtype)
    attach(model, Kernels(), None)
    attach_head(model, head)
    return model


def parameters(module):
    return dict(tree_flatten(module.parameters()))


def assert_same(ours, theirs):
    assert ours.keys() == theirs.keys()
    for name, tensor in ours.items():
        np.testing.assert_allclose(np.array(tensor), np.array(theirs[name]), atol=1e-6)


def quantised(tensors, mode="affine"):
    """As converters store them: every matrix but the routers."""
    found = dict(tensors)
    for name, tensor in tensors.items():
        if tensor.ndim == 2 and not name.endswith(("gate.weight", "centroids.weight")):
            parts = mx.quantize(tensor, 32, 8, mode=mode)
            path = name.removesuffix("weight")
            found |= dict(zip((name, f"{path}scales", f"{path}biases"), parts, strict=False))
    return found


@pytest.mark.parametrize("bits", [None, 8])
@pytest.mark.parametrize("layout", [dict, one_by_one], ids=["stacked", "one by one"])
def test_qwens_experts_in_the_other_layouts(layout, bits):
    head = attached("qwen3_5_moe", stored("qwen3_5_moe")).mtp.head
    if bits:
        nn.quantize(head, 32, bits)
    again = StoredHead(Path(), layout(parameters(head)), None, True)
    assert_same(parameters(attached("qwen3_5_moe", again).mtp.head), parameters(head))


@pytest.mark.parametrize("mode", ["affine", "mxfp8"])
@pytest.mark.parametrize("name", ["deepseek_v3", "gemma4", "gemma4_edge"])
def test_a_head_that_is_stored_quantised(name, mode):
    head, whole = stored(name), run(families.loaded(name), 12, depth=1)
    model = attached(name, replace(head, tensors=quantised(head.tensors, mode)))
    ours = run((model, families.loaded(name)[1]), 12, depth=1)
    assert ours.tokens == whole.tokens and ours.stats.accepted >= whole.stats.accepted - 1 > 0


def test_fp8_blocks_are_scaled_each_by_its_own_factor():
    head, fp8, decoded = stored("deepseek_v3"), {}, {}
    for name, tensor in head.tensors.items():
        if "_proj" in name and "eh_proj" not in name:
            rows, columns = (np.arange(size) // 128 for size in tensor.shape)
            scales = np.random.default_rng(0).uniform(1, 2, (rows[-1] + 1, columns[-1] + 1)) / 500
            factors = mx.array(scales[rows[:, None], columns])
            fp8[name], fp8[f"{name}_scale_inv"] = mx.to_fp8(tensor / factors), mx.array(scales)
            decoded[name] = mx.from_fp8(fp8[name], mx.float32) * factors
    models = (
        attached("deepseek_v3", replace(head, tensors=head.tensors | t)) for t in (fp8, decoded)
    )
    assert_same(*(parameters(model.mtp.head) for model in models))


def test_a_routers_bias_stays_in_float32():
    name = "layers.0.mlp.gate.e_score_correction_bias"
    head = parameters(attached("glm4_moe", stored("glm4_moe"), mx.bfloat16).mtp.head)
    assert mx.array_equal(
        head.pop(name), stored("glm4_moe").tensors[name.removeprefix("layers.0.")]
    )
    assert {tensor.dtype for tensor in head.values()} == {mx.bfloat16}


def test_the_copies_of_the_models_matrices_are_never_read():
    head = stored("glm4_moe")
    for name in ("embed_tokens.weight", "shared_head.head.weight"):
        head.tensors[name] = mx.arange(tiny.VOCAB * 100_000.0).reshape(tiny.VOCAB, -1)
    mx.reset_peak_memory()
    before = mx.get_active_memory()
    model = attached("glm4_moe", head)
    assert mx.get_peak_memory() - before < 10e6
    assert all(len(tensor) != tiny.VOCAB for tensor in parameters(model.mtp.head).values())


@pytest.mark.parametrize(
    "name, routers",
    [
        ("qwen3_5_moe", {"layers.0.mlp.gate", "layers.0.mlp.shared_expert_gate"}),
        ("deepseek_v3", {"layers.0.mlp.gate"}),
        ("gemma4_edge", {"masked_embedding.centroids"}),
    ],
)
def test_a_head_on_a_quantised_model_gets_8_bits_but_for_its_routers(name, routers):
    modules = families.loaded(name, 4)[0].mtp.head.named_modules()
    bits = {
        path: getattr(m, "bits", 0) for path, m in modules if "weight" in m and m.weight.ndim > 1
    }
    assert bits == {path: 0 if path in routers else 8 for path in bits} and routers < bits.keys()


EXPERT, KV_B = "mlp.experts.2.up_proj.weight", "self_attn.kv_b_proj"


@pytest.mark.parametrize(
    "name, change, cause",
    [
        ("glm4_moe", {"enorm.weight": None}, "lacks enorm.weight"),
        ("glm4_moe", {EXPERT: None}, f"lacks {EXPERT}"),
        ("glm4_moe", {EXPERT: mx.zeros((3, 3))}, "differ in shape"),
        ("glm4_moe", {EXPERT: mx.zeros((192, 64), mx.uint8)}, "differ in shape or type"),
        ("glm4_moe", {"eh_proj.weight": mx.zeros((64, 128), mx.uint8)}, "holds .*uint8"),
        ("glm4_moe", {"eh_proj.weight": mx.zeros((64, 16), mx.uint32)}, "lacks the scales"),
        ("glm4_moe", {"eh_proj.weight_scale_inv": mx.ones((2, 2))}, "not FP8"),
        ("glm4_moe", {"embed_tokens.weight": mx.zeros((9, 64))}, "vocabulary"),
        ("glm4_moe", {"mlp.gate.scales": mx.zeros((4, 1))}, "has a tensor mlp.gate.scales"),
        ("deepseek_v3", {f"{KV_B}.weight": mx.zeros((9, 9))}, r"kv_b_proj.weight is \(9, 9\)"),
        ("deepseek_v3", {f"{KV_B}.scales": mx.zeros((256, 999))}, "other widths"),
        ("qwen3_5_moe", {"layers.0.mlp.experts.gate_up_proj": mx.zeros(3)}, r"is \(3,\)"),
        ("qwen3_5_moe", {"layers.0.mlp.experts.down_proj": None}, "lacks .*down_proj"),
        ("gemma4", {"model.layers.1.layer_scalar": None}, "lacks model.layers.1.layer_scalar"),
        ("gemma4_edge", {"masked_embedding.token_ordering": mx.arange(1, 321)}, "token_ordering"),
    ],
)
def test_a_damaged_head_is_refused(name, change, cause):
    head = stored(name)
    tensors = {key: t for key, t in (head.tensors | change).items() if t is not None}
    with pytest.raises(MTPError, match=f"{cause}.*--head"):
        attached(name, replace(head, tensors=tensors))


@pytest.mark.parametrize(
    "change, text_change, cause",
    [
        ({"backbone_hidden_size": 64}, {}, "width of 64, not 128"),
        ({}, {"vocab_size": 640}, "vocabulary of 640, not 320"),
        ({}, {"head_dim": 64}, "sliding_attention layers cannot read"),
        ({"centroid_intermediate_top_k": 33}, {}, "keeps 33 of 32"),
        ({}, {"num_hidden_layers": None}, "its config"),
    ],
)
def test_another_models_assistant_is_refused(change, text_change, cause):
    head = stored("gemma4_edge")
    config = head.config | change | {"text_config": head.config["text_config"] | text_change}
    with pytest.raises(MTPError, match=f"{cause}.*--head"):
        attached("gemma4_edge", replace(head, config=config))


@pytest.mark.parametrize(
    "name, other, cause",
    [
        ("glm4_moe", "gemma4", "it is a Gemma 4 assistant"),
        ("gemma4", "glm4_moe", "Gemma 4 drafts with an assistant"),
        ("glm4_moe", "qwen3_5_moe", "it has a tensor"),
        ("qwen3_5_moe", "deepseek_v3", "it has a tensor"),
    ],
)
def test_another_familys_head_is_refused(name, other, cause):
    with pytest.raises(MTPError, match=f"{cause}.*--head"):
        attached(name, stored(other))


def test_an_assistant_with_its_own_output_matrix_scores_with_that():
    head = stored("gemma4")
    own = head.tensors["lm_head.weight"] = -head.tensors["model.embed_tokens.weight"]
    assert mx.array_equal(attached("gemma4", head).mtp.head.output_layer.weight, own)
