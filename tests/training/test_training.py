"""`mlx_mtp train`, on tiny models."""

import json
import os
import shlex
import shutil
import signal
import subprocess
import sys
import time
from types import SimpleNamespace
from unittest.mock import Mock

import families
import mlx.core as mx
import mlx_lm
import pytest
import tiny
from command import mlx_mtp as command
from huggingface_hub import ModelCard
from other_families import write_other
from scripted import run, run_mlx_lm

import mlx_mtp
from mlx_mtp.models import Head, Target, can_take_head
from mlx_mtp.training import phases, speedup, workspace
from mlx_mtp.training import run as training_run
from mlx_mtp.training.trainer import Trainer

SMALL = ("--context", 48, "--batch-size", 8, "--tokens", 384, "--epochs", 2)


@pytest.fixture(autouse=True)
def small_steps(monkeypatch):
    monkeypatch.setattr(phases, "UPDATE_TOKENS", 200)
    monkeypatch.setattr(phases, "FAR_TOKENS", 200)
    monkeypatch.setattr(phases, "REPORTS", 1)
    monkeypatch.setattr(speedup, "PAIRS", 1)


def train(model, out, *flags):
    result = command("train", "--model", model, "--out", out, *SMALL, *flags)
    assert result.status == 0, result.err
    return result


def record(out):
    return json.loads((out / "training.json").read_text())


def first_draft_share(model, head):
    """On a prompt that training has not seen. The text must stay the same."""
    loaded = mlx_mtp.load(model, head=head)
    ours = run(loaded, 60, depth=2, drafter="mtp")
    assert ours.tokens == run(loaded, 60, depth=0).tokens
    return ours.stats.acceptance[0]


def test_acceptance_rises_from_chance(tmp_path):
    model = tiny.write_llama(tmp_path / "model", head=False)
    train(model, tmp_path / "untrained", "--epochs", 0.01)
    result = train(model, tmp_path / "head", "--tokens", 6000, "--context", 96, "--epochs", 3)
    assert first_draft_share(model, tmp_path / "untrained") < 0.1
    assert first_draft_share(model, tmp_path / "head") > 0.35
    assert record(tmp_path / "head")["held_out_acceptance"][0] > 0.35
    for said in ("left", "held-out acceptance by position", "Speed-up over plain decoding"):
        assert said in result.err
    assert (
        "\r" not in result.err and "undertrained" not in (tmp_path / "head/README.md").read_text()
    )
    assert sorted(path.name for path in tmp_path.iterdir()) == ["head", "model", "untrained"]


@pytest.mark.parametrize("name", ["qwen3_5_moe", "glm4_moe", "deepseek_v3"])
def test_a_familys_own_head_trains_on_a_quantised_model(name, tmp_path):
    model, start = families.folders(name, 4)
    train(model, tmp_path / "head", "--head", start, "--draft-vocab", 150, "--quantize")
    loaded = mlx_mtp.load(model, head=tmp_path / "head")
    before = mlx_mtp.load(model, head=start)[0].mtp.head
    assert not mx.array_equal(loaded[0].mtp.head.fc.weight, before.fc.weight)
    assert len(loaded[0].mtp.draft_output.ids) == 150
    assert first_draft_share(model, tmp_path / "head") > 0.15


@pytest.mark.parametrize("name", ["qwen3", "gemma3_text", "gemma4"])
def test_a_family_without_a_head_layer_gets_the_plain_one(name, tmp_path):
    model = families.folders(name)[0] if name == "gemma4" else write_other(tmp_path, name)
    train(model, tmp_path / "head")
    responses = run(mlx_mtp.load(model, head=tmp_path / "head"), depth=3, drafter="mtp")
    assert responses.tokens == run_mlx_lm(mlx_lm.load(str(model))).tokens
    assert responses.stats.drafted


@pytest.mark.parametrize("name", ["gemma2", "mamba"])
def test_a_model_whose_logits_are_more_than_a_product_is_refused(name, tmp_path, llama_folder):
    model = write_other(tmp_path, name)
    result = command("train", "--model", model, "--out", tmp_path / "head")
    result.assert_refused("cannot take an MTP head", "generate without")
    assert not list(tmp_path.glob("head*"))
    result = command("generate", "--model", model, "--head", llama_folder)
    result.assert_refused("cannot take an MTP head", "leave out --head")


def test_a_model_that_cannot_roll_back_is_refused_before_the_work(tmp_path):
    model = write_other(tmp_path, "olmo_hybrid")
    assert can_take_head(mlx_mtp.load(model)[0])
    result = command("train", "--model", model, "--out", tmp_path / "head", *SMALL)
    result.assert_refused("cannot take an MTP head", "generate without")


