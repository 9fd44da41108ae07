"""`compare` and `bench`, with real engines. A Python engine takes seconds to start, so few do."""

import json
import os
import re
import shutil
import signal
import subprocess
import sys
from collections import Counter
from pathlib import Path
from types import SimpleNamespace

import gguf
import huggingface_hub
import mlx.core as mx
import mlx_lm
import nbformat
import numpy as np
import psutil
import pytest
import tiny
import tiny_gguf
from command import mlx_mtp
from nbclient import NotebookClient

from mlx_mtp import MTPError, load
from mlx_mtp.bench import compare, read_results
from mlx_mtp.bench.engines.llama_build import Build, find_build
from mlx_mtp.bench.engines.llama_settings import (
    Drafter,
    common_flags,
    drafters_of,
    request,
    settings,
)
from mlx_mtp.bench.engines.mlx_settings import find_baseline, serving
from mlx_mtp.bench.engines.server import Job, Server
from mlx_mtp.bench.prompts import PROMPTS, encode
from mlx_mtp.bench.results import report
from mlx_mtp.bench.results.row import UNFAIR
from mlx_mtp.bench.sweep import arms, budget, measure, plan, runner, subject
from mlx_mtp.bench.sweep.matrix import Matrix, chosen_prompts
from mlx_mtp.bench.sweep.matrix_file import EXAMPLE, read_matrix
from mlx_mtp.checkpoints import find_gguf, read_gguf
from mlx_mtp.presets import Preset

ROOT = Path(__file__).parents[2]
needs_llama_cpp = pytest.mark.skipif(not shutil.which("llama-server"), reason="no llama-server")
LLAMA_ONLY = {"engines": "llama.cpp", "tokens": 8, "threads": 1, "progress": False}
HEAD = [Drafter("draft-mtp")]
MATRIX = """Models-Preset: presets.ini
engines: llama.cpp
depths: [0]
prompts: [short, {"=mine": "Sphinx, of quartz"}]
tokens: 8
threads: 1
"""


@pytest.fixture(autouse=True)
def no_child_is_left(monkeypatch, tmp_path):
    monkeypatch.setattr("mlx_mtp.bench.engines.gguf_writer.cache_folder", lambda: tmp_path)
    monkeypatch.setenv("PYTHONPATH", str(ROOT), prepend=os.pathsep)
    before = set(psutil.Process().children())
    yield
    assert set(psutil.Process().children()) <= before


def greedy(folder, text, **loading):
    model, tokenizer = mlx_lm.load(str(folder), **loading)
    return [r.token for r in mlx_lm.stream_generate(model, tokenizer, encode(tokenizer, text), 8)]


@needs_llama_cpp
def test_every_engine_writes_the_same_tokens(llama_folder, tmp_path, monkeypatch):
    (ini := tmp_path / "a.ini").write_text("repeat-penalty = 3\npresence-penalty = 1\ntemp = 5")
    (tmp_path / "random.py").write_text("raise SystemExit('a file of the user')")
    monkeypatch.chdir(tmp_path)
    flags = "--models-preset", ini, "--temp", 0, "--prompts", " code-1, ", "-p", "Sphinx"
    flags += "--depths", 2, "--device", "cpu", "--drafter", "mtp"
    flags += "--tokens", 12, "--runs", 2, "--threads", 1, "--plot", tmp_path / "speed.svg"
    result = mlx_mtp("compare", "--model", llama_folder, "--out", tmp_path, *flags)
    assert result.status == 0, result.err
    rows = read_results(tmp_path / "results.csv")
    labels = {row.label for row in rows}
    assert {"mlx-lm", "mlx_mtp depth 2", "llama.cpp ngram-simple 3/6"} <= labels
    assert all(f"| {label} " in result.out for label in labels)
    assert "Verdict: mlx_mtp depth 2 decodes" in result.out and "little about a GPU" in result.out

    texts = {(row.prompt, *row.first_tokens) for row in rows}
    assert len(texts) == 2 and ("1. Sphinx", *greedy(llama_folder, "Sphinx")) not in texts
    turns = [(row.run, row.prompt) for row in rows]
    assert turns == sorted(turns, key=turns.index) and len(set(turns)) == 4
    for row in rows:
        assert row.peak_mb > row.weights_mb > 0 and row.tokens == 12
        assert row.engine != "mlx_mtp" or (len(row.acceptance) == 2 and row.verify_ms[-1][0] == 3)
        assert row.engine != "llama.cpp" or "--device none" in row.command
    assert (tmp_path / "report.html").read_text().count("<img") == 4
    parts = (tmp_path / "report.md").read_text().split("\n\n")
    command, heading, about, *_ = (part for part in parts if not part.startswith("- "))
    assert command.startswith("    mlx_mtp compare --model") and "--prompts ' code-1, '" in command
    assert rows[0].chip in heading and re.match(r"20\d\d-\d\d-\d\d; .*, \d+ GB\.", about)
    assert "mlx_mtp depth 2" in (tmp_path / "speed.svg").read_text()
    for name in ("results.csv", "report.md", "report.html"):
        text = (tmp_path / name).read_text()
        assert not any(str(path) in text for path in (tmp_path.parent, ROOT, Path(sys.prefix)))


