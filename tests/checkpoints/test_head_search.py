"""Heads that are not beside their model, from a stand-in for the Hub."""

import json
import os
import shutil
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import mlx.core as mx
import pytest
import tiny
from command import mlx_mtp
from huggingface_hub import constants
from mlx.utils import tree_flatten

from mlx_mtp import MTPError, load
from mlx_mtp.checkpoints import Folder, Search, read_head, read_layout
from mlx_mtp.checkpoints.lineage import MAX_ANCESTORS, head_only_repos


def card(folder, base_model):
    folder.mkdir(exist_ok=True)
    (folder / "README.md").write_text(f"---\nbase_model: {json.dumps(base_model)}\n---\n")
    return folder


@pytest.fixture
def model(stripped, tmp_path):
    """A conversion on disk whose card names the official checkpoint."""
    return card(shutil.copytree(stripped, tmp_path / "model"), "some/qwen")


@pytest.fixture(scope="module")
def size(qwen_folder):
    return sum(tensor.nbytes for tensor in tiny.head_tensors(qwen_folder).values())


def parameters(model):
    return dict(tree_flatten(model.mtp.head.parameters()))


def same(ours, theirs):
    return ours.keys() == theirs.keys() and all(mx.array_equal(ours[k], theirs[k]) for k in ours)


def gets_its_head(name, qwen, **flags):
    loaded = load(name, **flags)[0]
    assert loaded.mtp.head is not None, loaded.mtp.why_no_head
    return same(parameters(loaded), parameters(qwen[0]))


def why_none(name):
    loaded = load(name)[0]
    assert loaded.mtp.head is None
    return loaded.mtp.why_no_head


def repo_with(folder, config, tensors):
    folder.mkdir()
    (folder / "config.json").write_text(json.dumps(config))
    mx.save_safetensors(str(folder / "model.safetensors"), tensors)
    return folder


def test_only_the_head_is_fetched_and_only_once(hub, model, qwen, size):
    before = sorted(model.iterdir())
    result = mlx_mtp("generate", "--model", model, "-m", 4, "--drafter", "mtp")
    assert result.status == 0
    assert result.err.startswith(f"Fetching the MTP head ({size / 1000:.1f} kB) from some/qwen")
    assert size < hub.sent <= 1.1 * size
    hub.requests.clear()
    assert gets_its_head(model, qwen)
    assert not hub.requests and sorted(model.iterdir()) == before
    metadata = Folder(hub.heads / "some--qwen").header("head.safetensors").metadata
    wanted = {"mlx_mtp_head": "2", "source": "some/qwen", "commit": hub.commit, "norms": "raw"}
    assert metadata.items() >= wanted.items()


def test_a_named_repo_is_read_by_ranges_and_comes_first(hub, qwen, size, tmp_path):
    assert gets_its_head(tiny.write_qwen(tmp_path, seed=1), qwen, head="some/qwen")
    assert hub.sent <= 1.1 * size


def test_nothing_is_asked_when_there_is_nothing_to_find(hub, qwen_folder, tmp_path):
    load(card(shutil.copytree(qwen_folder, tmp_path / "whole"), "some/qwen"))
    load(card(tiny.write_llama(tmp_path / "llama", head=False), "some/llama"))
    undeclared = tiny.write_qwen(tmp_path / "qwen", head=False, mtp_num_hidden_layers=0)
    load(card(undeclared, "some/qwen"))
    assert not hub.requests


def test_the_publishers_head_comes_before_the_source_unless_it_misfits(hub, model, qwen, tmp_path):
    hub.repos["mlx/Q-MLX-4bit"] = model
    config, head = {"model_type": "qwen3_5_mtp"}, parameters(qwen[0])
    hub.repos["mlx/Q-MTP-bf16"] = repo_with(tmp_path / "right", config, head)
    head.pop("norm.weight")
    hub.repos["mlx/Q-MTP-4bit"] = repo_with(tmp_path / "wrong", config, head)
    assert gets_its_head("mlx/Q-MLX-4bit", qwen)
    assert not any("some/qwen" in path for path in hub.requests)
    del hub.repos["mlx/Q-MTP-bf16"]
    shutil.rmtree(hub.heads / "mlx--Q-MTP-bf16")
    assert gets_its_head("mlx/Q-MLX-4bit", qwen)
    hub.stop()
    assert gets_its_head("mlx/Q-MLX-4bit", qwen)


