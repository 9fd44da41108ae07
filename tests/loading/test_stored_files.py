"""The files that a model is loaded from are the ones that its checkpoint names."""

import json
import shutil

import agent_models
import mlx.core as mx
import pytest
import tiny
import tiny_gguf
from scripted import run
from tokenizers import Tokenizer, normalizers, pre_tokenizers

import mlx_mtp
from mlx_mtp import MTPError
from mlx_mtp.chat import Template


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


def edit(file, **changes):
    file.write_text(json.dumps(json.loads(file.read_text()) | changes))


@pytest.mark.parametrize("kind", ["GPT2Tokenizer", "Qwen2TokenizerFast", "GemmaTokenizer", None])
def test_the_ids_are_those_of_tokenizer_json_also_after_converting(tmp_path, kind):
    folder = tiny.write_llama(tmp_path / "model", head=False)
    published = Tokenizer.from_file(str(folder / "tokenizer.json"))
    published.normalizer = normalizers.Lowercase()
    published.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=True)
    published.save(str(folder / "tokenizer.json"))
    edit(folder / "tokenizer_config.json", tokenizer_class=kind)
    mlx_mtp.convert(str(folder), str(tmp_path / "converted"))
    text = "Steps:\n\n1. Mix e\u0301<|endoftext|><mask><s><|end|>"
    for path in (folder, tmp_path / "converted"):
        assert mlx_mtp.load(path)[1].encode(text) == published.encode(text).ids


@pytest.mark.parametrize("file", ["chat_template.json", "processor_config.json"])
def test_a_template_that_only_the_processor_has(tmp_path, file):
    folder, chat = tiny.write_llama(tmp_path), [{"role": "user", "content": "Hi"}]
    (folder / file).write_text('{"chat_template": "> {{ messages[0].content }}"}')
    assert mlx_mtp.load(folder)[1].apply_chat_template(chat, tokenize=False).startswith("<|start|>")
    edit(folder / "tokenizer_config.json", chat_template=None)
    tokenizer = mlx_mtp.load(folder)[1]
    assert tokenizer.has_chat_template
    assert tokenizer.apply_chat_template(chat, tokenize=False) == "> Hi"


@pytest.mark.parametrize("place", ["config", "files", "gguf"])
def test_the_template_named_tool_use_is_for_requests_with_tools(tmp_path, place):
    folder = agent_models.write(tmp_path / "model", "glm47", tiny.write_llama)
    config = folder / "tokenizer_config.json"
    named = {
        "default": tiny.CHAT_TEMPLATE,
        "tool_use": json.loads(config.read_text())["chat_template"],
    }
    if place == "config":
        edit(config, chat_template=[{"name": k, "template": v} for k, v in named.items()])
    elif place == "files":
        (folder / "chat_template.jinja").write_text(named["default"])
        (folder / "additional_chat_templates").mkdir()
        (folder / "additional_chat_templates/tool_use.jinja").write_text(named["tool_use"])
    else:
        architecture, values, tensors = tiny_gguf.converted(folder)
        general = {"tokenizer.chat_template.tool_use": named["tool_use"]}
        tiny_gguf.write(folder := tmp_path / "a.gguf", architecture, values, tensors, general)
    tokenizer, chat = mlx_mtp.load(folder)[1], [agent_models.user("Hi")]
    template = Template(tokenizer, None)
    assert template.tool_style.name == "glm47"
    for name, tools in (("default", []), ("tool_use", [agent_models.READ])):
        assert tokenizer.decode(
            template.chat(chat, tools, {}).ids
        ) == tokenizer.apply_chat_template(
            chat, tools, chat_template=named[name], add_generation_prompt=True, tokenize=False
        )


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