@needs_llama_cpp
def test_every_engine_serves_several_clients_with_the_adapters_up_to_the_end_token(
    llama_folder, tmp_path
):
    (adapters := tmp_path / "adapters").mkdir()
    lora = {"rank": 2, "scale": 1.0, "dropout": 0.0, "keys": ["mlp.down_proj"]}
    config = {"num_layers": 1, "lora_parameters": lora}
    (adapters / "adapter_config.json").write_text(json.dumps(config))
    shapes = {"lora_a": (tiny.MLP_WIDTH, 2), "lora_b": (2, tiny.WIDTH)}
    tensors = {
        f"model.layers.1.mlp.down_proj.{name}": 0.3 * mx.random.normal(shape, key=mx.random.key(0))
        for name, shape in shapes.items()
    }
    mx.save_safetensors(str(adapters / "adapters.safetensors"), tensors)
    texts = PROMPTS["code"][1:]
    replies = [greedy(llama_folder, text, adapter_path=str(adapters)) for text in texts]
    end = next(
        token for at, token in enumerate(replies[0]) if at > 1 and token not in replies[0][:at]
    )
    replies = [reply[: reply.index(end) + 1] if end in reply else reply for reply in replies]
    assert replies[0] != greedy(llama_folder, texts[0])[: len(replies[0])] and len(replies[0]) < 8
    model = tiny.write_llama(tmp_path / "model", eos_token_id=[end, tiny.OTHER_END])
    # A server that took the publisher's sampling would write another text.
    published = {"temperature": 5.0, "repetition_penalty": 9.0}
    (model / "generation_config.json").write_text(json.dumps(published))
    options = {"adapter_path": adapters, "runs": 1, "threads": 1, "progress": False}
    rows = compare(model, prompts="code-2", depths=2, clients=3, tokens=8, **options)
    assert {row.engine for row in rows} == {"mlx-lm", "mlx_mtp", "llama.cpp"}
    expected = sum(map(len, replies)), replies[0]
    assert [(row.tokens, row.first_tokens) for row in rows] == [expected] * len(rows)
    assert all("--parallel 3" in row.command for row in rows if row.engine != "mlx-lm")
    assert "code, 3 clients" in str(rows) and "total tok/s" in str(rows)


@needs_llama_cpp
def test_one_gguf_gives_every_engine_the_same_weights_and_drafter(llama_folder, tmp_path):
    file = tiny_gguf.write(tmp_path / "tiny.gguf", *tiny_gguf.converted(llama_folder))
    options = {"prompts": "short", "tokens": 8, "runs": 1, "threads": 1, "progress": False}
    rows = compare(gguf=file, gguf_draft=file, depths=2, drafter="model", **options)
    labels = "mlx_mtp depth 2", "llama.cpp draft model depth 2", "mlx-lm"
    assert [row.label for row in rows] == [*labels, "mlx-lm draft model depth 2"]
    expected = greedy(llama_folder, PROMPTS["short"][0])
    assert all((row.model, row.first_tokens) == ("tiny", expected) for row in rows)
    assert all(row.accepted >= 3 for row in rows[:2]) and "drafted by tiny" in str(rows)


@needs_llama_cpp
def test_a_draft_model_is_written_for_llama_cpp_too(llama_folder):
    options = {"prompts": "short", "depths": 2, "runs": 1, **LLAMA_ONLY}
    (row,) = compare(llama_folder, draft_model=llama_folder, **options)
    assert row.setting == "draft model depth 2" and row.accepted >= 3 and "Q8_0" in row.command


