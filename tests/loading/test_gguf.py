"""Models from GGUF files, against llama.cpp and against the checkpoints that they came from."""

import functools
import json
import shutil
import tempfile
import tracemalloc
from pathlib import Path
from unittest.mock import patch

import families
import gguf
import mlx.core as mx
import mlx_lm
import numpy as np
import pytest
import tiny
import tiny_families
import tiny_gguf
from block_drafters import Reference
from command import mlx_mtp as command
from huggingface_hub import constants
from scripted import run
from tiny_gguf import needs_llama_cpp

import mlx_mtp
from mlx_mtp import MTPError
from mlx_mtp.checkpoints import read_gguf
from mlx_mtp.checkpoints.gguf import quants
from mlx_mtp.checkpoints.gguf.quants import REPACKED, format_of, read_arrays
from mlx_mtp.loading.memory import weight_bytes
from mlx_mtp.loading.target import load_target

NAMES = ["llama", "qwen3_5", *tiny_families.MOE_CONFIGS, "gemma4", "gemma4_edge", "nemotron_h_moe"]
NAMES += tiny_families.HEADLESS
NAMES.remove("glm_moe_dsa")  # whose GGUFs are not read
# llama.cpp b9222 cannot load these with their heads.
NEWER_HEADS = ("qwen3_next", "deepseek_v3", "glm4_moe_lite", "nemotron_h_moe")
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
    if name.startswith("gemma4"):
        tiny_gguf.write(Path(_ROOT.name, f"mtp-{name}-F32.gguf"), *tiny_gguf.converted(head))
    return tiny_gguf.write(Path(_ROOT.name, f"{name}-F32.gguf"), *tiny_gguf.converted(model))


def parts(name, head=True):
    return tiny_gguf.converted(checkpoint(name)[0], head)


def log_probabilities(model, ids=tiny.PROMPT):
    logits = model(mx.array([ids]))[0].astype(mx.float32)
    return np.array(logits - mx.logsumexp(logits, axis=-1, keepdims=True))


def assert_as_in_llama_server(loaded, path, tolerance):
    model, tokenizer = loaded
    text = "Sphinx of ~~~ quartz, <|end|>judge my vow: café 1234\n\n"
    with tiny_gguf.llama_server(path) as post:
        ids = post("/tokenize", content=text, parse_special=True)["tokens"]
        options = {"n_predict": 4, "temperature": 0, "n_probs": 4, "ignore_eos": True}
        options["logit_bias"] = [[token, False] for token in range(128, tiny.VOCAB)]  # whole UTF-8
        steps = post("/completion", prompt=ids, **options)["completion_probabilities"]
    assert tokenizer.encode(text, add_special_tokens=False) == ids and len(steps) == 4
    ours = log_probabilities(model, ids + [step["id"] for step in steps])
    for row, step in zip(ours[len(ids) - 1 :], steps, strict=False):
        theirs = {top["id"]: top["logprob"] for top in step["top_logprobs"]}
        np.testing.assert_allclose(row[list(theirs)], list(theirs.values()), atol=tolerance)


@needs_llama_cpp
@pytest.mark.parametrize("name", NAMES)
def test_a_gguf_runs_as_its_checkpoint_and_as_in_llama_server(name, tmp_path):
    (model, head), path = checkpoint(name), gguf_of(name)
    ours = mlx_mtp.load(path)
    theirs = mlx_mtp.load(model, head=None if head == model else head, kernels="stock")
    np.testing.assert_allclose(*(log_probabilities(m) for m, _ in (ours, theirs)), atol=1e-3)
    chat = [{"role": "user", "content": "Café 12"}]
    assert ours[1].apply_chat_template(chat) == theirs[1].apply_chat_template(chat)
    assert ours[1].eos_token_ids == {tiny.END, tiny.OTHER_END}
    if name == "gemma4_edge":  # whose assistant has lost its centroids, and scores every token
        assert run(ours, 16).stats.accepted
    elif theirs[0].mtp.head:
        assert run(ours, 8, drafter="mtp").drafts == run(theirs, 8, drafter="mtp").drafts
    if name in NEWER_HEADS:
        path = tiny_gguf.write(tmp_path / "headless.gguf", *parts(name, head=False))
    assert_as_in_llama_server(ours, path, 0.02)


