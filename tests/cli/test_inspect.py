"""`mlx_mtp inspect`."""

import json
import shlex
import shutil

import families
import mlx.core as mx
import pytest
import tiny
import tiny_families
from command import mlx_mtp
from mlx_lm.models.cache import make_prompt_cache

from mlx_mtp.loading import memory


def inspect(*arguments):
    result = mlx_mtp("inspect", *arguments, "--json")
    assert result.status == 0, result.err
    return json.loads(result.out)


def test_an_official_checkpoint(qwen_folder, monkeypatch):
    head = sum(tensor.nbytes for tensor in tiny.head_tensors(qwen_folder).values())
    monkeypatch.delattr(mx, "load")
    report = inspect(qwen_folder)
    assert (report["family"], report["quantization"], report["fits"]) == ("qwen3_5", None, True)
    assert report["head"] == {"place": "checkpoint", "source": str(qwen_folder), "bytes": head}
    files = qwen_folder.glob("*.safetensors")
    assert report["memory_weights"] == sum(file.stat().st_size for file in files)


def test_a_stripped_conversion_and_its_next_command(qwen_folder, tmp_path):
    folder = tiny.convert(qwen_folder, tmp_path / "my model", bits=4, head=False)
    rows = dict(line.split(":", 1) for line in mlx_mtp("inspect", folder).out.splitlines())
    assert "bits 4" in rows["Quantisation"] and "stripped" in rows["Head"]
    assert mlx_mtp(*shlex.split(rows["Next"])[1:], "-m", 2).status == 0


def test_a_hub_model_whose_head_is_in_its_source(hub, stripped, tmp_path):
    folder = hub.repos["some/converted"] = shutil.copytree(stripped, tmp_path / "repo")
    (folder / "README.md").write_text("---\nbase_model: some/qwen\n---\n")
    report = inspect("some/converted")
    assert (report["head"]["place"], report["head"]["source"]) == ("hub", "some/qwen")
    weights = (folder / "model.safetensors").stat().st_size
    assert report["memory_weights"] == weights + report["head"]["bytes"]
    assert hub.sent < report["head"]["bytes"] / 10
    mlx_mtp("generate", "--model", "some/converted", "-m", 1)
    hub.stop()
    assert "on this machine, from some/qwen" in mlx_mtp("inspect", "some/converted").out


def test_a_family_without_mtp_that_is_too_large(tmp_path, monkeypatch):
    monkeypatch.setattr(memory, "usable_bytes", lambda: 1000)
    out = mlx_mtp("inspect", tiny.write_llama(tmp_path, model_type="qwen2")).out
    assert "qwen2 models are not supported" in out and "too large" in out


def test_the_memory_needed_holds_mlx_lms_kv_cache(qwen_folder, qwen, tmp_path):
    folder = shutil.copytree(qwen_folder, tmp_path / "model")
    config = tiny_families.config_of(folder) | {"dtype": "float32"}
    (folder / "config.json").write_text(json.dumps(config))
    caches = make_prompt_cache(qwen[0])
    qwen[0](mx.zeros((1, 4096), mx.uint32), cache=caches)
    held = sum(cache.nbytes for cache in caches)
    report = inspect("--model", folder, "--ctx-size", 4096)
    # The one attention layer is held twice while its buffer grows.
    assert held <= report["memory_kv_cache"] <= 2.5 * held
    assert report["memory_needed"] == report["memory_weights"] + report["memory_kv_cache"]
    report = mlx_mtp("inspect", folder, "-c", 10**15).out
    assert "the weights fit, but not so long a context" in report


@pytest.mark.parametrize("name", tiny_families.NAMES)
def test_each_familys_named_head_is_tried_without_reading_it(name, monkeypatch):
    model, head = families.folders(name)
    monkeypatch.delattr(mx, "load")
    report = inspect("--model", model, "--head", head)
    assert report["head"]["place"] == "named" and f"--head {head}" in report["next_command"]
    other, _ = families.folders("glm4_moe" if name.startswith("qwen") else "qwen3_next")
    mlx_mtp("inspect", other, "--head", head).assert_refused("belongs to another model", "--head")


def test_a_head_that_generate_refuses_is_not_promised(stripped, qwen_folder, tmp_path):
    folder, head = shutil.copytree(stripped, tmp_path / "model"), tiny.head_tensors(qwen_folder)
    broken = {name: tensor for name, tensor in head.items() if name != "mtp.norm.weight"}
    mx.save_safetensors(str(folder / "mtp.safetensors"), broken)
    report = inspect(folder)
    assert report["head"] is None
    assert report["why_no_head"] in mlx_mtp("generate", "--model", folder, "-m", 1).err
    mx.save_safetensors(str(folder / "model-mtp.safetensors"), head)
    assert inspect(folder)["head"]["source"].endswith("model-mtp.safetensors")


def test_a_head_alone_is_described(hub, qwen_folder, tmp_path):
    _, assistant = families.folders("gemma4")
    hub.repos["some/assistant"] = assistant
    for name in (assistant, "some/assistant"):
        report = inspect(name)
        assert report["kind"] == "head"
        assert report["made_for"] == {"hidden_size": 2 * tiny.WIDTH, "vocab_size": tiny.VOCAB}
    metadata = {"mlx_mtp_head": "2", "base_model": "some/qwen"}
    mx.save_safetensors(str(tmp_path / "mtp.safetensors"), tiny.head_tensors(qwen_folder), metadata)
    for name in (tmp_path, tmp_path / "mtp.safetensors"):
        rows = dict(line.split(":", 1) for line in mlx_mtp("inspect", name).out.splitlines())
        assert "some/qwen" in rows["Made for"]
        assert inspect(*shlex.split(rows["Next"])[2:])["head"]["place"] == "named"
