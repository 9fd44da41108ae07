"""`mlx_mtp convert`."""

import json
import shutil
from types import SimpleNamespace

import families
import huggingface_hub
import mlx.core as mx
import mlx_lm
import pytest
import tiny
import tiny_families
from command import mlx_mtp
from scripted import run

from mlx_mtp import converting, load
from mlx_mtp.checkpoints import Folder


def convert(source, folder, *flags):
    return mlx_mtp("convert", "--hf-path", source, "--mlx-path", folder, *flags)


@pytest.mark.parametrize(
    "flags, keywords",
    [
        ("--dtype float16", {"dtype": "float16"}),
        ("-q --q-bits 6 --q-group-size 32", {"quantize": True, "q_bits": 6, "q_group_size": 32}),
        ("-q --q-mode mxfp4", {"quantize": True, "q_mode": "mxfp4"}),
        ("-q --quant-predicate mixed_3_6", {"quantize": True, "quant_predicate": "mixed_3_6"}),
    ],
)
def test_the_result_is_mlx_lms_with_a_head_beside_it(qwen_folder, tmp_path, flags, keywords):
    ours, theirs = tmp_path / "ours", tmp_path / "theirs"
    assert convert(qwen_folder, ours, *flags.split())[:2] == (0, f"Wrote {ours}\n")
    mlx_lm.convert(str(qwen_folder), str(theirs), **keywords)
    assert {f.name for f in ours.iterdir()} == {
        "mtp.safetensors",
        *(f.name for f in theirs.iterdir()),
    }
    configs = [tiny_families.config_of(folder) for folder in (ours, theirs)]
    texts = [config.pop("text_config") for config in configs]
    assert configs[0] == configs[1] and texts[0].items() >= texts[1].items()
    for file in set(theirs.iterdir()) - {theirs / "config.json", *theirs.glob("tokenizer*")}:
        assert (ours / file.name).read_bytes() == file.read_bytes(), file.name
    written, published = (Folder(path).json("tokenizer.json") for path in (ours, qwen_folder))
    assert all(written[key] == published[key] for key in ("model", "pre_tokenizer", "added_tokens"))
    logits = [mlx_lm.load(str(folder))[0](mx.array([tiny.PROMPT])) for folder in (ours, theirs)]
    assert mx.array_equal(*logits)
    assert run(load(ours)).stats.accepted


@pytest.mark.parametrize("name", tiny_families.NAMES)
def test_each_family_drafts_alike_after_conversion(name, tmp_path):
    model, head = families.folders(name)
    assert convert(model, tmp_path / "out", "--head", head).status == 0
    mlx_lm.load(str(tmp_path / "out"))
    assert run(load(tmp_path / "out"), 12).drafts == run(families.loaded(name), 12).drafts


def test_dequantising_keeps_the_head(qwen_folder, tmp_path):
    convert(tiny.convert(qwen_folder, tmp_path / "4bit", bits=4), tmp_path / "plain", "-d")
    assert "quantization" not in json.loads((tmp_path / "plain/config.json").read_text())
    assert run(load(tmp_path / "plain")).stats.accepted


def test_norms_are_never_guessed_at_afterwards(qwen_folder, tmp_path):
    source = shutil.copytree(qwen_folder, tmp_path / "source")
    name = "mtp.norm.weight"
    shard = source / json.loads(next(source.glob("*index.json")).read_text())["weight_map"][name]
    # A gain of 1.25 has a mean that looks raw.
    tensors = mx.load(str(qwen_folder / shard.name)) | {name: mx.full(tiny.WIDTH, 0.25)}
    mx.save_safetensors(str(shard), tensors)
    convert(source, tmp_path / "once")
    convert(tmp_path / "once", tmp_path / "twice")
    metadata = Folder(tmp_path / "twice").header("mtp.safetensors").metadata
    assert metadata["norms"] == "shifted" and str(tmp_path) not in str(metadata)
    assert load(tmp_path / "twice")[0].mtp.head.norm.weight.tolist() == [1.25] * tiny.WIDTH


@pytest.fixture
def uploads(monkeypatch):
    """Stands in for the Hub's writing calls: whether each repo is private, and what it was sent."""
    state = SimpleNamespace(private={}, sent={})

    def create_repo(repo, private, exist_ok):
        state.private.setdefault(repo, private)
        return SimpleNamespace(repo_id=repo)

    client = SimpleNamespace(
        create_repo=create_repo,
        model_info=lambda repo: SimpleNamespace(private=state.private[repo]),
        upload_folder=lambda repo_id, folder_path: state.sent.update({repo_id: folder_path}),
        metadata_load=huggingface_hub.metadata_load,
        metadata_save=huggingface_hub.metadata_save,
    )
    monkeypatch.setattr(converting, "hub", client)
    return state


def test_an_upload_is_private_and_keeps_the_licence(hub, uploads, llama_folder, tmp_path):
    hub.repos["some/licensed"] = source = shutil.copytree(llama_folder, tmp_path / "source")
    terms = {"license": "other", "license_name": "own", "extra_gated_prompt": "Agree first"}
    huggingface_hub.metadata_save(source / "README.md", terms)
    (source / "LICENSE.txt").write_text("The terms")
    result = convert("some/licensed", out := tmp_path / "out", "--upload-repo", "my/llama")
    assert result.status == 0 and "no licence" not in result.err
    assert (uploads.private, uploads.sent) == ({"my/llama": True}, {"my/llama": out})
    card = huggingface_hub.metadata_load(out / "README.md")
    assert card.items() >= (terms | {"base_model": "some/licensed", "library_name": "mlx"}).items()
    assert (out / "LICENSE.txt").read_text() == "The terms"


def test_a_public_repo_gets_the_model_only_when_asked(uploads, llama_folder, tmp_path):
    uploads.private["my/open"] = False
    result = convert(llama_folder, tmp_path / "a", "--upload-repo", "my/open")
    assert result.status == 1 and "my/open is public" in result.err and not uploads.sent
    result = convert(llama_folder, tmp_path / "b", "--upload-repo", "my/new", "--public")
    assert "names no licence" in result.err
    assert not uploads.private["my/new"] and list(uploads.sent) == ["my/new"]


def test_a_source_without_a_head(stripped, qwen_folder, tmp_path):
    result = convert(stripped, tmp_path / "without")
    assert result.status == 0 and "will have no head" in result.err
    convert(stripped, tmp_path / "with", "--head", qwen_folder)
    assert run(load(tmp_path / "with")).stats.accepted


def test_nothing_is_overwritten_or_left_half_written(llama_folder, tmp_path, monkeypatch):
    def fail(*_):
        raise OSError("No space left on device")

    convert(llama_folder, tmp_path).assert_refused("already exists", "--mlx-path")
    monkeypatch.setattr(converting, "write_head", fail)
    convert(llama_folder, tmp_path / "out").assert_refused("No space left", "make room")
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize(
    "flags, cause, cure",
    [
        ("-q -d", "undo each other", "only one"),
        ("-q --q-bits 7", "cannot quantise", "--q-"),
        ("-q --q-mode mxfp4 --quant-predicate mixed_3_6", "affine", "--q-mode"),
    ],
)
def test_bad_flags(llama_folder, tmp_path, flags, cause, cure):
    convert(llama_folder, tmp_path / "out", *flags.split()).assert_refused(cause, cure)


def test_bits_without_quantize_get_a_warning(llama_folder, tmp_path):
    result = convert(llama_folder, tmp_path / "out", "--q-bits", 4)
    assert result.status == 0 and "nothing is quantised without --quantize" in result.err
