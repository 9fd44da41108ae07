"""llama.cpp's presets: each key acts as its flag does, or is named."""

import csv
import io
import json
import logging

import pytest
from command import mlx_mtp
from scripted import run

from mlx_mtp import MTPError
from mlx_mtp.presets import choose_preset, read_presets

FILE = """version = 1
; shared by all
[*]
flash-attn = on
top-p = 0.95
top-k = 20

[coder]
model = /models/a b.gguf
ctx-size = 49152
cache-type-k = q8_0
cache-type-v = q8_0
temp = 0.6;no space before this comment
top-k = 5
chat-template-kwargs = {"opening": "# a;b", "preserve_thinking": true}
spec-type = draft-mtp,ngram-mod
spec-draft-n-max = 3

[chat]
reasoning = off
"""
WINDOWS = {f"{kind}_context_size": 64 for kind in ("repetition", "presence", "frequency")}
PENALTIES = [name.replace("context_size", "penalty") for name in WINDOWS]


@pytest.fixture
def written(tmp_path):
    def write(content):
        path = tmp_path / "presets.ini"
        path.write_bytes(content if isinstance(content, bytes) else content.encode())
        return path

    return write


def test_a_section_lies_on_top_of_the_shared_one(written):
    coder, chat = read_presets(written(FILE)).values()
    cache = {"kv_bits": 8, "quantized_kv_start": 0}
    assert coder.options == {"temp": 0.6, "top_k": 5, "top_p": 0.95, "depth": 3} | cache
    assert coder.template_kwargs == {"opening": "# a;b", "preserve_thinking": True}
    assert (coder.name, coder.context_size, coder.gguf) == ("coder", 49152, "/models/a b.gguf")
    assert chat.options == {"top_k": 20, "top_p": 0.95}
    assert chat.template_kwargs == {"enable_thinking": False}


@pytest.mark.parametrize(
    "lines, options",
    [
        ("top_p = 0.5", {"top_p": 0.5}),
        ("LLAMA_ARG_TEMPERATURE = 0.5", {"temp": 0.5}),
        ('Temp="-1"', {"temp": 0}),
        ("s = 7\nn = 9\nub = 64", {"seed": 7, "max_tokens": 9, "prefill_step_size": 64}),
        ("seed = -1\nn-predict = -2", {"max_tokens": -1}),
        ("repeat-penalty = 1.1", {"repetition_penalty": 1.1, "repetition_context_size": 64}),
        ("presence-penalty = 1\nrepeat-last-n = 0", dict.fromkeys(PENALTIES, 0)),
        ("repeat-last-n = -1", dict.fromkeys(WINDOWS, 0)),
        (
            "xtc-probability = 0.5\nxtc-threshold = 1",
            {"xtc_probability": 0.5, "xtc_threshold": 0.5},
        ),
        ("logit-bias = 42-1.5\nr = END", {"logit_bias": {42: -1.5}, "stop": "END"}),
        ("ctk = Q4_0\nctv = q8_0", {"kv_bits": 8, "quantized_kv_start": 0}),
        ("ctk = q8_0", {}),
        ("spec-type = none\nspec-draft-n-max = 3", {"depth": 0}),
        ("spec-type = draft-mtp\nspec-draft-n-max = 64", {"drafter": "mtp", "depth": 31}),
        ("n = 0\ntree = off\nkv-bits = 4", {"max_tokens": 1, "tree": False, "kv_bits": 4}),
        ("spec-default = 1", {"drafter": "ngram"}),
        ("spec-default = false", {}),
        ("mirostat = 0\ntypical = 1.0\nignore-eos = off\nsampler-seq = edskypmxt\nlora =", {}),
    ],
)
def test_keys_mean_what_they_do_in_llama_cpp(written, lines, options):
    assert choose_preset(written(lines), None).options == options


@pytest.mark.parametrize(
    "line, name, value",
    [
        ("no-reasoning-preserve = 1", "preserve_thinking", False),
        ("no-reasoning-preserve = 0", "clear_thinking", False),
        ("reasoning = TRUE", "enable_thinking", True),
        ("reasoning-budget = 0", "enable_thinking", False),
        ("reasoning-effort = high", "reasoning_effort", "high"),
    ],
)
def test_reasoning_reaches_the_template(written, line, name, value):
    assert choose_preset(written(line), None).template_kwargs[name] == value


def test_what_mlx_cannot_honour_is_named_once(written, caplog):
    extra = "no-mmap = 1\nctk = q8_0\nspec-type = draft-medusa\ntop-pp = 1\n"
    with caplog.at_level(logging.WARNING):
        read_presets(written(FILE + extra))
    for word in ("flash-attn", "no-mmap", "differ", "medusa", "top-pp"):
        assert caplog.text.count(word) == 1, word
    assert "top-k" not in caplog.text


