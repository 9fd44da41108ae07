"""What release fa1b3ce promised: the names in its manual, the files that it stored, and a text.

The files in stored/fa1b3ce were written by that release, for the tiny Llama of the fixtures.
"""

import importlib
import inspect
import json
import shutil
from pathlib import Path

import mlx.core as mx
import pytest
from command import mlx_mtp as command
from scripted import run

import mlx_mtp
from mlx_mtp.bench import read_results
from mlx_mtp.bench.sweep.matrix_file import read_matrix

STORED = Path(__file__).parent / "stored/fa1b3ce"
TINY_TEXT = "MTk.xuEnWI@uEnWI@uE?@uEn"

# Each function or class of the manual, with the keywords that the manual gives it.
NAMES = {
    "mlx_mtp.load": "tokenizer_config model_config adapter_path lazy return_config revision "
    "head kernels device shard",
    "mlx_mtp.generate": "model tokenizer prompt verbose",
    "mlx_mtp.stream_generate": "model tokenizer prompt max_tokens stream",
    "mlx_mtp.PrefixCache": "max_bytes",
    "mlx_mtp.bench.compare": "gguf engines depths prompts runs tokens head out progress",
    "mlx_mtp.bench.read_results": "",
    "mlx_mtp.presets.read_presets": "path",
    "mlx_mtp.presets.choose_preset": "path name",
    "mlx_mtp.presets.Preset": "name options template_kwargs context_size gguf values",
}


@pytest.mark.parametrize("name", NAMES)
def test_the_documented_names_take_their_keywords(name):
    module, _, attribute = name.rpartition(".")
    parameters = inspect.signature(getattr(importlib.import_module(module), attribute)).parameters
    assert set(NAMES[name].split()) <= parameters.keys()


def test_the_documented_keywords_and_fields_of_a_generation(llama):
    cache, progress = mlx_mtp.PrefixCache(max_bytes=2**20), []
    keywords = {"stop": ["@uE?"], "seed": 1, "keep_leading_space": True, "prefill_step_size": 16}
    keywords |= {"prefix_cache": cache, "prefix_marks": [20], "num_draft_tokens": 3}
    run(llama, 24, **keywords)
    ours = run(llama, 24, prompt_progress_callback=lambda *at: progress.append(at), **keywords)
    last, stats = ours.last, ours.stats
    assert (ours.text, last.finish_reason) == (TINY_TEXT.partition("@uE?")[0], "stop")
    assert last.cached_tokens == last.prompt_tokens - 1 and progress[-1] == (36, 36)
    assert stats.backend in ("cpu", "metal", "cuda", "stock") and stats.mtp_off is None
    assert stats.cycles == len(stats.trace) == sum(stats.depths.values())
    assert stats.accepted == sum(kept for kept, _ in stats.kept_by_position) < stats.drafted
    assert 0 < stats.acceptance[0] <= 1 and "<table>" in last._repr_html_()
    cycle = stats.trace[0]
    assert (cycle.position, cycle.drafter, len(cycle.drafts)) == (1, "mtp", 3)
    assert cycle.accepted <= 3 and cycle.ms > 0 and cache.nbytes > 0
    cache.shrink(0)
    assert cache.nbytes == 0 and issubclass(mlx_mtp.MTPError, ValueError)


@pytest.mark.parametrize(
    ("head", "drafts"),
    [
        ("head-1.safetensors", [[40, 111, 54], [107, 46, 120], [69, 63, 64]]),
        ("head-2", [[40, 76, 107], [83, 70, 100], [120, 105, 52]]),
    ],
)
def test_its_heads_draft_what_they_drafted(head, drafts, llama_folder):
    ours = run(mlx_mtp.load(llama_folder, head=STORED / head), 24)
    assert (ours.text, ours.drafts[:3]) == (TINY_TEXT, drafts)


def test_its_results_open_whole():
    rows = {row.setting: row for row in read_results(STORED / "results.csv")}
    assert {name: row.decode_tps for name, row in rows.items()} == {
        "depth 0": 2307.56,
        "depth 2": 1517.21,
    }
    assert (rows["depth 2"].drafted, rows["depth 2"].accepted) == (5, 3)


def test_its_matrix_file_opens_whole():
    matrix = read_matrix(STORED / "matrix.yml", "some/model", {})
    assert (matrix.runs, matrix.tokens, len(matrix.presets)) == (3, 256, 4)


def test_its_unfinished_training_run_goes_on_over_its_trained_head(
    llama_folder, tmp_path, monkeypatch
):
    monkeypatch.chdir(tmp_path)
    shutil.copytree(llama_folder, "model")
    shutil.copytree(STORED / "head-2", "head")
    shutil.copytree(STORED / "run.partial", "head.partial")
    flags = "--context 48 --batch-size 8 --tokens 384 --epochs 0.1 --overwrite"
    result = command("train", "--model", "model", "--out", "head", *flags.split())
    assert result.status == 0, result.err
    assert json.loads(Path("head/training.json").read_text())["prompts"] > 8  # the stored run's


def test_the_default_models_greedy_text():
    model, tokenizer = mlx_mtp.load("HuggingFaceTB/SmolLM2-135M-Instruct")
    model.set_dtype(mx.float32)
    prompt = "<|im_start|>user\nExplain what a list is.<|im_end|>\n<|im_start|>assistant\n"
    assert mlx_mtp.generate(model, tokenizer, prompt, max_tokens=24) == (
        "A list is a data structure that consists of a sequence of items, typically of the same "
        "type, enclosed in brackets or"
    )
