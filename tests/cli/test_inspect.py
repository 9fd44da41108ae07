"""`mlx_mtp inspect`."""

import json
import shlex
import shutil

import mlx.core as mx
import tiny
from command import mlx_mtp

from mlx_mtp.loading import memory


def inspect(model):
    result = mlx_mtp("inspect", model, "--json")
    assert result.status == 0, result.err
    return json.loads(result.out)


def test_an_official_checkpoint(qwen_folder, monkeypatch):
    head = sum(tensor.nbytes for tensor in tiny.head_tensors(qwen_folder).values())
    monkeypatch.delattr(mx, "load")
    report = inspect(qwen_folder)
    assert (report["family"], report["quantization"], report["fits"]) == ("qwen3_5", None, True)
    assert report["head"] == {"place": "checkpoint", "source": str(qwen_folder), "bytes": head}
    files = qwen_folder.glob("*.safetensors")
    assert report["memory_needed"] == sum(file.stat().st_size for file in files)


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
    assert report["memory_needed"] == weights + report["head"]["bytes"]
    assert hub.sent < report["head"]["bytes"] / 10
    mlx_mtp("generate", "--model", "some/converted", "-m", 1)
    hub.stop()
    assert "on this machine, from some/qwen" in mlx_mtp("inspect", "some/converted").out


def test_a_family_without_mtp_that_is_too_large(tmp_path, monkeypatch):
    monkeypatch.setattr(memory, "usable_bytes", lambda: 1000)
    out = mlx_mtp("inspect", tiny.write_llama(tmp_path, model_type="qwen2")).out
    assert "qwen2 models are not supported" in out and "too large" in out