@pytest.mark.parametrize(
    "repo, family, first",
    [
        ("mlx-community/Qwen3.6-27B-4bit", "qwen3_5", "mlx-community/Qwen3.6-27B-MTP-4bit"),
        ("mlx-community/Qwen3.5-4B-MLX-4bit", "qwen3_5", "mlx-community/Qwen3.5-4B-MTP-4bit"),
        ("a/gemma-4-31B-it-bf16", "gemma4", "a/gemma-4-31B-it-assistant-bf16"),
        ("google/gemma-4-12B-it", "gemma4_unified", "google/gemma-4-12B-it-assistant"),
    ],
)
def test_names_of_head_only_repos(repo, family, first):
    assert head_only_repos(repo, {"model_type": family})[0] == first


def test_a_chain_of_base_models_is_followed_to_its_limit(hub, model, qwen, tmp_path, monkeypatch):
    for n in range(MAX_ANCESTORS):
        parents = [f"tune/{n}", f"tune/{n - 1}" if n else "some/qwen"]  # each also names itself
        hub.repos[f"tune/{n}"] = card(tmp_path / str(n), parents)
    assert "stripped" in why_none(card(model, f"tune/{MAX_ANCESTORS - 1}"))
    assert gets_its_head(card(model, f"tune/{MAX_ANCESTORS - 2}"), qwen)
    hub.requests.clear()
    assert gets_its_head(model, qwen) and not hub.requests


CONVERTED = "This model was converted to MLX format from [`{}`]() using mlx-vlm.\n"


@pytest.mark.parametrize(
    "base, body", [(None, True), ("some/qwen-Base", True), ("some/qwen-Base", False)]
)
def test_a_conversion_gets_its_sources_head_and_not_the_base_models(
    hub, model, qwen, tmp_path, base, body
):
    hub.repos["some/qwen-Base"] = tiny.write_qwen(tmp_path / "base", seed=1)
    read_head("some/qwen-Base")  # as an earlier run may have
    with (card(model, base) / "README.md").open("a") as readme:
        readme.write(CONVERTED.format("some/qwen") * body)
    name = "mlx/Other-4bit" if body else "mlx/Qwen-4bit"
    hub.repos[name] = model
    assert gets_its_head(name, qwen)


def test_a_source_that_is_gone_leaves_its_base_model(hub, model, qwen):
    with (model / "README.md").open("a") as readme:
        readme.write(CONVERTED.format("private/tune"))
    assert gets_its_head(model, qwen)


@pytest.mark.parametrize("order", [1, -1])
def test_of_a_merges_sources_the_head_that_drafts_best_is_kept(hub, model, qwen, tmp_path, order):
    hub.repos["some/other"] = tiny.write_qwen(tmp_path / "other", seed=1)
    assert gets_its_head(card(model, ["some/other", "some/qwen", "some/gone"][::order]), qwen)


def test_a_card_names_repos_and_never_paths(hub, model, qwen_folder):
    for name in (str(qwen_folder), os.path.relpath(qwen_folder, model), "a/../b", {"a": 1}):
        assert "stripped" in why_none(card(model, name))
    (model / "README.md").write_text("---\n: [\n---\n")
    assert "stripped" in why_none(model) and not hub.requests


def test_an_assistant_is_found_beside_the_base_model(hub, tmp_path):
    config = {"model_type": "gemma4_assistant", "backbone_hidden_size": 8, "hidden_size": 4}
    tensors = {"pre_projection.weight": mx.ones((4, 16)), "model.embed_tokens.weight": mx.ones(4)}
    hub.repos["g/gemma-it-assistant"] = repo_with(tmp_path / "assistant", config, tensors)
    folder = Folder(card(tmp_path / "model", "g/gemma-it"))
    for place in ("hub", "cache"):
        found = next(iter(Search(folder, {"model_type": "gemma4", "hidden_size": 8})))
        head = read_layout(found.layout)
        assert (found.place, head.config) == (place, config) and same(head.tensors, tensors)


def test_a_next_token_layer_is_fetched_without_its_copies(hub, tmp_path):
    own = {name: mx.random.normal((128, 128)) for name in ("eh_proj.weight", "mlp.gate.weight")}
    copies = dict.fromkeys(("embed_tokens.weight", "shared_head.head.weight"), mx.ones((128, 128)))
    tensors = {f"model.layers.{n}.{k}": t for k, t in (own | copies).items() for n in (1, 10)}
    config = {"model_type": "glm4_moe", "num_hidden_layers": 10, "num_nextn_predict_layers": 1}
    hub.repos["some/glm"] = repo_with(tmp_path / "glm", config, tensors)
    assert same(read_head("some/glm").tensors, own)
    assert hub.sent <= 1.1 * sum(tensor.nbytes for tensor in own.values())


