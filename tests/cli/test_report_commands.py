"""`verify`, `tune` and `doctor`."""

import getpass
import json
import re
import socket
from pathlib import Path

import families
import mlx.core as mx
import mlx_lm
import pytest
import tiny
from block_drafters import Reference
from command import mlx_mtp
from scripted import run_mlx_lm

from mlx_mtp.bench import doctor, same_text, stand_in
from mlx_mtp.bench.same_text import differences, verdict
from mlx_mtp.cache import DeltaCache, rollback
from mlx_mtp.kernels import examples, select_kernels
from mlx_mtp.kernels.backend import Backend


@pytest.fixture
def quick(tmp_path, monkeypatch):
    """A cache folder of its own, and small sizes."""
    select_kernels()
    monkeypatch.setenv("MLX_MTP_CACHE", str(tmp_path))
    monkeypatch.delenv("MLX_MTP_CHECK")
    monkeypatch.setattr(doctor, "BANDWIDTH_MATRIX", (256, 256))
    small = {"hidden_size": 128, "intermediate_size": 128, "vocab_size": 256}
    heads = {"num_attention_heads": 4, "linear_num_key_heads": 1, "linear_num_value_heads": 2}
    monkeypatch.setattr(stand_in, "CONFIG", stand_in.CONFIG | small | heads)


def test_verify_finds_the_text_identical(folder):
    result = mlx_mtp("verify", "--model", folder, "-p", "one", "-p", "two", "-m", 30)
    assert result.status == 0
    assert result.out.count("identical in all 30 tokens") == 2
    assert "(0 of" not in result.out


def test_verify_catches_a_broken_rollback(llama_folder, qwen_folder, monkeypatch):
    keep = DeltaCache.keep
    with monkeypatch.context() as patch:
        patch.setattr(rollback._Trim, "keep", lambda self, count: None)
        attention = mlx_mtp("verify", "--model", llama_folder)
    monkeypatch.setattr(DeltaCache, "keep", lambda self, count: keep(self, count and 4))
    recurrent = mlx_mtp("verify", "--model", qwen_folder)
    for result in (attention, recurrent):
        assert result.status == 1
        assert "FAULT" in result.out and "a fault" in result.out
        assert "by more than rounding" in result.err


def test_the_check_carries_on_past_a_tie(llama_folder):
    model, tokenizer = mlx_lm.load(str(llama_folder))
    tokens = run_mlx_lm((model, tokenizer), 20).tokens
    twin, original = 300, tokens[3]
    for layer in (model.lm_head, model.model.embed_tokens):
        layer.weight[twin] = layer.weight[original]
    tokens[3] = twin
    [tie] = differences(model, tiny.PROMPT, tokens)
    assert (tie.position, tie.theirs, tie.is_tie) == (3, original, True)
    assert verdict([tie], tokens, tokenizer).startswith("same but for rounding")

    logits = model(mx.array([tiny.PROMPT + tokens[:-1]]))[0, -1]
    tokens[-1] = mx.argsort(logits)[-3].item()
    _, fault = found = differences(model, tiny.PROMPT, tokens)
    assert fault.gap == pytest.approx((logits.max() - logits[tokens[-1]]).item(), abs=1e-4)
    assert "token 4:" in verdict(found, tokens, tokenizer)
    assert "token 20:" in verdict(found, tokens, tokenizer) and not fault.is_tie


def test_a_gap_within_mlx_lms_own_rounding_is_a_tie(monkeypatch):
    """In bfloat16, with experts, which stock MLX cannot multiply on a CPU."""
    model, _ = mlx_lm.load(str(families.folders("glm4_moe")[0]))
    logits = model(mx.array([tiny.PROMPT]))[0, -1]
    model.set_dtype(mx.bfloat16)
    monkeypatch.setitem(same_text.TIE_SHARE, mx.bfloat16, 0)
    [fault] = differences(model, tiny.PROMPT, [logits.argmin().item()])
    assert 0 < fault.tolerance < fault.gap / 10
    assert model.model.norm.weight.dtype == mx.bfloat16


