"""A llama-server command line, given to `serve`."""

import shlex

import pytest
import tiny_gguf
from command import mlx_mtp

from mlx_mtp import server


@pytest.fixture
def served(monkeypatch):
    """Runs `serve` until it would take requests. Gives its result, its engine and its presets."""
    started = []

    def serve(_, pool, *others):
        planner = pool.models[0].loaded.planner
        started.extend((planner.engine, planner.presets))

    monkeypatch.setattr(server, "serve", serve)
    return lambda line: (mlx_mtp("serve", "--port", 0, *shlex.split(line)), *started)


def test_it_can_be_pasted(served, qwen_folder, tmp_path):
    path = tiny_gguf.write(tmp_path / "q.gguf", *tiny_gguf.converted(qwen_folder))
    result, engine, presets = served(
        f"-m {path} -c 512 -ngl 99 --jinja -fa on -ctk q8_0 --cache-type-v=q8_0 -n -1 -a qwen "
        "--spec-type draft-mtp --spec-draft-n-max 2 --temp 0.6 --repeat-penalty 1.1 -np 1 "
        '--reasoning off --chat-template-kwargs \'{"a": "-b"}\' --no-mmap'
    )
    assert result.status == 0 and "no effect on MLX: -ngl, --jinja, -fa, --no-mmap" in result.err
    preset = presets["qwen"]
    wanted = {"kv_bits": 8, "drafter": "mtp", "depth": 2, "temp": 0.6, "repetition_penalty": 1.1}
    assert preset.options.items() >= wanted.items() and preset.context_size == 512
    assert preset.template_kwargs == {"enable_thinking": False, "a": "-b"}
    assert engine.tokenizer.name_or_path == str(path)


def test_a_flag_beats_a_preset_and_m_still_takes_a_number(served, llama_folder, tmp_path):
    (file := tmp_path / "presets.ini").write_text("[a]\nrepeat-penalty = 1.3\ntop-k = 5\n")
    line = f"--model {llama_folder} --models-preset {file} --repeat-penalty 1.1 -m 7 -c300"
    preset = served(line)[2]["a"]
    wanted = {"repetition_penalty": 1.1, "top_k": 5, "max_tokens": 7}
    assert preset.options.items() >= wanted.items() and preset.context_size == 300


@pytest.mark.parametrize(
    "line, cause, cure",
    [
        ("serve --tmep 0.7", "--tmep", "--temp"),
        ("serve --ssl-key-file key.pem", "--ssl-key-file", "--help"),
        ("serve --grammar-file g.gbnf", "--grammar-file is not supported", "remove the flag"),
        ("serve -ctk q3", "-ctk is 'q3'", "q8_0"),
        ("generate -m x.gguf", "'x.gguf'", "--model"),
        ("chat -m x.gguf", "'x.gguf'", "--model"),
        ("generate -hf a/b --model c", "both name a model", "only one"),
        ("generate -hff x.gguf", "--hf-file", "-hf REPO"),
    ],
)
def test_what_cannot_be_honoured_is_refused(line, cause, cure):
    mlx_mtp(*line.split()).assert_refused(cause, cure)