def test_a_source_for_another_vocabulary_is_not_fetched(hub, model, size, tmp_path):
    hub.repos["some/qwen"] = tiny.write_qwen(tmp_path / "other", vocab_size=384)
    assert "vocabulary of 384, not 320" in why_none(model) and hub.sent < size / 10


def test_offline_it_says_why_and_uses_a_download_of_the_source(hub, model, qwen, monkeypatch):
    with monkeypatch.context() as offline:
        offline.setattr(constants, "HF_HUB_OFFLINE", True)
        result = mlx_mtp("generate", "--model", model, "-m", 4)
    assert result.status == 0 and "HF_HUB_OFFLINE is set" in result.err and not hub.requests
    load("some/qwen")
    hub.requests.clear()
    assert gets_its_head(model, qwen) and not hub.requests


def test_a_gated_source_opens_to_the_token(hub, model, qwen, monkeypatch):
    hub.tokens["some/qwen"] = "secret"
    assert "some/qwen is gated" in why_none(model)
    monkeypatch.setenv("HF_TOKEN", "secret")
    assert gets_its_head(model, qwen)


@pytest.mark.parametrize("changed", [False, True])
def test_a_cut_is_resumed_unless_the_repo_changed(hub, model, qwen, qwen_folder, size, changed):
    if changed:
        hub.repos["some/qwen"] = tiny.write_qwen(model.parent / "earlier", seed=1)
        hub.commit = "0" * 40
    hub.budget = size * 3 // 4
    assert "cannot be reached" in why_none(model)
    hub.repos["some/qwen"], hub.commit, hub.budget = qwen_folder, "c0ffee".ljust(40, "0"), None
    assert gets_its_head(model, qwen)
    assert changed or hub.sent < 1.2 * size  # the headers are read twice
    assert not list(hub.heads.rglob("*.part"))


def test_a_single_cut_is_mended_at_once(hub, model, qwen, size):
    hub.budget, hub.recovers = size // 2, True
    assert gets_its_head(model, qwen) and hub.budget is None and hub.sent <= 1.1 * size


def test_a_damaged_cache_is_fetched_again(hub, model, qwen):
    load(model)
    file = hub.heads / "some--qwen/head.safetensors"
    file.write_bytes(file.read_bytes()[:-1])
    assert gets_its_head(model, qwen)


def test_a_cache_that_cannot_be_written(hub, model):
    hub.heads.parent.mkdir(parents=True)
    hub.heads.touch()
    assert "MLX_MTP_CACHE" in why_none(model)


def test_a_server_that_ignores_ranges_is_hung_up_on(hub, model, qwen_folder, tmp_path):
    # Larger than loopback's buffers, which a server fills before it notices.
    tensors = tiny.read_tensors(qwen_folder) | {"model.visual": mx.zeros(100_000_000, mx.uint8)}
    hub.repos["some/qwen"] = repo_with(tmp_path / "large", {"model_type": "qwen3_5"}, tensors)
    hub.ranges = False
    assert "does not send parts of files" in why_none(model) and hub.sent < 50_000_000


def test_such_a_server_can_still_send_a_side_file(hub, llama):
    hub.ranges = False
    assert same(read_head("some/llama").tensors, parameters(llama[0]))


@pytest.mark.parametrize(
    "table, length, cause",
    [
        ({}, 1 << 40, "claims"),
        ([1], None, "not a table"),
        ({"mtp.a": {"dtype": "U8", "shape": [9], "data_offsets": [0, 9]}}, None, "past its end"),
    ],
)
def test_a_damaged_remote_header(hub, tmp_path, table, length, cause):
    text = json.dumps(table).encode()
    (tmp_path / "model.safetensors").write_bytes((length or len(text)).to_bytes(8, "little") + text)
    hub.repos["some/bad"] = tmp_path
    with pytest.raises(MTPError, match=cause):
        read_head("some/bad")


def test_two_fetches_at_once_transfer_one_head(hub, size):
    with ThreadPoolExecutor() as pool:  # each takes the lock through a descriptor of its own
        counts = list(pool.map(lambda _: len(read_head("some/qwen").tensors), range(2)))
    assert counts == [15, 15] and hub.sent < 1.2 * size


def test_the_environment_names_the_endpoint_and_the_cache(hub, model, tmp_path):
    environment = {"HF_ENDPOINT": hub.address, "HF_HUB_OFFLINE": "0", "HF_HOME": str(tmp_path)}
    subprocess.run(
        [sys.executable, "-c", "from mlx_mtp.checkpoints import *; read_head('some/qwen')"],
        cwd=Path(__file__).parents[2],
        env=os.environ | environment | {"MLX_MTP_CACHE": str(tmp_path)},
        check=True,
    )
    assert (tmp_path / "heads/v1/some--qwen/head.safetensors").is_file()