def test_tune_prints_the_curve_before_and_after(llama_folder, quick, tmp_path):
    result = mlx_mtp("tune", "--model", llama_folder)
    assert result.status == 0
    assert "before, ms" in result.out and "after, ms" in result.out
    [profile] = tmp_path.glob("profiles/*.json")
    assert str(profile) in result.out
    assert all(v["thorough"] for v in json.loads(profile.read_text())["timings"].values())


@pytest.mark.parametrize(("generation", "advised"), [(14, True), (15, False)])
def test_doctor_suggests_float16_on_m1_and_m2(quick, monkeypatch, generation, advised):
    monkeypatch.setattr(Backend, "generation", generation, raising=False)
    assert ("--dtype float16" in mlx_mtp("doctor").out) == advised


def test_doctor_needs_no_model_and_says_nothing_personal(quick, monkeypatch):
    monkeypatch.setattr(socket, "socket", None)
    report = json.loads(mlx_mtp("doctor", "--json").out)
    assert report["versions"]["mlx"] == mx.__version__
    assert report["bandwidth_gb_s"] >= 0 and report["memory_gb"] > 1
    assert isinstance(select_kernels(), Backend)
    assert {"swiglu", "gated_delta_layer"} <= {kernel["name"] for kernel in report["kernels"]}
    others = {k["name"]: k["verdict"] for k in report["kernels"] if "right" not in k["verdict"]}
    assert set(others.values()) == {"not needed so far"}

    text = mlx_mtp("doctor").out
    assert report["chip"] in text and "used in passes of 1, 2" in text
    for private in (getpass.getuser(), str(Path.home()), socket.gethostname()):
        assert private not in text.split()
    assert "/" not in text.replace("GB/s", "")


def test_doctor_reports_a_wrong_kernel(quick, monkeypatch):
    monkeypatch.setitem(examples.TOLERANCE, mx.bfloat16, -1)
    assert re.search("swiglu +not used: it gave a wrong answer", mlx_mtp("doctor").out)


def test_doctor_forecasts_from_the_models_own_curve(llama_folder, quick):
    forecast = json.loads(mlx_mtp("doctor", "--model", llama_folder, "--json").out)["forecast"]
    ms, depth = forecast["ms"], forecast["code"]["depth"]
    assert forecast["has_head"] and forecast["code"]["speedup"] >= 1
    if str(depth + 1) in ms:
        cost = ms[str(depth + 1)] / ms["1"] + depth * forecast["draft_step"]
        cost += forecast["draft_start"] * (depth > 0)
        tokens = sum(forecast["code"]["acceptance"] ** position for position in range(depth + 1))
        assert forecast["code"]["speedup"] == pytest.approx(tokens / cost, abs=0.03)
    assert "Forecast, modelled" in mlx_mtp("doctor", "--model", llama_folder).out


def test_doctor_measures_acceptance(llama_folder, quick):
    """A model nearly always agrees with its own 8-bit copy, and the tiny head seldom does."""
    flags = "--model", llama_folder, "--draft-model", llama_folder, "--json"
    drafters = json.loads(mlx_mtp("doctor", *flags).out)["forecast"]["drafters"]
    for task in ("code", "prose"):
        assert drafters["model"][task]["acceptance"] > 0.8 > drafters["mtp"][task]["acceptance"]


def test_verify_and_doctor_take_every_drafter(llama_folder, qwen_folder, quick, tmp_path):
    model, _ = mlx_lm.load(str(llama_folder))
    block = Reference("dflash", model.model.embed_tokens.weight, model.lm_head.weight)
    drafters = "--head", block.write(tmp_path / "block"), "--draft-model", qwen_folder
    for name in ("block", "model"):
        flags = "--drafter", name, "-p", "one", "-m", 8
        result = mlx_mtp("verify", "--model", llama_folder, *drafters, *flags)
        assert "identical in all 8 tokens" in result.out and " of 0 drafts" not in result.out
    text = mlx_mtp("doctor", "--model", llama_folder, *drafters).out
    costs = re.findall(r"(.*), measured: ([\d.]+)% of a pass, and ([\d.]+)%", text)
    assert [name for name, *_ in costs] == ["MTP head", "Block drafter", "Draft model"]
    assert all(float(once) + float(each) > 0 for _, once, each in costs)