def test_the_folder_works_from_the_hub_and_tells_no_local_path(hub, tmp_path):
    (tmp_path / "private").mkdir()
    (data := tmp_path / "private" / "asks.txt").write_text("Hello\nWhy?\n")
    train("some/qwen", tmp_path / "head", "--data", data, "--head", "some/qwen")
    hub.repos["some/head"] = tmp_path / "head"
    assert mlx_mtp.load("some/qwen", head="some/head")[0].mtp.head is not None
    assert ModelCard.load(tmp_path / "head" / "README.md").data.base_model == "some/qwen"
    made = record(tmp_path / "head")
    assert (made["format"], made["tokens"], made["recipe"]["data"]) == (1, 384, ["asks.txt"])
    assert not any(b"private" in file.read_bytes() for file in (tmp_path / "head").iterdir())


def test_an_interrupted_run_resumes_to_the_same_head(llama_folder, tmp_path, monkeypatch):
    flags = "--tokens", 768, "--epochs", 3
    train(llama_folder, tmp_path / "whole", *flags)
    learn, calls = Trainer.step, []

    def interrupted(*arguments):
        calls.append(None)
        if len(calls) == 5:
            raise KeyboardInterrupt
        learn(*arguments)

    monkeypatch.setattr(workspace, "SAVE_EVERY", 0)
    monkeypatch.setattr(Trainer, "step", interrupted)
    arguments = "train", "--model", llama_folder, "--out", tmp_path / "cut", *SMALL, *flags
    assert command(*arguments).status == 130 and not (tmp_path / "cut").exists()
    command(*arguments, "--seed", 1).assert_refused("began with --seed 0, not 1", "use the same")
    assert command(*arguments).status == 0
    assert len(calls) == record(tmp_path / "whole")["updates"] + 1
    whole, cut = (tiny.read_tensors(tmp_path / name) for name in ("whole", "cut"))
    assert all(mx.allclose(whole[name], cut[name], atol=1e-6) for name in whole)


@pytest.fixture
def unfinished(llama_folder, tmp_path, monkeypatch):
    """The arguments of a run that was stopped just before it wrote its head."""
    model = shutil.copytree(llama_folder, tmp_path / "model")
    (tmp_path / "asks.txt").write_text("".join(f"Question {n}?\n" for n in range(500)))
    arguments = "train", "--model", model, "--out", tmp_path / "head", *SMALL
    arguments += "--data", tmp_path / "asks.txt"
    with monkeypatch.context() as stopping:
        stopping.setattr(training_run, "write_folder", Mock(side_effect=KeyboardInterrupt))
        assert command(*arguments).status == 130
    return arguments


def test_a_run_resumes_only_on_the_files_that_it_began_with(unfinished, tmp_path):
    asks = (data := tmp_path / "asks.txt").read_text()
    data.write_text(asks.replace("Question 1?", "Another?"))
    command(*unfinished).assert_refused("--data names has changed", "afresh")
    data.write_text(asks.replace("Question 499?", "Another?"))  # which was not reached
    tiny.write_llama(tmp_path / "model", seed=1)
    assert "--model names has changed" in command(*unfinished).err
    tiny.write_llama(tmp_path / "model")
    assert command(*unfinished).status == 0


def test_a_cut_file_and_a_full_disk_are_named(unfinished, tmp_path, monkeypatch):
    checkpoint = tmp_path / "head.partial/checkpoint.safetensors"
    checkpoint.write_bytes(checkpoint.read_bytes()[:-9])
    command(*unfinished).assert_refused("checkpoint.safetensors is cut off", "delete it")
    checkpoint.unlink()
    with monkeypatch.context() as full:
        full.setattr(mx, "save_safetensors", Mock(side_effect=RuntimeError("Unable to write")))
        assert "checkpoint.safetensors (Unable to write); make room" in command(*unfinished).err
    assert command(*unfinished).status == 0 and record(tmp_path / "head")["updates"] == 3


def test_a_killed_run_keeps_its_answers(llama_folder, tmp_path):
    code = (
        "from mlx_mtp.training import workspace; workspace.SAVE_EVERY = 0.05;"
        "from mlx_mtp.cli import main; main()"
    )
    flags = ["train", "--model", llama_folder, "--out", tmp_path / "head", *SMALL]
    arguments = [sys.executable, "-c", code, *map(str, flags), "--tokens", str(10**9)]
    with subprocess.Popen(arguments, env=os.environ | {"PYTHONPATH": ":".join(sys.path)}) as child:
        try:
            while not (tmp_path / "head.partial" / "answers-000002.safetensors").exists():
                assert child.poll() is None
                time.sleep(0.02)
            command(*flags).assert_refused("another run is using", "wait")
        finally:
            child.send_signal(signal.SIGKILL)
    assert command(*flags, "--epochs", 0.1).status == 0
    assert record(tmp_path / "head")["tokens"] > 2 * 384


