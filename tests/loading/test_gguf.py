"""Models from GGUF files, against llama.cpp and against the checkpoints that they came from."""

import functools
import json
import shutil
import tempfile
from pathlib import Path

import families
import gguf
import mlx.core as mx
import mlx_lm
import numpy as np
import pytest
import tiny
import tiny_gguf
from command import mlx_mtp as command
from huggingface_hub import constants
from scripted import run

import mlx_mtp
from mlx_mtp import MTPError
from mlx_mtp.checkpoints import read_gguf
from mlx_mtp.checkpoints.gguf.quants import REPACKED, format_of, read_arrays
from mlx_mtp.loading.memory import weight_bytes

needs_llama_cpp = pytest.mark.skipif(not shutil.which("llama-server"), reason="no llama-server")

NAMES = ["llama", "qwen3_5", "qwen3_5_moe", "gemma4", "gemma4_edge"]
LLAMA3 = {"rope_type": "llama3", "factor": 8.0, "low_freq_factor": 1.0, "high_freq_factor": 4.0}
LLAMA3 |= {"original_max_position_embeddings": 64}
_ROOT = tempfile.TemporaryDirectory(prefix="tiny-gguf-")


@functools.cache
def checkpoint(name):
    """The model's folder and its head's."""
    if name == "llama":
        folder = tiny.write_llama(Path(_ROOT.name, "llama"), head=False, rope_scaling=LLAMA3)
        return folder, None
    return (
        (tiny.write_qwen(Path(_ROOT.name, name)), None)
        if name == "qwen3_5"
        else families.folders(name)
    )


@functools.cache
def gguf_of(name):
    """All lie in one folder, so each must find its own head by name."""
    model, head = checkpoint(name)
    if name.startswith("gemma"):
        tiny_gguf.write(Path(_ROOT.name, f"mtp-{name}-F32.gguf"), *tiny_gguf.converted(head))
    return tiny_gguf.write(Path(_ROOT.name, f"{name}-F32.gguf"), *tiny_gguf.converted(model))


def parts(name):
    return tiny_gguf.converted(checkpoint(name)[0])


def log_probabilities(model, ids=tiny.PROMPT):
    logits = model(mx.array([ids]))[0].astype(mx.float32)
    return np.array(logits - mx.logsumexp(logits, axis=-1, keepdims=True))


@pytest.mark.parametrize("name", NAMES)
def test_a_gguf_is_the_checkpoint_that_it_came_from(name):
    model, head = checkpoint(name)
    ours, theirs = mlx_mtp.load(gguf_of(name)), mlx_mtp.load(model, head=head)
    np.testing.assert_allclose(*(log_probabilities(m) for m, _ in (ours, theirs)), atol=1e-3)
    chat = [{"role": "user", "content": "Café 12"}]
    assert ours[1].apply_chat_template(chat) == theirs[1].apply_chat_template(chat)
    assert ours[1].eos_token_ids == {tiny.END, tiny.OTHER_END}
    if name == "gemma4_edge":  # whose assistant has lost its centroids, and scores every token
        assert run(ours, 16).stats.accepted
    elif name != "llama":
        assert run(ours, 16).drafts == run(theirs, 16).drafts


@needs_llama_cpp
@pytest.mark.parametrize("name, kind", [*((name, None) for name in NAMES), ("qwen3_5_moe", "Q8_0")])
def test_llama_server_gives_the_same_tokens_and_log_probabilities(name, kind, tmp_path):
    path = tiny_gguf.quantise(gguf_of(name), tmp_path / "q.gguf", kind) if kind else gguf_of(name)
    model, tokenizer = mlx_mtp.load(path)
    text = "Sphinx of ~~~ quartz, <|end|>judge my vow: café 1234\n\n"
    with tiny_gguf.llama_server(path) as post:
        ids = post("/tokenize", content=text, parse_special=True)["tokens"]
        steps = post("/completion", prompt=ids, n_predict=6, temperature=0, n_probs=4)
    assert tokenizer.encode(text, add_special_tokens=False) == ids
    ours = log_probabilities(
        model, ids + [step["id"] for step in steps["completion_probabilities"]]
    )
    assert len(ours) == len(ids) + 6
    for row, step in zip(ours[len(ids) - 1 :], steps["completion_probabilities"], strict=False):
        theirs = {top["id"]: top["logprob"] for top in step["top_logprobs"]}
        # For a quantised matrix, llama.cpp rounds the activations to 8 bits.
        np.testing.assert_allclose(
            row[list(theirs)], list(theirs.values()), atol=0.3 if kind else 0.02
        )