@needs_llama_cpp
def test_the_written_gguf_is_the_model(llama_folder, tmp_path, monkeypatch):
    monkeypatch.setenv("LLAMA_API_KEY", "of the user's own server")
    monkeypatch.setenv("XDG_CONFIG_HOME", str(tmp_path))
    (tmp_path / "llama.cpp").mkdir()
    (tmp_path / "llama.cpp/config.ini").write_text("[*]\napi-key = of-the-same\n")
    options = {"prompts": "short", "depths": 0, "runs": 1, **LLAMA_ONLY}
    plain, sampled, in_graph = compare(llama_folder, temp=5.0, against_greedy=True, **options)
    assert plain.first_tokens == greedy(llama_folder, PROMPTS["short"][0]) != sampled.first_tokens
    assert "--backend-sampling" in in_graph.command and not in_graph.error

    small = tiny.convert(llama_folder, tmp_path / "small", bits=4, head=False)
    (row,) = compare(small, **options)
    assert row.weights == "Q4_0" and row.first_tokens[0] == greedy(small, PROMPTS["short"][0])[0]
    assert row.weights_mb == pytest.approx(plain.weights_mb * 4.5 / 32, abs=0.01)


@needs_llama_cpp
def test_a_sweep_survives_failures_and_resumes(llama_folder, tmp_path, monkeypatch):
    presets = "[fits]\nctk = q8_0\nctv = q8_0\n[tight]\nc = 64\n[broken]\nflash-attn = perhaps"
    (tmp_path / "presets.ini").write_text(presets)
    (matrix := tmp_path / "matrix.yml").write_text(MATRIX)
    command = "bench", matrix, "--model", llama_folder, "--out", tmp_path, "--runs"
    monkeypatch.setattr(report, "_figures", lambda group: "")
    measured, run = [], runner._measured

    def watched(pool, cell):
        measured.append(cell.row)
        if len(measured) == 7:
            raise KeyboardInterrupt
        return run(pool, cell)

    monkeypatch.setattr(runner, "_measured", watched)
    stopped = mlx_mtp(*command, 2)
    assert stopped.status == 130 and "these are 6 of 12 runs" in stopped.out
    assert "Interrupted: these are 6" in (tmp_path / "report.md").read_text()
    first = read_results(tmp_path / "results.csv")
    errors = {(row.preset, row.task): row.error for row in first if row.error}
    assert len(first) == 6 and len(errors) == 3 and "ctx-size" in errors["tight", "short"]
    assert "perhaps" in errors["broken", "=mine"]

    # With no memory to spare, it loads one engine at a time.
    monkeypatch.setattr(runner, "memory_budget", lambda: 0)
    result = mlx_mtp(*command, 2)
    assert "Resuming: 3 of 12" in result.err and "6 of 12 runs failed" in result.err
    rows = read_results(tmp_path / "results.csv")
    assert len(rows) == 12 and len(measured) == 7 + 9
    assert all(row in rows for row in first if not row.error)
    assert any("--cache-type-k q8_0" in row.command for row in rows)


def test_a_baseline_runs_the_code_of_its_own_checkout(tmp_path):
    (package := tmp_path / "mlx_mtp/cli").mkdir(parents=True)
    (package.parent / "__init__.py").touch()
    (package / "__init__.py").write_text("def main(): raise SystemExit('I am the other')")
    with pytest.raises(MTPError, match=r"baseline ended with status 1 \(I am the other"):
        Server(serving(find_baseline(tmp_path), {}, 1))


@pytest.fixture
def scripted_runs(monkeypatch):
    """Servers that only answer, on a clock that only they move. `seconds` is a token's time."""

    class Scripted:
        def __init__(self, engine):
            self.engine = engine
            self.child = SimpleNamespace(process=psutil.Process(), close=lambda: None)
            script.started.append(engine)
            script.now += script.load_seconds

        def run(self, job):
            script.jobs.append(job)
            tokens, seconds = script.reply(job), script.seconds(self.engine)
            script.now += seconds * len(tokens)
            timings = {"prompt_ms": 1000, "predicted_ms": 1000 * seconds * (len(tokens) - 1)}
            timings |= {"predicted_n": len(tokens), "tokens": tokens, "draft_n": script.drafted}
            return [{"timings": timings | {"prompt_n": len(ids)}} for ids in job.prompts]

    script = SimpleNamespace(jobs=[], started=[], now=1.0, load_seconds=0, drafted=1)
    script.reply, script.seconds = lambda job: [1] * job.max_tokens, lambda engine: 0.01
    monkeypatch.setattr(runner, "Server", Scripted)
    monkeypatch.setattr(runner, "memory_budget", lambda: 1e15)
    for module in (runner, budget, measure):
        monkeypatch.setattr(module, "monotonic", lambda: script.now)
    monkeypatch.setattr(measure, "_others_seconds", lambda pid: 0)
    monkeypatch.setattr(report, "_figures", lambda group: "")  # plots take most of a second
    return script