@needs_llama_cpp
@pytest.mark.parametrize(
    "name, kind", [("qwen3_5_moe", "Q8_0"), ("deepseek_v3", "Q8_0"), ("gpt_oss", "MXFP4_MOE")]
)
def test_a_quantised_gguf_runs_as_in_llama_server(name, kind, tmp_path):
    """For a quantised matrix, llama.cpp rounds the activations to 8 bits."""
    source = tiny_gguf.write(tmp_path / "f.gguf", *parts(name, head=False))
    path = tiny_gguf.quantise(source, tmp_path / "q.gguf", kind)
    assert_as_in_llama_server(mlx_mtp.load(path, kernels="stock", head=False), path, 0.3)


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


def fused(tensors, name, *names):
    tensors[f"{name}.weight"] = np.concatenate([tensors.pop(f"{own}.weight") for own in names])


def fused_qwen(values, tensors, published):
    fused(tensors, "blk.0.attn_qkv_gate", "blk.0.attn_qkv", "blk.0.attn_gate")
    fused(tensors, "blk.0.ssm_beta_alpha", "blk.0.ssm_beta", "blk.0.ssm_alpha")
    fused(tensors, "blk.1.attn_qkv", "blk.1.attn_q", "blk.1.attn_k", "blk.1.attn_v")


def early_qwen3_next(values, tensors, published):
    del tensors["blk.0.attn_qkv.weight"], tensors["blk.0.attn_gate.weight"]
    tensors["blk.0.ssm_in.weight"] = published["model.layers.0.linear_attn.in_proj_qkvz.weight"]


def early_deepseek(values, tensors, published):
    for n in range(3):
        del tensors[f"blk.{n}.attn_k_b.weight"], tensors[f"blk.{n}.attn_v_b.weight"]
        matrix = published[f"model.layers.{n}.self_attn.kv_b_proj.weight"]
        tensors[f"blk.{n}.attn_kv_b.weight"] = matrix
    for key in ("attention.key_length", "attention.value_length"):
        values[key] = values.pop(f"{key}_mla")


@pytest.mark.parametrize(
    "name, change",
    [
        ("qwen3_5_moe", fused_qwen),
        ("qwen3_next", early_qwen3_next),
        ("deepseek_v3", early_deepseek),
    ],
)
def test_other_layouts_of_a_model_give_its_logits(name, change, tmp_path):
    architecture, values, tensors = parts(name)
    usual = tiny_gguf.write(tmp_path / "usual.gguf", architecture, values, tensors, kind="Q8_0")
    change(values, tensors, tiny.read_tensors(checkpoint(name)[0]))
    other = tiny_gguf.write(tmp_path / "other.gguf", architecture, values, tensors, kind="Q8_0")
    options = {"model_config": {"dtype": "float32"}, "kernels": "stock"}
    found = (log_probabilities(mlx_mtp.load(path, **options)[0]) for path in (usual, other))
    np.testing.assert_allclose(*found, atol=0.05 if name == "deepseek_v3" else 0)  # other groups


def test_no_tensor_is_held_twice_while_loading(tmp_path):
    """As in the smallest Gemma, most of this model is its embedding."""
    architecture, values, tensors = parts("qwen3")
    tensors["token_embd.weight"] = np.resize(tensors["token_embd.weight"], (2**17, tiny.WIDTH))
    path = tiny_gguf.write(tmp_path / "m.gguf", architecture, values, tensors, kind="Q8_0")
    mx.reset_peak_memory()
    before = mx.get_active_memory()
    tracemalloc.start()
    with patch.object(quants, "CHUNK_WEIGHTS", 2**12), patch.object(quants, "MAX_THREADS", 1):
        size = weight_bytes(load_target(path)[0])
    staged = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert mx.get_peak_memory() - before < 1.1 * size and staged < size / 2