def through_a_spreadsheet(delimiter):
    rows = [line.split(delimiter) for line in FILE.splitlines()]
    text = io.StringIO()
    csv.writer(text, delimiter=delimiter).writerows(row + [""] * (3 - len(row)) for row in rows)
    return text.getvalue()


@pytest.mark.parametrize(
    "saved",
    [
        FILE.replace("\n", "\r\n").encode("utf-8-sig"),
        FILE.replace("\n", " \n  ").replace(" = ", "\t=\t"),
        *map(through_a_spreadsheet, ",\t;"),
    ],
    ids=["bom", "spaces", "commas", "tabs", "semicolons"],
)
def test_a_file_reads_the_same_however_it_was_saved(written, saved):
    assert read_presets(written(saved)) == read_presets(written(FILE))


@pytest.mark.parametrize(
    "content, name, message",
    [
        ("[a]\ntemp = 0,6", "a", "line 2: temp is '0,6'; use a number of 0 or more"),
        ("top-p = nan", None, "top-p is nan"),
        ("chat-template-kwargs = [1]", None, "use a JSON object"),
        ("chat-template-kwargs = " + "[" * 99_999, None, "use a JSON object"),
        ("[a]\ntemp 0.6", "a", "line 2: 'temp 0.6' is not a setting"),
        ("[a]\ns = 1\n[a]", "a", r"\[a\] comes twice"),
        ("r = Réponse:".encode("cp1252"), None, "not UTF-8"),
        ("chat-template-file = /no/such/file", None, "a file that exists"),
        *(
            (f"[a]\n{line}", "a", f"line 2: {line.split()[0]} is not supported")
            for line in (
                *("grammar = root ::= x", "lora = a.gguf", "spm-infill = on"),
                *("mirostat = 2", "rope-scale = 4", "reasoning-budget = 99", "ignore-eos = 1"),
                *("sampler-seq = tk", "api-key = secret"),
            )
        ),
        ("", None, "holds no preset"),
        ("#" * 1_000_001, None, "is over 1.0 MB"),
        (FILE, "code", "no preset 'code'; use one of coder, chat"),
        (FILE, None, "give --preset one of coder, chat"),
    ],
    ids=lambda value: str(value)[:20],
)
def test_a_fault_is_named_with_its_file(written, content, name, message):
    with pytest.raises(MTPError, match=f"presets.ini.*{message}"):
        choose_preset(written(content), name)


def test_generate_takes_a_preset_as_it_takes_flags(written, llama_folder):
    def tokens(*flags):
        result = mlx_mtp("generate", "--model", llama_folder, "--json", *flags)
        return json.loads(result.out)["tokens"]

    lines = '[a]\ntemp = 2\nseed = 3\nn = 6\nchat-template-kwargs = {"opening": "So"}\n[b]\nc = 27'
    preset = "--models-preset", written(lines), "--preset"
    flags = "--seed", 3, "-m", 6, "--chat-template-config", '{"opening": "So"}'
    sampled, greedy = tokens(*flags, "--temp", 2), tokens(*flags)
    assert tokens(*preset, "a") == sampled != greedy
    assert tokens(*preset, "a", "--temp", 0) == greedy
    assert len(tokens(*preset, "a", "-m", 100)) == 100  # typed, though it is the default
    assert len(tokens(*preset, "B")) == 27 - len("<user\nhello><assistant\n")
    too_long = mlx_mtp("generate", "--model", llama_folder, *preset, "b", "-p", "x" * 30)
    too_long.assert_refused("ctx-size of 27", "shorten")
    mlx_mtp("generate", "--preset", "a").assert_refused("no file", "--models-preset")


def test_a_top_p_of_0_keeps_only_the_best_token(written, llama):
    options = choose_preset(written("temp = 50\ntop-p = 0"), None).options
    assert run(llama, 12, **options).tokens == run(llama, 12).tokens


def test_a_presets_own_model_and_template_answer(written, llama_folder, tmp_path):
    (tmp_path / "own.jinja").write_text("é{{ messages[0].content }}")
    file = written(f"model = {llama_folder}\nchat-template-file = {tmp_path}/own.jinja\nn = 4")
    result = mlx_mtp("generate", "--models-preset", file)
    raw = "--model", llama_folder, "--ignore-chat-template", "-p", "éhello", "-m", 4
    assert result.out == mlx_mtp("generate", *raw).out
    assert result.out == mlx_mtp("chat", "--models-preset", file, stdin=b"hello").out


def test_no_other_model_answers_in_a_presets_name(written):
    file = written(FILE)
    for command in ("generate", "chat"):
        result = mlx_mtp(command, "--models-preset", file, "--preset", "coder")
        last = result._replace(err=result.err.splitlines()[-1])
        last.assert_refused("[coder] does not load", "--model")