@pytest.fixture
def with_head(scripted_runs, monkeypatch, tmp_path):
    """A fair llama.cpp, and a GGUF on which it has MTP to try."""
    monkeypatch.setattr(arms, "find_build", lambda _: build())
    write_part(
        path := tmp_path / "a.gguf", "blk.0.ffn_up.weight blk.2.nextn.eh_proj.weight", tiny.WIDTH
    )
    return {"gguf": path, "progress": False}


OURS_ONLY = {"engines": "mlx_mtp", "depths": 0, "prompts": "short", "progress": False}


@pytest.mark.parametrize(
    "reply, error, speed",
    [([1, 1, tiny.END], "", 100), ([tiny.END], "ended at once", 0), ([tiny.END, 1], "wrote on", 0)],
)
def test_only_tokens_up_to_the_end_count(llama_folder, scripted_runs, reply, error, speed):
    scripted_runs.reply = lambda job: reply if len(scripted_runs.jobs) == 2 else [1, 1]
    first, _ = compare(llama_folder, runs=2, **OURS_ONLY)
    assert error in first.error and first.decode_tps == speed


def test_clients_get_different_prompts_and_their_speed_includes_the_prefill(
    llama_folder, scripted_runs
):
    (row,) = compare(llama_folder, clients=4, tokens=5, runs=1, **OURS_ONLY)
    assert len(set(map(tuple, scripted_runs.jobs[-1].prompts))) == 4
    assert (row.tokens, row.decode_tps, row.clients) == (20, 400, 4)


def test_a_loaded_model_is_measured_as_it_was_loaded(llama_folder, qwen_folder, scripted_runs):
    model, _ = load(llama_folder, draft_model=qwen_folder)
    compare(model, **OURS_ONLY | {"depths": 2})
    command = " ".join(scripted_runs.started[0].command)
    assert f"--model {llama_folder} " in command and f"--draft-model {qwen_folder} " in command
    model.set_dtype(mx.float16)
    with pytest.raises(MTPError, match="no longer as its files describe"):
        compare(model)


def test_ctrl_c_keeps_the_finished_runs(llama_folder, scripted_runs):
    def reply(job):
        if len(scripted_runs.jobs) > 3:  # the first is the warm-up
            raise KeyboardInterrupt
        return [1, 1]

    scripted_runs.reply = reply
    rows = compare(llama_folder, runs=5, **OURS_ONLY)
    assert rows.interrupted and [row.run for row in rows] == [1, 2]
    with pytest.raises(KeyboardInterrupt):  # with nothing to keep
        compare(llama_folder, **OURS_ONLY)


@pytest.mark.parametrize("changed", ["head", "draft model", "side file", "config", "environment"])
def test_a_rerun_measures_what_has_changed(
    llama_folder, tmp_path, scripted_runs, monkeypatch, changed
):
    model = shutil.copytree(llama_folder, tmp_path / "model")
    head = shutil.copy(model / "mtp.safetensors", tmp_path / "head.safetensors")
    (matrix := tmp_path / "matrix.yml").write_text("engines: mlx_mtp\ndepths: 2\nprompts: short")
    draft = shutil.copytree(llama_folder, tmp_path / "draft")
    named = {"head": ["--head", head], "draft model": ["--draft-model", draft]}.get(changed, [])

    def runs_made():
        scripted_runs.jobs.clear()
        assert mlx_mtp("bench", matrix, "--model", model, "--out", tmp_path, *named).status == 0
        return len(scripted_runs.jobs[1:])

    listed = mlx_mtp("bench", matrix, "--model", model, "--out", tmp_path, "--dry-run").out
    assert "| mlx_mtp depth 2 | 3    | short-1 |" in listed and not scripted_runs.jobs
    assert (runs_made(), runs_made()) == (3, 0)
    if changed == "config":
        tiny.write_llama(model, rope_theta=500.0)
    elif changed == "draft model":
        tiny.write_llama(draft, seed=1)
    elif changed == "environment":
        monkeypatch.setenv("MLX_MAX_OPS_PER_BUFFER", "7")
    else:
        retrained = tiny.write_llama(tmp_path / "other", seed=1) / "mtp.safetensors"
        shutil.copy(retrained, head if named else model)
    assert runs_made() == 3


