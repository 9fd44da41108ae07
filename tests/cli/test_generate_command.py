"""`mlx_mtp generate`, given good input."""

import json
import re
import sys
from unittest.mock import patch

import mlx.core as mx
import mlx_lm
import pytest
import tiny
from command import mlx_mtp
from mlx.utils import tree_flatten
from mlx_lm.cache_prompt import main as mlx_lm_cache_prompt
from mlx_lm.generate import main as mlx_lm_generate
from scripted import run

from mlx_mtp import MTPError, load

PROMPT = bytes(tiny.PROMPT).decode()


@pytest.fixture
def generate(llama_folder):
    def command(*flags, **streams):
        raw = "--prompt", PROMPT, "--ignore-chat-template", "--depth", 3, "--drafter", "mtp"
        result = mlx_mtp("generate", "--model", llama_folder, "-m", 30, *raw, *flags, **streams)
        assert result.status == 0, result.err
        return result

    return command


def test_text_goes_to_stdout_and_statistics_to_stderr(generate, llama):
    result = generate()
    assert result.out == run(llama, 30).text + "\n"
    for fact in ("Generation: 30 tokens", "tokens/s", "by position", "Peak memory"):
        assert fact in result.err
    assert generate("--verbose", "F")[1:] == (result.out, "")


def test_json_and_trace(generate, llama, tmp_path):
    expected = run(llama, 30)
    result = json.loads(generate("--json", "--trace", tmp_path / "trace").out)
    assert (result["text"], result["tokens"]) == (expected.text, expected.tokens)
    assert (result["finish_reason"], result["prompt_tokens"]) == ("length", len(tiny.PROMPT))
    assert result["backend"] == expected.stats.backend
    assert min(result["prompt_tps"], result["generation_tps"], result["peak_memory"]) > 0

    cycles = [json.loads(line) for line in (tmp_path / "trace").read_text().splitlines()]
    assert len(cycles) == result["cycles"]
    assert 0 < sum(cycle["accepted"] for cycle in cycles) == result["accepted"]
    assert sum(len(cycle["drafts"]) for cycle in cycles) == result["drafted"] > result["accepted"]
    position = 1
    for cycle in cycles:
        kept = cycle["accepted"]
        assert cycle["position"] == position and cycle["ms"] > 0
        assert cycle["drafts"][:kept] == result["tokens"][position : position + kept]
        assert cycle["drafts"][kept : kept + 1] != [result["tokens"][position + kept]]
        position += kept + 1
    assert position == 30


def test_show_drafts_colours_the_accepted_ones(generate, llama):
    expected, shown = run(llama, 30), generate("--show-drafts").out
    coloured = re.findall("\x1b\\[32m(.*?)\x1b\\[0m", shown)
    assert coloured == [r.text for r in expected.responses if r.from_draft] != []
    assert re.sub("\x1b\\[\\d+m", "", shown) == expected.text + "\n"


@pytest.mark.parametrize(
    "flags, options",
    [
        ("--num-draft-tokens 1", {"depth": 1}),
        ("--spec-draft-n-max 5", {"depth": 5}),
        (
            "--temp 2 --top-k 4 --top-p 0.9 --seed 3",
            {"temp": 2, "top_k": 4, "top_p": 0.9, "seed": 3},
        ),
        ("--temp 2 --min-p 0.2 --seed 0", {"temp": 2, "min_p": 0.2, "seed": 0}),
        ("--repetition-penalty 2", {"repetition_penalty": 2}),
        ('--logit-bias {"65":12}', {"logit_bias": {65: 12}}),
        ("--stop never --stop x", {"stop": "x"}),
    ],
)
def test_flags_mean_what_the_keywords_mean(generate, llama, flags, options):
    result, expected = json.loads(generate("--json", *flags.split()).out), run(llama, 30, **options)
    assert (result["tokens"], result["drafted"]) == (expected.tokens, expected.stats.drafted)


