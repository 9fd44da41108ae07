"""Downloads, from a stand-in for the Hub on loopback."""

import errno
import hashlib
import json
import shutil
import threading
import warnings
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from types import SimpleNamespace

import huggingface_hub
import mlx.core as mx
import pytest
import tiny
from command import mlx_mtp
from huggingface_hub import constants, file_download

from mlx_mtp import load

COMMIT = "c0ffee".ljust(40, "0")


class Handler(BaseHTTPRequestHandler):
    def do_GET(self):
        parts = self.path.partition("?")[0].removeprefix("/api/models").strip("/").split("/")
        name, file = "/".join(parts[:2]), "/".join(parts[4:])
        folder = self.server.repos.get(name)
        if name == "some/gated":
            self.reply(403, b"", {"X-Error-Code": "GatedRepo"})
        elif folder is None:
            self.reply(404, b"", {"X-Error-Code": "RepoNotFound"})
        elif not file:
            files = [{"rfilename": path.name} for path in sorted(folder.iterdir())]
            self.reply(200, json.dumps({"id": name, "sha": COMMIT, "siblings": files}).encode(), {})
        else:
            body = (folder / file).read_bytes()
            self.server.fetched += [file] * (self.command == "GET")
            self.reply(200, body, {"X-Repo-Commit": COMMIT, "ETag": hashlib.sha1(body).hexdigest()})

    do_HEAD = do_GET

    def reply(self, status, body, headers):
        self.send_response(status)
        for header in {"Content-Length": len(body), **headers}.items():
            self.send_header(*header)
        self.end_headers()
        self.wfile.write(body if self.command == "GET" else b"")

    def log_message(self, *_):
        pass


@pytest.fixture
def hub(llama_folder, tmp_path, monkeypatch):
    server = ThreadingHTTPServer(("127.0.0.1", 0), Handler)
    server.repos, server.fetched = {"some/llama": llama_folder}, []
    server.stop = lambda: (server.shutdown(), server.server_close())
    threading.Thread(target=server.serve_forever, args=[0.01]).start()
    address = f"http://127.0.0.1:{server.server_port}"
    for name, value in {
        "ENDPOINT": address,
        "HUGGINGFACE_CO_URL_TEMPLATE": address + "/{repo_id}/resolve/{revision}/{filename}",
        "HF_HUB_CACHE": str(tmp_path / "cache"),
        "HF_HUB_OFFLINE": False,
        "HF_HUB_DISABLE_IMPLICIT_TOKEN": True,
    }.items():
        monkeypatch.setattr(constants, name, value)
    monkeypatch.setattr(huggingface_hub.hf_api.api, "endpoint", address)
    monkeypatch.setenv("no_proxy", "127.0.0.1")
    huggingface_hub.close_session()  # its client has read the proxy settings
    yield server
    server.stop()
    huggingface_hub.close_session()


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
    assert [f for f in hub.fetched if f.endswith(".safetensors")] == ["model-head.safetensors"]
    assert model.mtp.head.norm.weight.tolist() == [4.0] * tiny.WIDTH


def test_an_unknown_model(hub):
    generate("some/typo").assert_refused("no such model", "check the name")


def test_a_gated_model(hub):
    generate("some/gated").assert_refused("gated", "hf auth login")


def test_a_repo_in_another_format(hub, tmp_path):
    hub.repos["some/gguf"] = tmp_path
    (tmp_path / "model.gguf").touch()
    generate("some/gguf").assert_refused("no safetensors", "name a repo")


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