def test_runs_past_the_end_token_are_kept_apart(llama_folder, tmp_path, scripted_runs):
    stored = (ROOT / "tests/stored/fa1b3ce/results.csv").read_bytes()
    (path := tmp_path / "results.csv").write_bytes(stored)
    before = read_results(path)
    new = compare(llama_folder, out=tmp_path, **OURS_ONLY)
    both = read_results(path)
    assert both[: len(before)] == before and len(both) == len(before) + len(new)
    assert str(both).count("Verdict") == 2 and str(both).count("past the model's end token") == 1
    assert both.by_chip().count("past the end token") == 1


def test_mtp_without_drafts_is_a_failure(llama_folder, scripted_runs, with_head):
    scripted_runs.drafted = 0
    rows = compare(llama_folder, engines="llama.cpp", depths="0,2", runs=1, **with_head)
    assert {(row.setting, "made no drafts" in row.error) for row in rows} == {
        ("plain", False),
        ("MTP depth 2", True),
    }


@pytest.mark.parametrize(
    "gigabytes, load_seconds, tokens_a_second, fit, limit",
    [(0.27, 3, 80, True, 45), (16, 8, 15, True, 170), (16, 8, 15, False, 170)],
)
def test_a_first_answer_comes_in_time_and_says_what_it_left_out(
    llama_folder,
    scripted_runs,
    with_head,
    monkeypatch,
    gigabytes,
    load_seconds,
    tokens_a_second,
    fit,
    limit,
):
    monkeypatch.setattr(subject, "_loaded_bytes", lambda path: int(gigabytes * 1e9))
    monkeypatch.setattr(runner, "memory_budget", lambda: 1e15 * fit)
    scripted_runs.load_seconds = load_seconds
    scripted_runs.seconds = lambda engine: 1 / tokens_a_second
    rows = compare(llama_folder, **with_head)
    assert scripted_runs.now < limit + load_seconds
    assert len({row.task for row in rows if row.label == "llama.cpp MTP depth 3"}) == 3
    tried = {row.label for row in rows}
    assert {"mlx-lm", "mlx_mtp auto", "llama.cpp plain", "llama.cpp MTP depth 3"} <= tried
    assert ("llama.cpp MTP depth 4" in tried) != ("MTP depth 4;" in "".join(rows.notes))
    assert f"{135 - len(rows)} of 135 runs were left out" in str(rows)


@pytest.mark.parametrize(
    "flags, slow_setting, slow_engine",
    [({}, 1, 1), ({"prompts": "code"}, 4, 4), ({"runs": 2}, 1, 6), ({"thorough": True}, 9, 9)],
)
def test_what_has_clearly_lost_is_timed_no_further(
    llama_folder, scripted_runs, with_head, flags, slow_setting, slow_engine
):
    def seconds(engine):
        return 0.004 if engine.name == "mlx-lm" or "n-max 4" in " ".join(engine.command) else 0.001

    scripted_runs.seconds = seconds
    made = Counter(row.label for row in compare(llama_folder, **with_head, **flags))
    assert (made.pop("llama.cpp MTP depth 4"), made.pop("mlx-lm")) == (slow_setting, slow_engine)
    del made["llama.cpp MTP depth 4, no flash attention"]
    assert min(made.values()) >= 6


@pytest.mark.parametrize("runs", [None, 1])
def test_an_unfair_build_is_timed_only_on_request(llama_folder, with_head, monkeypatch, runs):
    monkeypatch.setattr(arms, "find_build", lambda _: build(9222, "CPU : SSE3 = 1 |", ""))
    rows = compare(llama_folder, runs=runs, **with_head)
    assert any(row.engine == "llama.cpp" for row in rows) == bool(runs)
    assert ("llama.cpp was not run" in str(rows)) != bool(runs)


def test_restarts_show_the_worst_process_against_a_baseline(llama_folder, scripted_runs):
    def seconds(engine):
        starts = scripted_runs.started.count(engine)
        return 0.02 if engine.name == "mlx_mtp" and starts == 2 else 0.01

    scripted_runs.seconds = seconds
    rows = compare(llama_folder, baseline=ROOT, restart=True, runs=3, **OURS_ONLY)
    assert Counter(engine.name for engine in scripted_runs.started) == {"mlx_mtp": 3, "baseline": 3}
    assert re.search(r"\| depth 0 +\| 0.79x \(3 pairs\) \| 0.50x ", str(rows))


