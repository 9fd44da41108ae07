"""Drafts copied from earlier text."""

import html
import json
import random
import shlex
import sys
from contextlib import contextmanager
from math import prod
from pathlib import Path

import mlx.core as mx
import mlx_lm
import pytest
import tiny
from mlx_lm.models import gemma3_text, mamba
from mlx_lm.sample_utils import make_logits_processors
from mlx_lm.tokenizer_utils import load as load_tokenizer
from scripted import forcing, run
from tokenizers import SentencePieceBPETokenizer

import mlx_mtp
from mlx_mtp.checkpoints.gguf.file import Gguf
from mlx_mtp.checkpoints.gguf.tokenizer import write_tokenizer
from mlx_mtp.cli.options import DEFAULT_MODEL
from mlx_mtp.drafters.ngram.drafter import Copies
from mlx_mtp.drafters.ngram.spelling import Spelling
from mlx_mtp.loading.target import model_folder
from scripts.benchmark.copies import FORMS, count, margin

# It has quotes, backslashes, blank lines, five levels of indentation, and letters beyond ASCII.
CODE = "".join(Path(shlex.__file__).read_text().splitlines(True)[:150])
OTHER_FORMS = {
    "arrows": margin("{:>4}→"),
    "zeros": margin("L{:03}: "),
    "checksums": lambda text: "".join(
        f"{n}#{len(line):02x}|{line}" for n, line in enumerate(text.splitlines(True), 95)
    ),
    "repr": repr,
    "breaks": lambda text: html.escape(text).replace("\n", "<br>\n"),
    "notebook": lambda text: json.dumps(text.splitlines(True), indent=1),
    "numbers in JSON": lambda text: json.dumps(FORMS["cat -n"](text)),
}
ALL_FORMS = FORMS | OTHER_FORMS


@pytest.fixture(scope="module")
def byte_level():
    return load_tokenizer(model_folder(DEFAULT_MODEL, None, False))


@pytest.fixture(scope="module")
def sentencepiece(tmp_path_factory):
    """As a GGUF has it. It adds a space to a text, and spells unknown letters by their bytes."""
    trained = SentencePieceBPETokenizer()
    trained.train_from_iterator(CODE.encode("ascii", "ignore").decode().split("\n"), 700)
    words = sorted(trained.get_vocab(), key=trained.token_to_id)
    tokens = ["</s>", *(f"<0x{byte:02X}>" for byte in range(256)), *words]
    values = {"model": "llama", "tokens": tokens, "eos_token_id": 0}
    values["scores"] = [-float(rank) for rank in range(len(tokens))]
    folder = tmp_path_factory.mktemp("sentencepiece")
    write_tokenizer(Gguf([], {f"tokenizer.ggml.{k}": v for k, v in values.items()}, {}), folder)
    return load_tokenizer(folder)


@pytest.fixture(params=["byte_level", "sentencepiece"])
def tokenizer(request):
    return request.getfixturevalue(request.param)


def after(tokenizer, prompt, reply):
    copies = Copies(tokenizer, prompt)
    for token in reply:
        copies.append(token)
    return copies


def test_it_drafts_what_followed_the_longest_match(llama):
    prompt = [1, 2, 3, 4, 50, 51, 9, 3, 4, 60, 61, 8]
    assert not after(llama[1], prompt, []).length
    assert after(llama[1], prompt, [2, 3, 4]).following(3) == [50, 51, 9]


def test_a_repeating_pattern_is_continued_past_the_end_of_the_text(llama):
    assert after(llama[1], [7], [*b"ab"] * 9).following(25) == [*b"ab" * 13][:25]


def test_a_copy_that_keeps_being_right_is_trusted_for_a_whole_pass(byte_level):
    prompt, reply = byte_level.encode(FORMS["cat -n"](CODE)), byte_level.encode(CODE)
    assert prod(after(byte_level, prompt, reply[:8]).chances()) < 0.1
    copies = after(byte_level, prompt, reply[:200])
    assert len(copies.chances()) == 31 and prod(copies.chances()) > 0.9
    assert copies.following(31) == reply[200:231]


def test_a_text_goes_on_as_the_tokenizer_splits_it(tokenizer):
    text = 'x = naïve("日本語 😀")\r\n\t  return  y\n'
    tokens, spelling = tokenizer.encode(text, add_special_tokens=False), Spelling(tokenizer)
    pieces = spelling.pieces(tokens)
    assert b"".join(pieces).decode().lstrip() == text
    for cut in range(1, len(tokens)):
        assert spelling.tokens(b"".join(pieces[cut:]), tokens[:cut], 5) == tokens[cut:][:5]


@pytest.mark.parametrize("form", [*ALL_FORMS][1:])
def test_a_file_is_copied_from_and_into_each_form(tokenizer, form):
    formed = ALL_FORMS[form](CODE)
    assert count(tokenizer, formed, CODE)[0] > 11
    assert form == "checksums" or count(tokenizer, CODE, formed)[0] > 11


def test_a_file_is_copied_from_one_form_into_another(byte_level):
    draw = random.Random(0)
    for _ in range(12):
        read, written = draw.sample([*FORMS], 2)
        tokens, _ = count(byte_level, FORMS[read](CODE), FORMS[written](CODE))
        assert tokens > 11, (read, written)