def test_a_run_keeps_to_its_minutes_and_says_what_they_buy(llama_folder, tmp_path, monkeypatch):
    """On a clock that only the work advances: loading, generating, scoring and updating."""
    clock = SimpleNamespace(now=0.0, monotonic=lambda: clock.now)

    def costs(owner, name, seconds):
        work = getattr(owner, name)

        def timed(*arguments, **keywords):
            clock.now += seconds
            return work(*arguments, **keywords)

        monkeypatch.setattr(owner, name, timed)

    for module in (training_run, phases, speedup):
        monkeypatch.setattr(module, "time", clock)
    costs(training_run, "load", 20)
    costs(Target, "states", 1)
    costs(Trainer, "candidates", 3)
    costs(speedup, "stream_generate", 10)
    result = train(
        llama_folder, tmp_path / "head", "--tokens", 10**9, "--epochs", 99, "--minutes", 3
    )
    assert 160 < clock.now <= 190  # a generation that has begun is heard from once
    assert record(tmp_path / "head")["tokens"] == 8 * 88
    for said in ("At 8 tokens/s", "about 700 tokens", "little for a new head", "No time was left"):
        assert said in result.err


def test_a_weak_head_says_so_and_is_continued(llama_folder, tmp_path, monkeypatch):
    out = tmp_path / "head"
    command("train", "--out", out, "--continue").assert_refused("no finished head", "--continue")
    advice = train(llama_folder, out, "--epochs", 0.01).err.splitlines()[-2:]
    assert "too weak" in advice[0] and "undertrained" in (out / "README.md").read_text()
    first = record(out)
    more = *SMALL, "--tokens", 3000, "--context", 96
    assert command(*shlex.split(advice[1])[1:], *more).status == 0
    second = record(out)
    assert second["earlier_runs"] == [first] and second["recipe"]["seed"] == 1
    assert second["held_out_acceptance"][0] > first["held_out_acceptance"][0]

    monkeypatch.setattr(Trainer, "acceptance", Mock(side_effect=[[0.5] * 3, [0.4] * 3]))
    assert "left as it was" in train(llama_folder, out, "--continue").err
    assert record(out) == second


def test_no_folder_is_overwritten_unasked(llama_folder, tmp_path):
    model, out = shutil.copytree(llama_folder, tmp_path / "model"), tmp_path / "head"
    result = command("train", "--model", model, "--out", model, "--overwrite")
    result.assert_refused("holds no trained head", "another name")
    train(model, out)
    (out / "notes.txt").write_text("mine")
    command("train", "--model", model, "--out", out).assert_refused("holds a head", "--overwrite")
    train(model, out, "--overwrite", "--head", out, "--seed", 5)
    assert record(out)["recipe"]["seed"] == 5 and (out / "notes.txt").read_text() == "mine"
    (tmp_path / "other.partial").mkdir()
    (tmp_path / "other.partial" / "mine").touch()
    result = command("train", "--model", model, "--out", tmp_path / "other")
    result.assert_refused("is in the way", "move it")
    assert (tmp_path / "other.partial" / "mine").exists()


@pytest.mark.parametrize(
    "flag", [("--minutes", 0), ("--epochs", "nan"), ("--batch-size", 1), ("--context", 10**6)]
)
def test_a_bad_number_is_refused(flag, tmp_path):
    command("train", "--out", tmp_path / "head", *flag).assert_refused(flag[0], "use a")
    assert not list(tmp_path.iterdir())


def test_a_trained_head_keeps_its_copy_rows_through_conversion(hub, llama_folder, tmp_path):
    train(llama_folder, tmp_path / "head")
    hub.repos["some/head"] = tmp_path / "head"
    command("convert", "--model", llama_folder, "--head", "some/head", "--mlx-path", tmp_path / "a")
    command("convert", "--model", llama_folder, "--mlx-path", tmp_path / "b")
    for name, copies in (("head", True), ("a", True), ("b", False)):
        tensors, facts = mx.load(str(tmp_path / name / "mtp.safetensors"), return_metadata=True)
        assert facts["mlx_mtp_head"] == "2"
        assert tensors.get("mtp.copy_rows", mx.array(0)).any() == copies


def test_a_run_that_began_without_copy_rows_ends_without(llama_folder, tmp_path, monkeypatch):
    """As did every run of the releases that wrote only version 1."""
    arguments = "train", "--model", llama_folder, "--out", tmp_path / "head", *SMALL
    with monkeypatch.context() as earlier:
        earlier.setattr(Head, "let_copy", lambda head: None)
        earlier.setattr(training_run, "write_folder", Mock(side_effect=KeyboardInterrupt))
        assert command(*arguments).status == 130
    train(llama_folder, tmp_path / "head", "--epochs", 4)
    assert "mtp.copy_rows" not in tiny.read_tensors(tmp_path / "head")
    assert record(tmp_path / "head")["updates"] == 6
