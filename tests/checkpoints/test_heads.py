"""Finding and reading heads."""

import json
import shutil

import mlx.core as mx
import mlx.nn as nn
import mlx_lm
import numpy as np
import pytest
import tiny
import tiny_families
from mlx.utils import tree_flatten
from scripted import run

import mlx_mtp
from mlx_mtp import MTPError


@pytest.fixture
def copy(stripped, tmp_path):
    return shutil.copytree(stripped, tmp_path / "copy")


def save(path, tensors):
    path.parent.mkdir(exist_ok=True)
    mx.save_safetensors(str(path), tensors)
    return path


def shifted(tensors, only=""):
    return {name: t + (t.ndim == 1 and only in name) for name, t in tensors.items()}


def assert_same_parameters(ours, theirs):
    ours, theirs = (dict(tree_flatten(module.parameters())) for module in (ours, theirs))
    assert ours.keys() == theirs.keys()
    for name, tensor in ours.items():
        np.testing.assert_allclose(np.array(tensor), np.array(theirs[name]), atol=1e-6)


def test_a_head_in_a_converted_checkpoint_leaves_the_model_alone(qwen, qwen_folder, copy):
    without = mlx_mtp.load(copy)
    head = shifted(tiny.head_tensors(qwen_folder)).items()
    tensors = tiny.read_tensors(copy) | {f"language_model.{name}": t for name, t in head}
    save(copy / "model.safetensors", tensors)
    loaded = mlx_mtp.load(copy)
    assert_same_parameters(loaded[0], without[0])
    assert_same_parameters(loaded[0], qwen[0])
    assert run(loaded).drafts == run(qwen).drafts


@pytest.mark.parametrize("converted", ["nothing", "", "pre_fc", "layers.0", "mtp.norm"])
def test_raw_converted_and_mixed_norms_give_one_head(qwen, qwen_folder, copy, converted):
    save(copy / "mtp.safetensors", shifted(tiny.head_tensors(qwen_folder), converted))
    assert_same_parameters(mlx_mtp.load(copy)[0].mtp.head, qwen[0].mtp.head)


@pytest.mark.parametrize("converted", ["nothing", "", "mtp.norm", "pre_fc"])
@pytest.mark.parametrize("gain", [1.4, 3.6])
def test_a_last_norm_that_no_threshold_can_judge(tmp_path, converted, gain):
    tensors = tiny.read_tensors(tiny.write_qwen(tmp_path / "source"))
    for name in ("mtp.norm.weight", "model.language_model.norm.weight"):
        tensors[name] = (tensors[name] + 1) * gain / 2.5 - 1
    config = json.loads((tmp_path / "source/config.json").read_text())
    source = tiny_families.save(tmp_path / "changed", config, tensors)
    folder = tiny.convert(source, tmp_path / "converted", head=False)
    save(folder / "mtp.safetensors", shifted(tiny.head_tensors(source), converted))
    assert_same_parameters(*(mlx_mtp.load(path)[0].mtp.head for path in (folder, source)))


@pytest.mark.parametrize(
    "file",
    [
        "mtp/weights.safetensors",
        "mtp/model.safetensors",
        "optiq/mtp.safetensors",
        "model-mtp.safetensors",
        "named.st",
    ],
)
def test_other_tools_side_files(qwen, qwen_folder, copy, file):
    save(copy / "head.safetensors", tiny.head_tensors(qwen_folder))
    (copy / file).parent.mkdir(exist_ok=True)
    (copy / "head.safetensors").rename(copy / file)
    extra = {"mtp_file": file} if file == "named.st" else None
    config = json.loads((copy / "config.json").read_text()) | {"mlx_lm_extra_tensors": extra}
    (copy / "config.json").write_text(json.dumps(config))
    assert_same_parameters(mlx_mtp.load(copy)[0].mtp.head, qwen[0].mtp.head)


def test_a_quantised_head_only_folder(qwen, qwen_folder, stripped, tmp_path):
    head = mlx_mtp.load(stripped, head=qwen_folder)[0].mtp.head
    nn.quantize(head, group_size=32, bits=6)
    save(tmp_path / "head/model.safetensors", dict(tree_flatten(head.parameters())))
    (tmp_path / "head/config.json").write_text('{"model_type": "qwen3_5_mtp"}')
    loaded = mlx_mtp.load(stripped, head=tmp_path / "head")
    assert_same_parameters(loaded[0].mtp.head, head)
    ours = run(loaded)
    assert ours.mixed and ours.tokens == run(qwen).tokens


def test_a_stripped_head_turns_mtp_off_and_says_so_once(qwen, stripped, caplog):
    loaded = mlx_mtp.load(stripped)
    for _ in range(2):
        ours = run(loaded, drafter="auto")
        assert ours.tokens == run(qwen).tokens and "stripped" in ours.stats.mtp_off
    assert caplog.text.count("MTP is off") == 1
    with pytest.raises(MTPError, match=r"stripped.*--head"):
        run(loaded)