@pytest.mark.parametrize("margins", [("a/b/c.py:{}:", "// "), (">> ", "{}→"), ("log: ", "x:{}:")])
def test_margins_may_share_characters_and_be_shorter_on_blank_lines(byte_level, margins):
    read, written = (margin(each)(CODE).replace(" \n", "\n") for each in margins)
    assert count(byte_level, read, written)[0] > 12


def test_an_edit_costs_few_cycles_and_a_new_name_is_learnt(byte_level):
    lines = CODE.replace("self", "this").splitlines(True)
    lines[120:123], lines[90:90] = [], ["        assert this.state\n"]
    assert count(byte_level, FORMS["cat -n"](CODE), "".join(lines))[0] > 12


def test_prose_wastes_no_more_drafts_than_exact_matches_do(byte_level):
    prose = (Path(__file__).parents[2] / "CONTRIBUTING.md").read_text()
    ours, exact = (count(byte_level, "Write.", prose, exact) for exact in (False, True))
    assert ours[1] < exact[1] and ours[0] > 0.99 * exact[0]


@contextmanager
def counted_calls():
    calls = []
    sys.setprofile(lambda *_: calls.append(None))
    try:
        yield calls
    finally:
        sys.setprofile(None)


def test_the_work_per_token_does_not_grow_with_the_context(byte_level):
    reply, work = byte_level.encode(json.dumps(CODE))[:400], []
    for repeats in (1, 1, 40):  # the first fills caches
        copies = Copies(byte_level, repeats * byte_level.encode(CODE))
        with counted_calls() as calls:
            for token in reply:
                copies.append(token)
        work.append(len(calls))
    assert work[2] < 1.1 * work[1]


def test_no_text_makes_it_fail(byte_level):
    bits = [*'\n\t \\"%()é😀019n\0', "\r\n", "\\n", "    ", "name", "<|im_end|>", "\\u00e9"]
    draw, offers = random.Random(0), 0
    for _ in range(60):
        source = draw.choices([*draw.sample(bits, 8), "something"], k=120)
        changes = {bit: "".join(draw.choices(bits, k=draw.randrange(3))) for bit in source[:2]}
        copy = (changes.get(b, b) if draw.random() > 0.04 else draw.choice(bits) for b in source)
        read, written = draw.choices([*ALL_FORMS.values()], k=2)
        offers += count(byte_level, read("".join(source)), written("".join(copy)) + ".")[0] > 2
    assert offers > 20


def test_a_generation_copies_through_a_form(llama):
    prompt, reply = [*FORMS["12 | "](CODE[:900]).encode()], [*json.dumps(CODE[:900]).encode()]
    forced = [forcing(reply, prompt)]
    done = run(llama, len(reply), prompt, drafter="ngram", depth=15, logits_processors=forced)
    assert done.tokens == reply and len(reply) / done.stats.cycles > 11


def ids(library, loaded, **options):
    responses = list(library.stream_generate(*loaded, tiny.PROMPT * 2, max_tokens=150, **options))
    return [response.token for response in responses], responses[-1]


@pytest.mark.parametrize("depth", [1, 4, 15, "auto"])
def test_the_text_is_mlx_lms(loaded, stock, depth):
    ours, last = ids(mlx_mtp, loaded, drafter="ngram", depth=depth)
    assert ours == ids(mlx_lm, stock)[0]
    assert depth == "auto" or 0 < last.stats.accepted < last.stats.drafted
    assert {cycle.drafter for cycle in last.stats.trace} <= {"ngram", None}


def test_auto_copies_long_matches_and_leaves_the_rest_to_the_head(llama):
    cycle = [40, 41, 42, 43, 44, 45, 46]

    def repeat_then_roam(history, logits):
        forced = cycle[len(history) % 7] if len(history) < 140 else None
        return logits if forced is None else logits + 1e4 * (mx.arange(tiny.VOCAB) == forced)

    _, last = ids(mlx_mtp, llama, depth=4, logits_processors=[repeat_then_roam], temp=2, seed=0)
    drafters = {c.drafter for c in last.stats.trace if 30 < c.position < 60}
    assert drafters == {"ngram"}
    assert {c.drafter for c in last.stats.trace if c.position > 90 and c.drafts} == {"mtp"}


def test_any_model_whose_cache_rolls_back_can_use_it(llama):
    mx.random.seed(0)
    shapes = {"hidden_size": 64, "intermediate_size": 64, "vocab_size": tiny.VOCAB}
    windows = {"num_hidden_layers": 2, "sliding_window": 8, "sliding_window_pattern": 2}
    gemma = gemma3_text.Model(gemma3_text.ModelArgs("gemma3_text", **shapes, **windows)), llama[1]
    few_tokens = make_logits_processors(dict.fromkeys(range(65, 69), 50.0), presence_penalty=0.3)
    ours, last = ids(mlx_mtp, gemma, drafter="ngram", depth=3, logits_processors=few_tokens)
    assert ours == ids(mlx_lm, gemma, logits_processors=few_tokens)[0]
    assert 0 < last.stats.accepted < last.stats.drafted

    recurrent = {"state_size": 4, "conv_kernel": 2, "use_bias": False, "use_conv_bias": False}
    args = mamba.ModelArgs("mamba", **shapes, **recurrent, num_hidden_layers=1, time_step_rank=2)
    with pytest.raises(mlx_mtp.MTPError, match="ArraysCache cannot be rolled back"):
        ids(mlx_mtp, (mamba.Model(args), llama[1]), drafter="ngram")