@pytest.mark.parametrize("kind", ["dflash", "dflash2", "dspark", "speculators", "gemma"])
def test_a_block_drafter_in_a_gguf_drafts_as_its_checkpoint(kind, llama_folder, tmp_path):
    drafter = Reference(kind, mx.zeros(1), mx.zeros(1))
    path = tiny_gguf.write(tmp_path / "d.gguf", *tiny_gguf.block_drafter(drafter))
    prompt = tiny.PROMPT[: 3 if kind == "speculators" else None]  # whose window slides in a GGUF

    def drafts(**named):
        loaded = mlx_mtp.load(llama_folder, kernels="stock", **named)
        return run(loaded, 12, prompt, drafter="block", depth=2).drafts[:3]

    assert drafts(draft_model=path) == drafts(head=drafter.write(tmp_path / "folder"))
    if kind == "dflash2":
        tiny_gguf.write(path, *tiny_gguf.block_drafter(drafter), kind="Q8_0")
        preset = f"[d]\nmodel = {llama_folder}\nspec-type = draft-dflash2\nmodel-draft = {path}\n"
        (tmp_path / "presets.ini").write_text(preset)
        result = command("generate", "--models-preset", tmp_path / "presets.ini", "-m", 4)
        assert result.status == 0, result.err
        command("generate", "--model", path).assert_refused("a drafter", "--draft-model")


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
    assert "license: mit" in (out / "README.md").read_text()
    assert json.loads((out / "generation_config.json").read_text())["temperature"] == 0.6
    report = json.loads(command("inspect", path, "--json").out)
    assert report["memory_weights"] >= weight_bytes(ours[0]) * 0.999
    assert report["quantization"]["mode"] == "Q4_K_M"
    for model in (models := [ours[0], mlx_lm.load(str(out))[0]]):
        model.set_dtype(mx.float32)  # in which no router's choice is a near tie
    np.testing.assert_allclose(*map(log_probabilities, models), atol=1e-3)


@pytest.mark.parametrize(
    "name, general, change, cause, cure",
    [
        ("clip", {}, {}, "projector", "model's own"),
        ("llama", {"general.type": "adapter"}, {}, "'adapter'", "a model's GGUF"),
        ("llama", {"tokenizer.ggml.pre": "novel"}, {}, "pre-tokenizer 'novel'", "MLX conversion"),
        ("llama", {"llama.rope.scaling.type": "longrope"}, {}, "longrope", "MLX conversion"),
        ("llama", {"llama.expert_count": 8}, {}, "mixture of experts", "MLX conversion"),
        ("llama", {}, {"blk.0.ffn_up.scale": np.ones(1)}, "blk.0.ffn_up.scale", "another GGUF"),
        ("llama", {}, {"blk.1.attn_v.weight": None}, "layers.1.self_attn.v_proj", "download"),
        ("llama", {}, {"rope_freqs.weight": 9.0 - np.arange(32) % 2}, "RoPE factors", "MLX"),
        ("llama", {"llama.attention.head_count": 4}, {}, "q_proj", "download"),
        ("qwen3", {"qwen3.pooling_type": 3}, {}, "pooling_type", "MLX"),
        ("qwen3", {"qwen3.attention.causal": False}, {}, "attention.causal", "MLX"),
        ("qwen3", {}, {"rope_freqs.weight": np.ones(32)}, "rope_freqs", "another GGUF"),
        ("gemma3_text", {"gemma3.final_logit_softcapping": 9.0}, {}, "softcapping", "another"),
        ("deepseek_v3", {"deepseek2.expert_gating_func": 1}, {}, "softmax", "MLX"),
        ("qwen3_moe", {"qwen3moe.expert_used_count": [1, 2]}, {}, "each layer", "MLX"),
        ("qwen2", {"qwen2.nextn_predict_layers": 1}, {}, "blk.1.", "another GGUF"),
    ],
)
def test_what_cannot_run_gets_one_line(tmp_path, name, general, change, cause, cure):
    architecture, values, tensors = parts(name) if name in NAMES else (name, *parts("llama")[1:])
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
