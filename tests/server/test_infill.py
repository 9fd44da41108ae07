"""Code completion, against llama-server's answers on the same file."""

import json
import shutil

import gguf
import openai
import pytest
import tiny
import tiny_gguf
from served import say, serving

from mlx_mtp.server.infill import LineLimits

MARKERS = "<|fim_prefix|> <|fim_suffix|> <|fim_middle|> <|repo_name|> <|file_sep|> <|fim_pad|>"
FILES = [{"text": "import os\n", "filename": "a.py", "time": 1}, {"text": "x = '<|fim_middle|>'\n"}]
GAP = {"input_prefix": "def f(a):\n", "prompt": "    ret", "input_suffix": "\n\nf(1)\n"}
TIMINGS = [f"timings/{kind}_{unit}" for kind in ("prompt", "predicted") for unit in ("n", "ms")]
# What llama.vim sends for a suggestion, and to have its other files read in advance.
SUGGEST = {"id_slot": 0, "n_predict": 12, "stop": [], "n_indent": 0, "top_k": 40, "top_p": 0.9}
SUGGEST |= {
    "samplers": ["top_k", "top_p", "infill"],
    "t_max_prompt_ms": 500,
    "t_max_predict_ms": 9000,
}
SUGGEST |= {"response_fields": ["content", *TIMINGS, "truncated", "tokens_cached"]}
WARM_UP = dict.fromkeys(GAP, "") | {"n_predict": 0, "samplers": [], "response_fields": [""]}


@pytest.fixture(scope="module")
def file(tmp_path_factory, qwen_folder):
    path, parts = tmp_path_factory.mktemp("code") / "code.gguf", tiny_gguf.converted(qwen_folder)
    fields = gguf.GGUFReader(tiny_gguf.write(path, *parts)).fields
    own = {
        key: fields[key].contents()
        for key in ("tokenizer.ggml.tokens", "tokenizer.ggml.token_type")
    }
    for token, marker in enumerate(MARKERS.split(), tiny.OTHER_END + 1):
        own["tokenizer.ggml.tokens"][token] = marker
        own["tokenizer.ggml.token_type"][token] = int(gguf.TokenType.USER_DEFINED)  # as Qwen's are
    return tiny_gguf.write(path, *parts, own)


@pytest.fixture(scope="module")
def server(file):
    with serving(file.parent, "-m", file, "-c", 512, "--temp", 1, model=False) as running:
        yield running


def infill(server, **fields):
    response = server.raw(GAP | SUGGEST | fields, "/infill")
    assert response.status == 200, response.text
    return json.loads(response.text)


@pytest.mark.skipif(not shutil.which("llama-server"), reason="no llama-server")
def test_the_suggestion_and_its_fields_are_llama_servers(server, file):
    same = [
        "content",
        "stop",
        "stop_type",
        "tokens_evaluated",
        "tokens_predicted",
        "tokens_cached",
        "truncated",
    ]
    fields = GAP | {"input_extra": FILES, "n_predict": 12, "temperature": 0}
    fields |= {"response_fields": same, "logit_bias": [[n, False] for n in range(256, tiny.VOCAB)]}
    with tiny_gguf.llama_server(file) as post:
        expected, picked = post("/infill", **fields), post("/infill", **GAP | SUGGEST)
    assert json.loads(server.raw(fields, "/infill").text) == expected
    assert infill(server).keys() == picked.keys()
    events = server.raw(fields | {"stream": True}, "/infill").text.split("\n\n")
    chunks = [json.loads(event[6:]) for event in events if event.startswith("data: ")]
    assert (
        "".join(chunk["content"] for chunk in chunks) == expected["content"] and chunks[-1]["stop"]
    )


def test_a_warm_up_and_the_lines_above_the_cursor_are_reused(server):
    files = [{"text": "Sphinx of black quartz\n" * 6, "filename": "b.py"}]
    assert infill(server, **WARM_UP, input_extra=files) == {}
    first = infill(server, input_extra=files, input_prefix="judge my vow\n" * 6)
    assert first["timings/prompt_n"] < 6 * 13 + 30
    typed = infill(server, input_extra=files, input_prefix="judge my vow\n" * 6, prompt="    retu")
    assert typed["timings/prompt_n"] == len("    retu" + GAP["input_suffix"]) + 2


def test_a_suffix_makes_a_completion_fill_the_gap(server):
    spelt = "<|fim_prefix|>a = <|fim_suffix|>\nb<|fim_middle|>"
    expected = server.complete(spelt, max_tokens=3, temperature=0)
    filled = server.complete("a = ", suffix="\nb", max_tokens=3, temperature=0)
    assert (filled.choices, filled.usage) == (expected.choices, expected.usage)
    (choice,) = server.complete(say(" 1<|fim_pad|>2"), suffix="\nb").choices
    assert (choice.text, choice.finish_reason) == (" 1", "stop")
    with pytest.raises(openai.BadRequestError, match="context size"):
        server.complete("a", suffix="b" * 600)


def test_what_lies_furthest_from_the_cursor_is_cut_to_fit(server):
    far = {"input_suffix": "s" * 900, "input_extra": [{"text": "e" * 200_000}]}
    reply = infill(server, input_prefix="p" * 200_000 + say("ok"), **far)
    assert (reply["content"], reply["truncated"], reply["timings/predicted_n"]) == ("ok", True, 3)


def test_a_suggestion_ends_where_the_indent_does(server):
    reply = infill(server, prompt=say("a\n    b\n  c\n    d"), n_indent=4, n_predict=99)
    assert reply["content"] == "a\n    b\n  "


def test_a_late_suggestion_ends_with_its_line(monkeypatch):
    limits = LineLimits(0, 100)
    for now, text, reached in [(1, "a\n", False), (2, "b", False), (3, "\n", True)]:
        monkeypatch.setattr("time.monotonic", lambda now=now: now)
        assert (limits.add(text), limits.reached) == (text, reached)