@needs_llama_cpp
def test_each_type_is_repacked_exactly_or_widened_enough(tmp_path):
    kinds = [*REPACKED, "Q6_K", "Q3_K", "Q2_K", "IQ4_XS", "IQ4_NL", "IQ3_S"]
    architecture, values, _ = parts("llama")
    original = np.random.default_rng(0).standard_normal((300, 1024), np.float32) * 0.02
    tensors = {
        f"blk.{n}.ffn_up.weight": original[: 300 if n == 0 else 32] for n in range(len(kinds))
    }
    source = tiny_gguf.write(
        tmp_path / "f.gguf", architecture, values | {"block_count": len(kinds)}, tensors
    )
    flags = " ".join(f"--tensor-type blk.{n}.ffn_up={kind}" for n, kind in enumerate(kinds))
    path = tiny_gguf.quantise(source, tmp_path / "q.gguf", "Q8_0", *flags.split())
    stored = {t.name: gguf.dequantize(t.data, t.tensor_type) for t in gguf.GGUFReader(path).tensors}
    found = read_gguf(path).tensors
    assert {tensor.kind for tensor in found.values()} == set(kinds)
    for name, tensor in found.items():
        for dtype in (mx.float32, mx.float16, mx.bfloat16):
            weight, *scaling = read_arrays(tensor, dtype)
            scaling = [s if s.dtype == mx.uint8 else s.astype(mx.float32) for s in scaling]
            form = format_of(tensor)._asdict()
            ours = np.array(mx.dequantize(weight, *scaling, **form, dtype=mx.float32))
            errors = [np.linalg.norm(w - tensors[name]) for w in (ours, stored[name])]
            assert errors[0] < 1.05 * errors[1], (tensor.kind, dtype)
            if (
                tensor.kind in REPACKED
                and dtype.size >= 2 + 2 * ("K" in tensor.kind)
                and dtype != mx.bfloat16
            ):
                np.testing.assert_allclose(ours, stored[name], atol=1e-7, err_msg=tensor.kind)


def test_fused_tensors_are_split(tmp_path):
    architecture, values, tensors = parts("qwen3_5_moe")
    for fused, names in {
        "blk.0.attn_qkv_gate": ("blk.0.attn_qkv", "blk.0.attn_gate"),
        "blk.0.ssm_beta_alpha": ("blk.0.ssm_beta", "blk.0.ssm_alpha"),
        "blk.1.attn_qkv": ("blk.1.attn_q", "blk.1.attn_k", "blk.1.attn_v"),
    }.items():
        tensors[f"{fused}.weight"] = np.concatenate([tensors.pop(f"{n}.weight") for n in names])
    path = tiny_gguf.write(tmp_path / "fused.gguf", architecture, values, tensors)
    loaded = (mlx_mtp.load(file)[0] for file in (path, gguf_of("qwen3_5_moe")))
    np.testing.assert_array_equal(*map(log_probabilities, loaded))


def write_apart(folder):
    """A Qwen in three parts, with its head in a file of its own."""
    architecture, values, tensors = parts("qwen3_5")
    head = {name: tensors.pop(name) for name in list(tensors) if name.startswith("blk.3.")}
    shared = {name: tensor for name, tensor in tensors.items() if not name.startswith("blk.")}
    tiny_gguf.write(folder / "mtp-Q-F32.gguf", architecture, values, shared | head)
    values |= {"block_count": 3, "nextn_predict_layers": 0}
    (folder / "F32").mkdir()
    tiny_gguf.write(folder / "F32/Q-F32.gguf", architecture, values, tensors, split_max_tensors=16)
    return folder


def test_a_split_gguf_and_its_head_come_from_the_hub(hub, qwen, tmp_path, monkeypatch):
    hub.repos["some/Q-GGUF"] = write_apart(tmp_path)
    report = json.loads(command("inspect", "some/Q-GGUF:F32", "--json").out)
    assert report["head"]["place"] == "hub" and not Path(constants.HF_HUB_CACHE).exists()
    loaded = mlx_mtp.load("some/Q-GGUF:f32")
    assert run(loaded).drafts == run(qwen).drafts
    assert report["memory_weights"] == weight_bytes(loaded[0]) + weight_bytes(loaded[0].mtp.head)
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)
    result = command("generate", "-hf", "some/Q-GGUF", "-m", 4, "--drafter", "mtp")
    assert result.status == 0 and result.out


def test_a_gguf_that_cannot_run_is_refused_before_its_download(hub, tmp_path):
    tiny_gguf.write(tmp_path / "m-Q4_K_M.gguf", "phi3", *parts("llama")[1:])
    hub.repos["some/m-GGUF"] = tmp_path
    command("generate", "--model", "some/m-GGUF").assert_refused("'phi3'", "MLX conversion")
    assert not Path(constants.HF_HUB_CACHE).exists()


def test_parts_and_heads_on_disk(qwen, tmp_path):
    head = write_apart(tmp_path) / "mtp-Q-F32.gguf"
    _, second, third = sorted((tmp_path / "F32").iterdir())
    assert "mtp-*.gguf" in mlx_mtp.load(second)[0].mtp.why_no_head
    assert run(mlx_mtp.load(second.parent, head=head)).drafts == run(qwen).drafts
    command("generate", "--model", head).assert_refused("a head, not a model", "--head")
    third.unlink()
    command("generate", "--model", second).assert_refused("one of 3 parts", third.name)