def test_a_head_that_lacks_a_tensor_never_drafts(qwen_folder, copy):
    tensors = tiny.head_tensors(qwen_folder)
    del tensors["mtp.layers.0.mlp.up_proj.weight"]
    file = save(copy / "mtp.safetensors", tensors)
    assert "lacks layers.0.mlp.up_proj" in run(mlx_mtp.load(copy), drafter="auto").stats.mtp_off
    with pytest.raises(MTPError, match=r"lacks layers.0.mlp.up_proj.*--head"):
        mlx_mtp.load(copy, head=file)


@pytest.mark.parametrize(
    "change, cause",
    [
        ({"mtp.fc.weight": (128, 256)}, r"fc.weight is \(128, 256\), not \(64, 128\)"),
        ({"mtp.layers.0.self_attn.q_norm.weight": (64,)}, "it has a tensor"),
        ({"mtp.fc.scales": (64, 3)}, "another model"),
        ({"mtp.fc.scales": (64, 512)}, "another model"),
        ({"mtp.draft_vocab": (4,)}, "outside this model's vocabulary"),
    ],
)
def test_a_head_of_another_shape_is_refused(llama_folder, tmp_path, change, cause):
    changed = {name: mx.full(shape, tiny.VOCAB) for name, shape in change.items()}
    file = save(tmp_path / "head.safetensors", tiny.head_tensors(llama_folder) | changed)
    with pytest.raises(MTPError, match=cause):
        mlx_mtp.load(llama_folder, head=file)


def test_a_head_that_fits_but_is_never_right_gets_a_warning(llama_folder, tmp_path, caplog):
    run(mlx_mtp.load(llama_folder), 160)
    assert "another model" not in caplog.text
    run(mlx_mtp.load(llama_folder, head=tiny.write_llama(tmp_path, seed=1)), 160)
    assert caplog.text.count("another model") == 1


def test_a_head_in_a_newer_format_is_refused(llama_folder, tmp_path):
    file = tmp_path / "head.safetensors"
    mx.save_safetensors(str(file), tiny.head_tensors(llama_folder), {"mlx_mtp_head": "3"})
    with pytest.raises(MTPError, match="upgrade"):
        mlx_mtp.load(llama_folder, head=file)


def configure(folder, **changes):
    config = json.loads((folder / "config.json").read_text())
    (folder / "config.json").write_text(json.dumps(config | changes))


@pytest.mark.parametrize("file, prefix", [("model-mtp", ""), ("model-00002", "mtp.")])
def test_a_head_that_stock_mlx_lm_trips_on(llama, llama_folder, tmp_path, file, prefix):
    head = {prefix + name[4:]: t for name, t in tiny.head_tensors(llama_folder).items()}
    save(tiny.write_llama(tmp_path, head=False) / f"{file}.safetensors", head)
    with pytest.raises(ValueError, match="not in model"):
        mlx_lm.load(str(tmp_path))
    assert run(mlx_mtp.load(tmp_path)).drafts == run(llama).drafts


def test_a_side_file_outside_the_folder_is_not_read(qwen_folder, copy):
    outside = save(copy.parent / "outside.safetensors", tiny.head_tensors(qwen_folder))
    for name in ("../outside.safetensors", str(outside), ["a list"]):
        configure(copy, mlx_lm_extra_tensors={"mtp_file": name})
        assert mlx_mtp.load(copy)[0].mtp.head is None


def test_a_bad_side_file_gives_way_to_the_next(qwen, qwen_folder, llama_folder, copy):
    (copy / "mtp.safetensors").write_text("cut off")
    save(copy / "mtp/weights.safetensors", tiny.head_tensors(llama_folder))
    save(copy / "optiq/mtp.safetensors", tiny.head_tensors(qwen_folder))
    assert_same_parameters(mlx_mtp.load(copy)[0].mtp.head, qwen[0].mtp.head)


def test_mtplxs_contract_is_honoured_or_refused(qwen_folder, copy):
    file = save(copy / "mtp/weights.safetensors", shifted(tiny.head_tensors(qwen_folder)))
    usual = {"hidden_variant": "post_norm", "mtp_position_mode": "local", "mtp_quant_bits": 4}
    configure(copy, mtplx_mtp_contract=usual)
    assert mlx_mtp.load(copy)[0].mtp.head is not None
    for key, value in {"concat_order": "hidden_embedding", "a_new_term": 1}.items():
        configure(copy, mtplx_mtp_contract=usual | {key: value})
        assert key in mlx_mtp.load(copy)[0].mtp.why_no_head
        with pytest.raises(MTPError, match=rf"{key}.*--head"):
            mlx_mtp.load(qwen_folder, head=file)
    configure(copy, mtplx_mtp_contract=None)
    (copy / "mtplx_runtime.json").write_text('{"mtp_contract": {"hidden_variant": "pre_norm"}}')
    assert "pre_norm" in mlx_mtp.load(copy)[0].mtp.why_no_head
