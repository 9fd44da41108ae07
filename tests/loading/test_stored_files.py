"""The files that a model is loaded from are the ones that its checkpoint names."""

import json
import shutil

import mlx.core as mx
import pytest
import tiny
from scripted import run

import mlx_mtp
from mlx_mtp import MTPError


@pytest.mark.parametrize("stray", ["model.safetensors", "model-00001-of-00001.safetensors"])
def test_another_runs_weights_beside_the_index_are_not_read(qwen, qwen_folder, tmp_path, stray):
    folder = shutil.copytree(qwen_folder, tmp_path / "model")
    other = tiny.read_tensors(tiny.write_qwen(tmp_path / "other", seed=1))
    mx.save_safetensors(str(folder / stray), other)
    ours, expected = run(mlx_mtp.load(folder)), run(qwen)
    assert (ours.tokens, ours.drafts) == (expected.tokens, expected.drafts)
    (folder / "model.safetensors.index.json").unlink()
    with pytest.raises(MTPError, match=r"both hold .* no index says"):
        mlx_mtp.load(folder)


def test_the_index_decides_between_two_of_its_files(qwen, qwen_folder, tmp_path):
    folder = shutil.copytree(qwen_folder, tmp_path / "model")
    listed = json.loads((folder / "model.safetensors.index.json").read_text())["weight_map"]
    own = tiny.read_tensors(folder)
    for file in set(listed.values()):
        held = {n: t if listed[n] == file else -t for n, t in own.items() if "mtp" not in n}
        mx.save_safetensors(str(folder / file), held)
    assert run(mlx_mtp.load(folder), drafter="auto").tokens == run(qwen).tokens


def test_a_template_that_is_only_in_chat_template_json(tmp_path):
    folder, chat = tiny.write_llama(tmp_path), [{"role": "user", "content": "Hi"}]
    (folder / "chat_template.json").write_text('{"chat_template": "> {{ messages[0].content }}"}')
    assert mlx_mtp.load(folder)[1].apply_chat_template(chat, tokenize=False).startswith("<|start|>")
    config = json.loads((folder / "tokenizer_config.json").read_text())
    del config["chat_template"]
    (folder / "tokenizer_config.json").write_text(json.dumps(config))
    tokenizer = mlx_mtp.load(folder)[1]
    assert tokenizer.has_chat_template
    assert tokenizer.apply_chat_template(chat, tokenize=False) == "> Hi"


def test_end_tokens_come_from_the_text_config_and_are_never_lost(tmp_path):
    folder = tiny.write_qwen(tmp_path, eos_token_id=300)
    config = json.loads((folder / "config.json").read_text())
    del config["eos_token_id"]
    (folder / "config.json").write_text(json.dumps(config))
    assert mlx_mtp.load(folder)[1].eos_token_ids == {300, tiny.END}
    (folder / "generation_config.json").write_text('{"eos_token_id": [300, ')
    with pytest.raises(MTPError, match=r"generation_config\.json is not JSON"):
        mlx_mtp.load(folder)


@pytest.mark.parametrize("scales", [{}, {"lm_head.weight_scale_inv": mx.ones((3, 1))}])
def test_another_runtimes_quantisation_is_named(tmp_path, scales):
    folder = tiny.write_llama(tmp_path, head=False, quantization_config={"quant_method": "fp8"})
    tensors = tiny.read_tensors(folder) | scales
    tensors["lm_head.weight"] = mx.to_fp8(tensors["lm_head.weight"])
    mx.save_safetensors(str(folder / "model.safetensors"), tensors)
    with pytest.raises(MTPError, match="quantised as fp8"):
        mlx_mtp.load(folder)