def test_a_busy_machine_is_said_and_makes_no_engine_lose(llama_folder, scripted_runs, monkeypatch):
    scripted_runs.seconds = lambda engine: 0.1 if engine.name == "mlx-lm" else 0.01
    options = OURS_ONLY | {"engines": "mlx-lm,mlx_mtp"}
    quiet = compare(llama_folder, **options)
    assert "busy" not in str(quiet) and len(quiet) == 4
    monkeypatch.setattr(measure, "_others_seconds", lambda pid: 1000 * scripted_runs.now)
    assert "busy with other work in 6 of 6 runs" in str(compare(llama_folder, **options))


def test_prompts_are_padded_and_every_engine_is_sent_the_same_ids(
    llama_folder, scripted_runs, with_head
):
    rows = compare(llama_folder, prompts="short", prompt_tokens=500, runs=1, **with_head)
    job = scripted_runs.jobs[-1]
    bodies = [engine.bodies(job)[0] for engine in scripted_runs.started]
    assert all((body.get("prompts") or [body["prompt"]]) == job.prompts for body in bodies)
    assert all(abs(row.prompt_tokens - 500) < 3 for row in rows)


def test_the_notebook_runs(llama_folder, monkeypatch, tmp_path):
    notebook = nbformat.read(ROOT / "docs/tour.ipynb", 4)
    at = next(i for i, c in enumerate(notebook.cells) if "parameters" in c.metadata.get("tags", []))
    small = f"MODEL, TOKENS, DEPTHS, RUNS = {str(llama_folder)!r}, 12, [0, 2], 1"
    lighter = "import sys; sys.modules['torch'] = None"  # spares seconds of imports
    notebook.cells.insert(at + 1, nbformat.v4.new_code_cell(f"{small}\n{lighter}"))
    monkeypatch.setenv("PATH", str(Path(sys.executable).parent))  # and so no llama-server
    monkeypatch.setenv("IPYTHONDIR", str(tmp_path))
    NotebookClient(notebook).execute()
    shown = "".join(str(out.get("data")) for c in notebook.cells for out in c.get("outputs", []))
    for part in ("<mark>", "<th>Drafts", "<td>mlx_mtp depth 2", "<svg", "brew install llama.cpp"):
        assert part in shown, part


def test_a_child_dies_with_a_parent_that_is_killed():
    script = """from mlx_mtp.bench.engines.child import Child
child = Child(["/bin/sleep", "60"], {})
print(child.process.pid, flush=True)
input()"""
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
    with subprocess.Popen([sys.executable, "-c", script], **pipes) as parent:
        child = psutil.Process(int(parent.stdout.readline()))
        parent.send_signal(signal.SIGKILL)
    _, alive = psutil.wait_procs([child], 3)
    assert not alive or child.status() == psutil.STATUS_ZOMBIE


def build(number=11500, features="CPU : AVX2 = 1 |", devices="MTL0: Apple M4", usage="draft-mtp"):
    return Build(Path("/bin/sh"), usage, number, "abc", features, devices)


@pytest.mark.parametrize(
    "device, changes, warning",
    [
        ("cpu", {"number": 9222}, None),
        ("metal", {}, None),
        ("cpu", {"features": "CPU : SSE3 = 1 | AVX = 0 |"}, "no wide vector"),
        ("metal", {"devices": "BLAS: Accelerate"}, "does not use Metal"),
        ("cuda", {"devices": ""}, "does not use the GPU"),
        ("metal", {"number": 11404}, "is older than b11476"),
        ("metal", {"number": None}, "no build number"),
    ],
)
def test_a_handicapped_build_is_named(device, changes, warning):
    notes = build(**changes).handicaps(device)
    assert [warning in note for note in notes] == [True] * bool(warning)
    assert any(note.endswith(UNFAIR) for note in notes) == (
        warning not in (None, "no build number")
    )


def test_a_head_gets_mtp_at_each_depth():
    found = settings(build(), HEAD, Preset(), [0, 6, "auto"])
    depths = (1, 2, 3, 4, 6, "3, n-grams")
    assert list(found)[::2] == ["plain", *(f"MTP depth {depth}" for depth in depths)]
    assert found["MTP depth 6, no flash attention"] == [
        *found["MTP depth 6"],
        "--flash-attn",
        "off",
    ]
    assert found["MTP depth 3, n-grams"][1] == "ngram-simple,draft-mtp"
    assert found["MTP depth 6"][1::2] == ["draft-mtp", "6", "0"]