def test_a_gguf_drafts_as_a_draft_model_or_as_a_head(qwen, tmp_path):
    head = write_apart(tmp_path) / "mtp-Q-F32.gguf"
    assert run(mlx_mtp.load(tmp_path / "F32", draft_model=head)).drafts == run(qwen).drafts
    loaded = mlx_mtp.load(checkpoint("llama")[0], draft_model=gguf_of("llama"))
    stats = run(loaded, 24, drafter="model").stats
    assert stats.accepted > 0.7 * stats.drafted


def test_another_models_head_in_the_same_folder_is_not_taken(tmp_path):
    write_apart(tmp_path)
    for part in (tmp_path / "F32").iterdir():
        shutil.copy(part, tmp_path / part.name.replace("Q-", "Other-"))
        part.rename(tmp_path / part.name)
    for name, has_head in (("Q", True), ("Other", False)):
        model, _ = mlx_mtp.load(tmp_path / f"{name}-F32-00001-of-00003.gguf")
        assert (model.mtp.head is not None) == has_head


@needs_llama_cpp
@pytest.mark.parametrize("name", ["qwen3_5_moe", "gemma4"])
def test_a_conversion_is_the_same_model_and_loads_in_mlx_lm(name, tmp_path):
    general = {"general.license": "mit", "general.sampling.temp": 0.6}
    source = tiny_gguf.write(tmp_path / "f.gguf", *parts(name), general)
    path, out = tiny_gguf.quantise(source, tmp_path / "q.gguf", "Q4_K_M"), tmp_path / "out"
    head = ["--head", gguf_of(name).with_name("mtp-gemma4-F32.gguf")] * (name == "gemma4")
    assert command("convert", "--model", path, "--mlx-path", out, *head).status == 0
    ours = mlx_mtp.load(path, head=head[1] if head else None, kernels="stock")
    assert run(mlx_mtp.load(out, kernels="stock"), 8).drafts == run(ours, 8).drafts
    expected = log_probabilities(mlx_lm.load(str(out))[0])
    np.testing.assert_allclose(log_probabilities(ours[0]), expected, atol=0.05)
    assert "license: mit" in (out / "README.md").read_text()
    assert json.loads((out / "generation_config.json").read_text())["temperature"] == 0.6
    needed = json.loads(command("inspect", path, "--json").out)["memory_weights"]
    assert needed >= weight_bytes(ours[0]) * 0.999


@pytest.mark.parametrize(
    "architecture, general, change, cause, cure",
    [
        ("clip", {}, {}, "projector", "model's own"),
        ("llama", {"general.type": "adapter"}, {}, "'adapter'", "a model's GGUF"),
        ("llama", {"tokenizer.ggml.pre": "novel"}, {}, "pre-tokenizer 'novel'", "MLX conversion"),
        ("llama", {"llama.rope.scaling.type": "longrope"}, {}, "longrope", "MLX conversion"),
        ("llama", {"llama.expert_count": 8}, {}, "mixture of experts", "MLX conversion"),
        ("llama", {}, {"blk.0.ffn_up.scale": np.ones(1)}, "blk.0.ffn_up.scale", "another GGUF"),
        ("llama", {}, {"blk.1.attn_v.weight": None}, "layers.1.self_attn.v_proj", "download"),
        ("llama", {}, {"rope_freqs.weight": 9.0 - np.arange(32) % 2}, "RoPE factors", "MLX"),
    ],
)
def test_what_cannot_run_gets_one_line(tmp_path, architecture, general, change, cause, cure):
    _, values, tensors = parts("llama")
    tensors = {name: t for name, t in (tensors | change).items() if t is not None}
    path = tiny_gguf.write(tmp_path / "m.gguf", architecture, values, tensors, general)
    command("generate", "--model", path).assert_refused(cause, cure)


def test_a_file_cut_anywhere_is_refused(tmp_path):
    whole = gguf_of("llama").read_bytes()
    for size in (0, 3, 4, 20, *range(24, 9000, 211), len(whole) // 2, len(whole) - 40):
        (path := tmp_path / f"{size}.gguf").write_bytes(whole[:size])
        with pytest.raises(MTPError, match="download it again"):
            mlx_mtp.load(path)


def test_a_preset_names_a_gguf_even_without_its_suffix(tmp_path):
    path = shutil.copy(gguf_of("qwen3_5"), tmp_path / "sha256-0123")
    (tmp_path / "presets.ini").write_text(f"[q]\nmodel = {path}\nn-predict = 6\n")
    ours = command("generate", "--models-preset", tmp_path / "presets.ini", "--verbose", "False")
    theirs = command("generate", "--model", checkpoint("qwen3_5")[0], "-m", 6, "--verbose", "False")
    assert (ours.status, ours.out) == (0, theirs.out)
