"""Ternary Bonsai says what mlx-lm says, and drafts with the head of the Qwen that it came from."""

import json

import mlx.core as mx
import mlx.nn as nn
import mlx_lm
import numpy as np
import pytest
import tiny
import tiny_families
from command import mlx_mtp as command
from mlx.utils import tree_flatten
from mlx_lm.models.prism_hadamard_qwen35 import hadamard_rotate
from scripted import run, run_mlx_lm
from teacher import target_logits

import mlx_mtp

BLOCK = 512  # the smallest that mlx-lm takes


@pytest.fixture(scope="module")
def base(tmp_path_factory):
    with pytest.MonkeyPatch.context() as patch:
        text = tiny_families.MOE_CONFIGS["qwen3_5_moe"]["text_config"]
        dense = {key: value for key, value in text.items() if "expert" not in key}
        dense |= {"model_type": "qwen3_5_text", "hidden_size": BLOCK, "head_dim": 64}
        patch.setattr(tiny_families, "WIDTH", BLOCK)
        patch.setitem(tiny_families.MOE_CONFIGS, "qwen3_5", {"text_config": dense})
        return tiny_families.write(tmp_path_factory.mktemp("base"), "qwen3_5")[0]


def write_bonsai(base, folder, norms):
    """Each matrix is rotated if it is wide enough, and then has 2 bits."""
    model, _ = mlx_lm.load(str(base))
    tensors, modules = {n: t.astype(norms) for n, t in tree_flatten(model.parameters())}, []
    signs = mx.array(np.random.default_rng(0).choice([-1.0, 1.0], BLOCK), mx.float32)
    for path, layer in model.language_model.named_modules():
        if type(layer) in (nn.Linear, nn.Embedding) and not path.endswith(("proj_a", "proj_b")):
            name, matrix = f"language_model.{path}", layer.weight
            if block := BLOCK * (matrix.shape[1] == BLOCK):
                matrix, tensors[f"{name}.signs"] = hadamard_rotate(matrix, BLOCK, signs), signs
            parts = mx.quantize(matrix.astype(mx.float16), 128, 2)
            tensors |= zip(
                [f"{name}.{n}" for n in ("weight", "scales", "biases")], parts, strict=True
            )
            embedding = type(layer) is nn.Embedding
            modules.append(
                {"path": path, "block": block, "embedding": embedding, "dtype": "float16"}
            )
    config = {
        "model_type": "prism_hadamard_qwen35",
        "text_config": tiny_families.config_of(base)["text_config"] | {"mtp_num_hidden_layers": 0},
        "tensor_namespace": "mlx-vlm-qwen3_5",
        "quantization": {"bits": 2, "group_size": 128, "mode": "affine"},
        "modules": modules,
    }
    (tiny_families.save(folder, config, tensors) / "README.md").write_text(
        "---\nbase_model: some/base\n---\n"
    )
    return folder


@pytest.mark.parametrize("norms, tolerance", [(mx.float32, 0.02), (mx.float16, 0.1)], ids=str)
def test_it_drafts_with_its_bases_head(hub, base, tmp_path, norms, tolerance):
    hub.repos["some/base"], folder = base, write_bonsai(base, tmp_path, norms)
    assert json.loads(command("inspect", folder, "--json").out)["head"]["source"] == "some/base"
    loaded, stock = mlx_mtp.load(folder), mlx_lm.load(str(folder))
    prompt = tiny.PROMPT[:8]
    expected = stock[0](mx.array([prompt]))[0]
    np.testing.assert_allclose(target_logits(loaded[0], prompt), expected, atol=tolerance)
    ours = run(loaded, 12, prompt)
    assert ours.stats.accepted and ours.tokens == run_mlx_lm(stock, 12, prompt).tokens
