"""Checkpoints that cannot be loaded get one line, with the cause and the cure."""

import json
import shutil

import mlx.core as mx
import pytest
import tiny
from command import mlx_mtp


def generate(model, *flags):
    return mlx_mtp("generate", "--model", model, "-m", 2, *flags)


@pytest.mark.parametrize(
    "name, shape, cause",
    [
        ("model.layers.1.mlp.up_proj.weight", None, "lacks the tensor model.layers.1.mlp.up_proj"),
        ("model.norm.weight", (3,), "received shape (3,) for parameter model.norm.weight"),
        ("model.layers.2.input_layernorm.weight", (3,), "has a tensor model.layers.2"),
    ],
)
def test_a_wrong_tensor_is_named(tmp_path, name, shape, cause):
    tensors = tiny.read_tensors(tiny.write_llama(tmp_path, head=False))
    tensors.pop(name, None)
    changed = tensors | ({name: mx.ones(shape)} if shape else {})
    mx.save_safetensors(str(tmp_path / "model.safetensors"), changed)
    generate(tmp_path).assert_refused(cause, "download or convert")


def test_a_head_for_another_vocabulary(qwen_folder, tmp_path):
    result = generate(qwen_folder, "--head", tiny.write_qwen(tmp_path, vocab_size=384))
    result.assert_refused("vocabulary of 384, not 320", "--head")


def test_a_cut_gguf(llama_folder, tmp_path):
    file = tmp_path / "model.Q4_K_M.gguf"
    file.write_bytes(b"GGUF")
    for result in (
        generate(file),
        mlx_mtp("inspect", tmp_path),
        generate(llama_folder, "--head", file),
    ):
        result.assert_refused("cut off", "download it again")


@pytest.mark.parametrize(
    "family, cause, cure",
    [
        ("novel", "'novel'", "name a model that either supports"),
        (["a list"], "does not know", "name a model that either supports"),
        ("qwen3_5_mtp", "a head, not a model", "--head"),
    ],
)
def test_an_unknown_family(tmp_path, family, cause, cure):
    tiny.write_llama(tmp_path, model_type=family)
    for result in generate(tmp_path), mlx_mtp("inspect", tmp_path, "--head", tmp_path):
        result.assert_refused(cause, cure)


def test_a_missing_file_of_the_head_only_turns_mtp_off(stripped, tmp_path):
    index = shutil.copytree(stripped, tmp_path / "model") / "model.safetensors.index.json"
    listed = json.loads(index.read_text())["weight_map"] | {"mtp.fc.weight": "mtp.safetensors"}
    index.write_text(json.dumps({"weight_map": listed}))
    result = generate(index.parent)
    assert result.status == 0 and "lacks mtp.safetensors" in result.err


def test_a_repos_code_runs_only_when_trusted(tmp_path):
    folder, mark = tiny.write_llama(tmp_path, model_file="own.py"), tmp_path / "ran"
    code = f"from mlx_lm.models.llama import Model, ModelArgs\nopen({str(mark)!r}, 'w').close()"
    (folder / "own.py").write_text(code)
    generate(folder).assert_refused("its own code", "--trust-remote-code")
    converted = mlx_mtp("convert", "--model", folder, "--mlx-path", tmp_path / "out")
    converted.assert_refused("its own code", "--trust-remote-code")
    assert "--trust-remote-code" in mlx_mtp("inspect", folder).out and not mark.exists()
    assert generate(folder, "--trust-remote-code").status == 0 and mark.exists()