@pytest.mark.parametrize("number, usage", [(9000, "--port draft-mtp"), (1, "--port --draft-max")])
def test_an_old_build_is_refused(tmp_path, number, usage):
    (server := tmp_path / "llama-server").write_text(
        f"#!/bin/sh\necho 'version: {number} (abc) {usage}'"
    )
    server.chmod(0o755)
    with pytest.raises(MTPError, match=r"older than llama\.cpp b9222; update"):
        find_build(tmp_path)


def test_llama_cpp_may_sample_its_drafts_and_keeps_no_checkpoints():
    new = build(usage="draft-mtp --spec-draft-sampling")
    assert list(settings(new, HEAD, Preset(), [2])) == ["MTP depth 2"]
    found = settings(new, HEAD, Preset(options={"temp": 1.0}), [2])
    assert [flags[-1] for flags in found.values()] == ["0", "probabilistic", "--backend-sampling"]
    assert "--ctx-checkpoints 0" in " ".join(common_flags(Preset(), 64, None, 1))


@pytest.mark.parametrize(
    "architecture, tensors, kind",
    [
        ("llama", "blk.0.attn_q.weight", "draft-simple"),
        ("qwen35", "blk.0.attn_q.weight blk.2.nextn.eh_proj.weight", "draft-simple"),
        ("qwen35", "blk.2.nextn.eh_proj.weight", "draft-mtp"),
        ("gemma4-assistant", "blk.0.attn_q.weight", "draft-mtp"),
        ("dflash", "blk.0.attn_q.weight", "draft-dflash"),
    ],
)
def test_a_drafter_is_known_by_its_file(tmp_path, architecture, tensors, kind):
    write_part(model := tmp_path / "model.gguf", "output.weight")
    write_part(draft := tmp_path / "draft.gguf", tensors, architecture=architecture)
    drafters = drafters_of(read_gguf(model), read_gguf(draft), Preset())
    (flags,) = settings(build(usage=kind), drafters, Preset(), [2]).values()
    assert (flags[1], *flags[-2:]) == (kind, "--model-draft", str(draft))
    with pytest.raises(MTPError, match=f"{kind}.; update"):
        settings(build(usage=""), drafters, Preset(), [2])


def test_what_holds_llama_cpp_back_is_said(llama_folder, tmp_path, monkeypatch):
    monkeypatch.setattr(arms, "find_build", lambda _: build())
    monkeypatch.delenv("MLX_MTP_THREADS", raising=False)
    monkeypatch.setattr(plan.device, "current", lambda: "cpu")
    monkeypatch.setattr(plan.machine, "cores", lambda: 8)
    monkeypatch.setattr(psutil, "cpu_count", lambda logical: 8 if logical else 4)

    def planned(tensor, width=tiny.WIDTH):
        write_part(path := tmp_path / f"{tensor}-{width}.gguf", tensor, width)
        preset = Preset(gguf=str(path), values={"mlock": "1", "temp": 0, "flash-attn": "on"})
        return plan.plan(Matrix(str(llama_folder), chosen_prompts("short"), [preset]))[-1].row

    row = planned("token_embd.weight")
    assert "GGUF has no MTP head" in str(row.notes) and "the preset's mlock." in str(row.notes)
    assert row.threads == 4
    assert "no MTP head" not in str(planned("blk.2.nextn.eh_proj.weight").notes)
    with pytest.raises(MTPError, match=r"widths are 128 and 64.*--model"):
        planned("token_embd.weight", 128)


def test_the_call_takes_a_device_as_the_command_does(llama_folder):
    with pytest.raises(MTPError, match="device is 'tpu'"):
        compare(llama_folder, device="tpu")


def test_a_matrix_without_a_model_runs_its_gguf(tmp_path):
    (path := tmp_path / "matrix.yml").write_text("gguf: some/repo:Q8_0")
    assert read_matrix(path, "default", {}).model == "some/repo:Q8_0"
    assert read_matrix(path, "default", {"model": "mine"}).model == "mine"


def test_a_key_left_blank_is_not_set(tmp_path):
    (path := tmp_path / "matrix.yml").write_text("model:\ngguf: null\nthreads: ~\nruns: 2")
    matrix = read_matrix(path, "default", {})
    assert (matrix.model, matrix.gguf, matrix.threads, matrix.runs) == ("default", None, None, 2)


def test_llama_cpp_is_left_none_of_its_own_sampling_defaults():
    body = request(Job([[1]], 9, [], {"temp": 0.6, "presence_penalty": 1.5, "seed": 0}), [1])
    assert (body["top_k"], body["top_p"], body["min_p"], body["repeat_last_n"]) == (0, 1, 0, 20)


