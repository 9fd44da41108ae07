"""Downloads, from a stand-in for the Hub on loopback."""

import errno
import json
import shutil
import warnings
from pathlib import Path
from types import SimpleNamespace

import mlx.core as mx
import pytest
import tiny
from command import mlx_mtp
from huggingface_hub import constants, file_download

from mlx_mtp import load


def generate(model):
    return mlx_mtp("generate", "--model", model, "-m", 8, "--depth", 2, "--drafter", "mtp")


def test_a_model_is_fetched_once_with_its_head_and_then_runs_offline(hub, llama_folder, tmp_path):
    hub.repos["some/llama"] = shutil.copytree(llama_folder, tmp_path / "repo")
    (tmp_path / "repo/pytorch_model.bin").write_text("not needed")
    expected = generate(llama_folder)[:2]
    first, second = generate("some/llama"), generate("some/llama")
    assert "Fetching some/llama" in first.err and "Fetching" not in second.err
    assert sorted(hub.fetched) == sorted(path.name for path in llama_folder.iterdir())
    hub.stop()
    assert first[:2] == second[:2] == generate("some/llama")[:2] == expected


def test_only_the_heads_shard_of_an_official_checkpoint_is_fetched(hub, qwen_folder, tmp_path):
    repo = hub.repos["some/qwen"] = tiny.write_qwen(tmp_path / "repo", head=False)
    # A mean that looks converted: only the index shows that it is not.
    head = tiny.head_tensors(qwen_folder) | {"mtp.norm.weight": mx.full(tiny.WIDTH, 3.0)}
    mx.save_safetensors(str(repo / "model-head.safetensors"), head)
    index = json.loads((repo / "model.safetensors.index.json").read_text())
    index["weight_map"] |= dict.fromkeys(head, "model-head.safetensors")
    (repo / "model.safetensors.index.json").write_text(json.dumps(index))

    model, _ = load(tiny.convert(qwen_folder, tmp_path / "converted", head=False), head="some/qwen")
    assert {f for f in hub.fetched if f.endswith(".safetensors")} == {"model-head.safetensors"}
    assert model.mtp.head.norm.weight.tolist() == [4.0] * tiny.WIDTH


def test_an_unknown_model(hub):
    generate("some/typo").assert_refused("no such model", "check the name")


def test_a_gated_model(hub):
    hub.tokens["some/llama"] = "secret"
    generate("some/llama").assert_refused("gated", "hf auth login")


def test_a_repo_in_another_format(hub, tmp_path):
    hub.repos["some/gguf"] = tmp_path
    (tmp_path / "model.gguf").touch()
    generate("some/gguf").assert_refused("no safetensors", "some/gguf:QUANT")


def test_no_network(hub):
    hub.stop()
    generate("some/llama").assert_refused("cannot be reached", "check the network")


def test_offline_mode(hub, monkeypatch):
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)
    generate("some/llama").assert_refused("HF_HUB_OFFLINE", "unset it")


def test_a_full_disk_and_then_room(hub, monkeypatch):
    def write_nothing(*args, **kwargs):
        raise OSError(errno.ENOSPC, "No space left on device")

    with monkeypatch.context() as full, warnings.catch_warnings(record=True) as warned:
        full.setattr(shutil, "disk_usage", lambda path: SimpleNamespace(free=0))
        full.setattr(file_download, "http_get", write_nothing)
        generate("some/llama").assert_refused("No space left", "HF_HOME")
    assert not [warning for warning in warned if "disk" in str(warning.message)]
    assert generate("some/llama").status == 0


@pytest.mark.parametrize(
    "config, cause, cure",
    [
        ({"model_type": "novel"}, "'novel'", "name a model that either supports"),
        ({"model_file": "own.py"}, "its own code", "--trust-remote-code"),
    ],
)
def test_a_model_that_cannot_run_is_refused_before_its_weights(hub, tmp_path, config, cause, cure):
    hub.repos["some/odd"] = tiny.write_llama(tmp_path, **config)
    generate("some/odd").assert_refused(cause, cure)
    assert hub.fetched == ["config.json"]


def test_a_busy_hub_is_asked_again_and_then_named_as_the_cause(hub):
    hub.faults[""] = [429] * 3
    generate("some/llama").assert_refused("HTTP 429", "wait a few minutes")
    hub.faults[""] = [429, 503]
    assert generate("some/llama").status == 0


@pytest.mark.parametrize("status, cause", [(403, "no such model open"), (418, "418")])
def test_a_failed_download_keeps_its_cause(hub, status, cause):
    for file in ("mtp.safetensors", "tokenizer.json", "model.safetensors"):
        hub.faults = {file: [status] * 9}
        generate("some/llama").assert_refused(cause, "check the")
    hub.faults = {}
    assert generate("some/llama").status == 0


@pytest.mark.parametrize("lost", ["model.safetensors", "tokenizer.json"])
def test_an_update_that_was_cut_short_leaves_the_older_snapshot_in_use(hub, monkeypatch, lost):
    expected = generate("some/llama")[:2]
    hub.commit = "beef".ljust(40, "0")
    generate("some/llama")
    root = Path(constants.HF_HUB_CACHE, "models--some--llama")
    (root / "snapshots" / hub.commit / lost).unlink()
    hub.faults = {lost: [403] * 9}
    online = generate("some/llama")
    assert online[:2] == expected and "using an earlier download" in online.err
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)
    assert generate("some/llama")[:2] == expected
    (root / "refs/other-branch").write_text("c0ffee".ljust(40, "0"))
    generate("some/llama").assert_refused("HF_HUB_OFFLINE", "unset it")