def test_dtype_gives_the_text_of_mlx_lm_in_that_type(generate, llama_folder):
    model, tokenizer = load(llama_folder, dtype=mx.float16)
    assert {
        x.dtype for _, x in tree_flatten([model, model.mtp.head]) if isinstance(x, mx.array)
    } == {mx.float16}
    stock = mlx_lm.load(str(llama_folder))
    stock[0].set_dtype(mx.float16)
    expected = [r.token for r in mlx_lm.stream_generate(*stock, tiny.PROMPT, 8)]
    assert run((model, tokenizer), 8).tokens == expected
    with patch("mlx_mtp.loading.load.cast_model") as cast:
        generate("--dtype", "Float16")
    assert cast.call_args.args[1] == mx.float16
    with pytest.raises(MTPError, match="dtype is 'half'; use one of float16"):
        load(llama_folder, dtype="half")


def test_stock_kernels(generate):
    assert json.loads(generate("--json", "--kernels", "stock").out)["backend"] == "stock"


@pytest.mark.parametrize(
    "flags",
    [
        [],
        ["--system-prompt", "Be brief.", "-p", "one\ntwo\tthree"],
        ["--prefill-response", "Well"],
        ["--chat-template-config", '{"opening": "So"}', "--use-default-chat-template"],
        ["--extra-eos-token", "<|start|>", "T", "120", "--ignore-chat-template", "-p", PROMPT],
        ["--kv-bits", "4", "--kv-group-size", "32", "--quantized-kv-start", "0"],
        ["--prefill-step-size", "3", "--temp", "1", "--top-k", "1"],
    ],
    ids=lambda flags: "".join(flags[:1]),
)
def test_mlx_lms_flags_give_mlx_lms_text(llama_folder, flags, monkeypatch, capsys):
    flags = ["--model", str(llama_folder), "-m", "20", "--verbose", "False", *flags]
    monkeypatch.setattr(sys, "argv", ["mlx_lm.generate", *flags])
    mlx_lm_generate()
    result = mlx_mtp("generate", *flags, "--depth", 3)
    assert result[:2] == (0, capsys.readouterr().out)
    assert all("has no effect" in line for line in result.err.splitlines())


def test_a_prompt_cache_file_from_mlx_lm(folder, tmp_path, monkeypatch, capsys):
    file = str(tmp_path / "cache.safetensors")
    flags = ["--prompt-cache-file", file, "--prompt", PROMPT]
    monkeypatch.setattr(sys, "argv", ["mlx_lm.cache_prompt", "--model", str(folder), *flags])
    mlx_lm_cache_prompt()
    capsys.readouterr()
    flags += ["-m", "20", "--verbose", "False"]
    monkeypatch.setattr(sys, "argv", ["mlx_lm.generate", *flags])
    mlx_lm_generate()
    assert mlx_mtp("generate", *flags, "--depth", 3) == (0, capsys.readouterr().out, "")
    other = mlx_mtp("generate", *flags, "--model", tmp_path)
    other.assert_refused("belongs to", "leave out --model")


@pytest.mark.parametrize("saved", ["naïve\nfox", "\ufeffnaïve\nfox", "naïve\r\nfox"])
def test_a_prompt_on_standard_input(generate, llama, saved):
    result = json.loads(generate("--json", "-p", "-", stdin=saved.encode()).out)
    assert (result["prompt_tokens"], result["tokens"]) == (10, run(llama, 30, "naïve\nfox").tokens)


def test_a_model_with_no_head_generates_and_says_why(tmp_path):
    folder = tiny.write_llama(tmp_path, head=False)
    result = mlx_mtp("generate", "--model", folder, "-p", PROMPT, "--ignore-chat-template")
    expected = mlx_lm.generate(*mlx_lm.load(str(folder)), PROMPT, max_tokens=100)
    assert result[:2] == (0, expected + "\n")
    assert "MTP is off: the checkpoint has no MTP head; run 'mlx_mtp train', or name" in result.err
    assert result.err.count("MTP is off") == 1
