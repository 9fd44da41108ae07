"""Files are taken for what they hold, whatever their names, and only once they are whole."""

import json
import random
import shutil

import mlx.core as mx
import numpy as np
import pytest
import tiny
import tiny_gguf
from block_drafters import Reference
from command import mlx_mtp as command
from scripted import run

from mlx_mtp import MTPError, convert, load
from mlx_mtp.checkpoints import list_models, read_gguf
from mlx_mtp.checkpoints.folder import read_tensors
from mlx_mtp.checkpoints.gguf.file import require_finished


@pytest.mark.parametrize("own_code", [False, True])
def test_a_path_is_no_pattern(own_code, llama, tmp_path):
    config = {"model_file": "own.py"} if own_code else {}
    for seed, name in enumerate(["run[1]", "run1"]):
        folder = tiny.write_llama(tmp_path / name / "m", seed=seed, **config)
        (folder / "own.py").write_text(f"from mlx_lm.models.llama import *  # {name}")
        (folder / "generation_config.json").write_text(json.dumps({"top_k": 7 + seed}))
        loaded = load(tmp_path / "run[1]/m", trust_remote_code=True)
        assert run(loaded, 6).tokens == run(llama, 6).tokens
    convert(tmp_path / "run[1]/m", out := tmp_path / "out[1]", trust_remote_code=True)
    assert "run[1]" in (out / "own.py").read_text()
    assert json.loads((out / "generation_config.json").read_text()) == {"top_k": 7}


def test_a_file_with_a_colon_is_no_repo(llama_folder, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    shutil.copy(llama_folder / "mtp.safetensors", "head:v2")
    assert load(llama_folder, head=False, draft_model="head:v2")[0].mtp.head


def zeroed(path, start, end=None):
    data = bytearray(path.read_bytes())
    data[start:end] = bytes(len(data[start:end]))
    path.write_bytes(data)
    return path


def test_unfinished_weights_are_refused(qwen_folder, llama_folder, tmp_path):
    gguf = tiny_gguf.write(tmp_path / "m.gguf", *tiny_gguf.converted(qwen_folder))
    folder = shutil.copytree(qwen_folder, tmp_path / "model")
    head = shutil.copy(llama_folder / "mtp.safetensors", tmp_path / "head.safetensors")
    drafter = Reference("dflash", mx.zeros(1), mx.zeros(1)).write(tmp_path / "drafter")
    for file, arguments in {
        gguf: [gguf],
        folder / "model-00001-of-00002.safetensors": [folder],
        head: [llama_folder, "--head", head],
        drafter / "model.safetensors": [llama_folder, "--draft-model", drafter],
    }.items():
        zeroed(file, file.stat().st_size // 2)
        command("generate", "--model", *arguments).assert_refused("unfinished", "download")
    for model in (gguf, folder):
        command("inspect", model).assert_refused("unfinished", "download")


@pytest.mark.parametrize("kind", ["F32", "Q4_0"])
def test_a_hole_is_found_wherever_it_lies(kind, qwen_folder, tmp_path):
    *metadata, stored = tiny_gguf.converted(qwen_folder)
    path = tiny_gguf.write(tmp_path / "m.gguf", *metadata, dict(sorted(stored.items())), kind=kind)
    whole, tensors, draw = path.read_bytes(), read_gguf(path).tensors, random.Random(0)
    first = min(tensor.start for tensor in tensors.values())
    starts = [draw.randrange(first, len(whole) - 20_000) for _ in range(20)]
    tails = [first, tensors["blk.1.ffn_up.weight"].start, *starts[:5]]
    for span in [*((at, at + 16_000) for at in starts), *((at,) for at in tails)]:
        path.write_bytes(whole)
        with pytest.raises(MTPError, match="unfinished"):
            require_finished(read_gguf(zeroed(path, *span)))


def test_zeros_that_a_model_may_have_are_no_hole(tmp_path):
    dense = np.random.default_rng(0).standard_normal((64, 512), np.float32)
    rows, columns = np.arange(64)[:, None], np.arange(512)
    sound = {
        "padded": dense * (rows < 40),
        "pruned": dense * (rows % 16 < 8) * (columns < 300),
        "ablated": 0 * rows * columns,
        "sparse": np.eye(64, 512) * (rows < 9),
        "gain_less_1.norm": np.zeros(2048),
        "norm": np.zeros(2048),
    }
    for count in range(1, len(sound) + 1):  # in various orders
        tensors = {name: mx.array(t, mx.float32) for name, t in list(sound.items())[:count]}
        mx.save_safetensors(str(path := tmp_path / f"{count}.safetensors"), tensors)
        assert read_tensors(path).keys() == tensors.keys()


@pytest.fixture(scope="module")
def harbour(qwen_folder, tmp_path_factory):
    """A model and what is published with it, under names that tell nothing, or mislead."""
    folder = tmp_path_factory.mktemp("models") / "harbour"
    folder.mkdir()
    architecture, values, tensors = tiny_gguf.converted(qwen_folder)
    head = {name: tensor for name, tensor in tensors.items() if name.startswith("blk.3.")}
    many = {f"blk.0.{n}": np.ones(1) for n in range(200)}
    drafter = tiny_gguf.block_drafter(Reference("dflash", mx.zeros(1), mx.zeros(1)))
    for name, parts in {
        "mtp-harbour-imatrix-F32.gguf": tiny_gguf.converted(qwen_folder, head=False),
        "extra-F32.GGUF": (architecture, values, head),
        "fast-Q4_K_M.gguf": drafter,
        "eyes-F32.gguf": ("clip", {}, many),
        "tone-F32.gguf": (architecture, values, tensors, {"general.type": "adapter"}),
    }.items():
        tiny_gguf.write(folder / name, *parts)
    return folder


def test_a_files_role_comes_from_its_content(harbour, qwen):
    assert list_models(harbour.parent) == {"harbour": harbour / "mtp-harbour-imatrix-F32.gguf"}
    assert run(load(harbour), 8).drafts == run(qwen, 8).drafts


def test_so_it_does_on_the_hub(harbour, qwen, hub):
    hub.repos["some/harbour-GGUF"] = harbour
    report = json.loads(command("inspect", "some/harbour-GGUF:F32", "--json").out)
    assert report["head"]["source"].endswith("extra-F32.GGUF")
    loaded = load("some/harbour-GGUF", draft_model="some/harbour-GGUF:Q4_K_M")
    assert loaded[0].mtp.drafters and run(loaded, 8, drafter="mtp").drafts == run(qwen, 8).drafts


@pytest.mark.parametrize("name", ["m-00001-of-00002.gguf", "sha256-0123"])
def test_a_whole_model_may_have_any_name(name, harbour, tmp_path):
    shutil.copy(harbour / "mtp-harbour-imatrix-F32.gguf", tmp_path / name)
    (tmp_path / "other.safetensors").touch()
    assert json.loads(command("inspect", tmp_path, "--json").out)["family"] == "qwen3_5"