def test_a_gguf_is_named_as_it_was_quantised(tmp_path):
    write_part(path := tmp_path / "a.gguf", "output.weight", file_type=15)
    assert (read_gguf(path).file_type, read_gguf(path).kind) == ("Q4_K_M", "F16")


def write_part(path, tensors, width=32, architecture="llama", file_type=1):
    writer = gguf.GGUFWriter(path, architecture)
    writer.add_file_type(file_type)
    writer.add_embedding_length(width)
    for tensor in tensors.split():
        writer.add_tensor(tensor, np.zeros((2, width), np.float16))
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()


def test_a_split_gguf_is_fetched_whole_and_its_head_is_seen(hub, tmp_path, monkeypatch):
    write_part(tmp_path / "m-Q4_K_M-00001-of-00002.gguf", "blk.0.attn_q.weight")
    write_part(tmp_path / "m-Q4_K_M-00002-of-00002.gguf", "blk.2.nextn.eh_proj.weight")
    write_part(tmp_path / "m-Q8_0.gguf", "output.weight")
    for other in ("mmproj-", "dflash-m-", "eagle3-m-", "dspark-m-", "._m-"):
        write_part(tmp_path / f"{other}Q8_0.gguf", "output.weight")
    hub.repos["some/gguf"] = tmp_path
    split, other = read_gguf(find_gguf("some/gguf")), read_gguf(find_gguf("some/gguf:q8_0"))
    assert (split.nbytes, split.has_head, split.kind) == (256, True, "F16")
    assert (other.path.name, other.has_head) == ("m-Q8_0.gguf", False)
    monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_OFFLINE", True)
    assert (find_gguf("some/gguf"), find_gguf("some/gguf:Q8_0")) == (split.path, other.path)
    with pytest.raises(MTPError, match=r"no single Q2_K GGUF.*m-Q8_0\.gguf"):
        find_gguf("some/gguf:Q2_K")
    (cut := tmp_path / "cut.gguf").write_bytes(other.path.read_bytes()[:-9])
    with pytest.raises(MTPError, match="cut off"):
        read_gguf(cut)


def test_the_example_has_four_presets_and_every_task():
    matrix = read_matrix(EXAMPLE, "model", {})
    coder, wide, _, instruct = matrix.presets
    assert wide.options == coder.options | {"kv_bits": 8, "quantized_kv_start": 0}
    assert wide.context_size == 2 * coder.context_size
    assert instruct.template_kwargs == {"enable_thinking": False}
    assert {prompt.task for prompt in matrix.prompts} == set(PROMPTS)


@pytest.mark.parametrize(
    "text, cause, cure",
    [
        ("depths: [0, 99]", "depth is 99", "0 to 31"),
        ("depht: 1", "unknown key 'depht'", "depths"),
        ("runs: 0", "runs is 0", "from 1"),
        ("runs: 1\nRuns: 2", "key 'runs' twice", "keep one"),
        ("runs: [1]", "several values", "one"),
        ("engines: [vllm]", "no engine 'vllm'", "llama.cpp"),
        ("prompts: code-9", "no prompt 'code-9'", "code"),
        ("presets: [a]", "no file", "models-preset"),
        ("version: 2", "version", "update"),
        ("a: 1\n\tb: 2", "line 2 is not YAML", "comparing.md"),
        ("- " * 999, "is not YAML", "comparing.md"),
        ("", "not a matrix", "depths"),
    ],
    ids=lambda value: value[:12],
)
def test_a_bad_matrix_is_refused(tmp_path, text, cause, cure):
    (path := tmp_path / "matrix.yml").write_text(text)
    mlx_mtp("bench", path, "--out", tmp_path / "out").assert_refused(cause, cure)
    assert not (tmp_path / "out").exists()


@pytest.mark.parametrize(
    "flags, cause, cure",
    [
        (["--top-p", "2"], "--top-p is 2.0", "0 to 1"),
        (["--against-greedy"], "greedy already", "--temp"),
        (["--llama-server", "/bin/echo"], "does not answer as llama-server", "brew install"),
        (["--llama-server", "nowhere"], "not a program", "path"),
        (["--baseline", "nowhere"], "holds no mlx_mtp", "checkout"),
        (["--plot", "a.gif"], "a.gif", ".svg"),
        (["--prompt", " "], "no text", "give"),
    ],
)
def test_bad_flags_are_refused_before_any_run(llama_folder, tmp_path, flags, cause, cure):
    result = mlx_mtp("compare", "--model", llama_folder, "--out", tmp_path, *flags)
    result.assert_refused(cause, cure)
