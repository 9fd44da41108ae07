"""Checkpoints as other runtimes' converters and pruners leave them."""

import json
import re
import shutil

import families
import mlx.core as mx
import pytest
import tiny
import tiny_families
from command import mlx_mtp as command
from huggingface_hub import constants
from mlx.utils import tree_flatten
from scripted import run, run_mlx_lm
from tiny_families import config_of

import mlx_mtp


def test_glms_head_as_mlx_vlm_splits_it(tmp_path):
    splitter = pytest.importorskip("mlx_vlm.speculative.drafters.glm4_moe_lite_mtp.split")
    model, _ = families.folders("glm4_moe_lite")
    whole = run(families.loaded("glm4_moe_lite"), 16, depth=1)
    for bits in (None, 8):
        head = splitter.split_glm4_moe_lite_mtp(str(model), str(tmp_path / str(bits)), q_bits=bits)
        ours = run(mlx_mtp.load(model, head=head), 16, depth=1)
        assert ours.tokens == whole.tokens and ours.stats.accepted >= whole.stats.accepted - 1 > 0


def test_a_head_only_repo_inside_a_checkpoint_on_the_hub(hub, stripped, qwen, tmp_path):
    folder = hub.repos["some/bundle"] = shutil.copytree(stripped, tmp_path / "repo")
    head = dict(tree_flatten(qwen[0].mtp.head.parameters()))
    tiny_families.save(folder / "mtp", {"model_type": "qwen3_5_mtp"}, head)
    assert run(mlx_mtp.load("some/bundle")).drafts == run(qwen).drafts


@pytest.mark.parametrize(
    "name, key", [("qwen3_next", "num_experts"), ("glm4_moe", "n_routed_experts")]
)
def test_a_pruned_model_drafts_with_its_bases_head(name, key, tmp_path):
    base, _ = families.folders(name)
    tensors = {
        path: tensor[:2] if ".mlp.gate." in path else tensor
        for path, tensor in tiny.read_tensors(base).items()
        if not re.search(r"experts\.[23]\.|^mtp\.|layers\.2\.", path)
    }
    pruned = tiny_families.save(tmp_path, config_of(base) | {key: 2, "n_group": 1}, tensors)
    loaded = mlx_mtp.load(pruned, head=base)
    ours = run(loaded, 24)
    assert ours.stats.accepted and ours.tokens == run_mlx_lm(loaded, 24).tokens


def test_an_mtplx_bundle_as_a_folder_and_from_the_hub(hub, tmp_path, monkeypatch):
    model, assistant = families.folders("gemma4")
    shutil.copytree(model, tmp_path / "target")
    shutil.copytree(assistant, tmp_path / "drafter")
    (tmp_path / "mtplx_pair.json").write_text(json.dumps({"layout": {"assistant": "drafter"}}))
    hub.repos["some/pair"] = tmp_path
    for name in (tmp_path, "some/pair"):
        assert json.loads(command("inspect", name, "--json").out)["head"]["place"] == "side file"
    expected = run(families.loaded("gemma4"), 8).drafts
    assert run(mlx_mtp.load(model, head="some/pair"), 8).drafts == expected
    shutil.rmtree(hub.heads)
    for name in (tmp_path, tmp_path / "target", "some/pair"):
        assert run(mlx_mtp.load(name), 8).drafts == expected
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)
    assert run(mlx_mtp.load("some/pair"), 8).drafts == expected


def test_modelopts_format_is_named(qwen_folder, stripped, tmp_path):
    def in_fp8(tensors, name):
        return tensors | {name: mx.to_fp8(tensors[name]), f"{name}_scale": mx.array(1.0)}

    head = tmp_path / "head.safetensors"
    mx.save_safetensors(str(head), in_fp8(tiny.head_tensors(qwen_folder), "mtp.fc.weight"))
    result = command("generate", "--model", stripped, "--head", head)
    result.assert_refused("quantised as ModelOpt", "unquantised checkpoint")

    source, _ = families.folders("glm4_moe")
    tensors = in_fp8(tiny.read_tensors(source), "lm_head.weight")
    folder = tiny_families.save(tmp_path / "model", config_of(source), tensors)
    settings = {"quant_method": "modelopt", "quantization": {"quant_algo": "FP8"}}
    (folder / "hf_quant_config.json").write_text(json.dumps(settings))
    command("generate", "--model", folder).assert_refused("quantised as modelopt", "MLX conversion")


def test_nemotrons_head_as_mlx_vlm_splits_it(tmp_path):
    splitter = pytest.importorskip("mlx_vlm.speculative.drafters.nemotron_h_mtp.split")
    model, _ = families.folders("nemotron_h")
    head = splitter.NemotronHMTPSplitter().split(str(model), str(tmp_path))
    expected = run(families.loaded("nemotron_h"), 16).drafts
    assert run(mlx_mtp.load(model, head=head), 16).drafts == expected
