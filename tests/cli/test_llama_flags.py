"""A llama-server command line, given to `serve`, `chat` and `generate`."""

import shlex
import shutil

import pytest
import tiny_gguf
from command import mlx_mtp

from mlx_mtp import server
from mlx_mtp.presets.templates import NAMED_TEMPLATES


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


def test_llama_cpps_own_values_work_for_the_flags_that_we_share(served, llama_folder):
    result, engine, presets = served(
        f"-m {llama_folder} --cache-ram -1 -np -1 --seed -1 --top-k -5 --spec-draft-n-max 64 "
        "--xtc-threshold 1.0 --xtc-probability 0.5 --logit-bias 42-1.5 --device CUDA0 "
        "-a a,b --jinja -c300 --dry-base 1.75 -C 3 --chat-template chatml"
    )
    options = presets["a"].options
    assert result.status == 0 and [*presets] == ["a", "b"] and "seed" not in options
    wanted = {"top_k": 0, "depth": 31, "xtc_threshold": 0.5, "logit_bias": {42: -1.5}}
    assert options.items() >= wanted.items() and presets["b"].context_size == 300
    assert (
        engine.cache.max_bytes == engine.memory.free
        and "im_start" in engine.tokenizer.chat_template
    )


@pytest.mark.parametrize("command", ["generate", "chat"])
def test_generate_and_chat_take_its_flags_too(llama_folder, command):
    def said(line):
        result = mlx_mtp(command, "--model", llama_folder, *shlex.split(line), stdin=b"hello")
        assert result.status == 0
        return result.out

    theirs = "-n 9 -s 3 --temperature 2 -ctk q8_0 -ctv q8_0 -sys Hi -ngl 99 -fa on --port 1 -np 2"
    ours = "-m 9 --seed 3 --temp 2 --kv-bits 8 --quantized-kv-start 0 --system-prompt Hi"
    assert said(theirs) == said(ours) != said(f"{theirs} --chat-template phi3")


@pytest.mark.skipif(not shutil.which("llama-server"), reason="no llama-server")
def test_the_named_templates_give_llama_servers_prompts(served, llama_folder, tmp_path):
    bos = {"tokenizer.ggml.bos_token_id": 256, "tokenizer.ggml.add_bos_token": True}
    path = tiny_gguf.write(tmp_path / "l.gguf", *tiny_gguf.converted(llama_folder), bos)
    turns = [("system", "S"), ("user", "U "), ("assistant", " A "), ("user", "V")]
    messages = [{"role": role, "content": text} for role, text in turns]
    _, engine, _ = served(f"-m {path} --chat-template gemma")
    for name, template in NAMED_TEMPLATES.items():
        with tiny_gguf.llama_server(path, name) as post:
            text = post("/apply-template", messages=messages)["prompt"]
            ids = post("/tokenize", content=text, add_special=True)["tokens"]
        if name == "gemma":  # which has no system role
            assert engine.prompt(messages, [], {}).ids == ids
        else:
            own = {"chat_template": template, "add_generation_prompt": True, "tokenize": False}
            assert engine.tokenizer.apply_chat_template(messages, **own) == text, name


@pytest.mark.parametrize(
    "line, cause, cure",
    [
        ("serve --tmep 0.7", "--tmep", "--temp"),
        ("serve --ssl-key-file key.pem", "--ssl-key-file", "--help"),
        ("serve --grammar-file g.gbnf", "--grammar-file is not supported", "remove the flag"),
        ("chat --chat-template yandex", "'yandex' is not a file", "chatml"),
        ("generate --tmep 0.7", "--tmep", "--temp"),
        ("serve -ctk q3", "-ctk is 'q3'", "q8_0"),
        ("generate -m x.gguf", "'x.gguf'", "--model"),
        ("chat -m x.gguf", "'x.gguf'", "--model"),
        ("generate -hf a/b --model c", "both name a model", "only one"),
        ("generate -hff x.gguf", "--hf-file", "-hf REPO"),
    ],
)
def test_what_cannot_be_honoured_is_refused(line, cause, cure):
    mlx_mtp(*line.split()).assert_refused(cause, cure)
