"""The default model, with the head that ships in the package."""

import runpy
from itertools import chain, islice
from pathlib import Path

import mlx.core as mx
import mlx_lm
import pytest
from scripted import forcing, run, run_mlx_lm, scripted

import mlx_mtp
from mlx_mtp.checkpoints import locate, model_files
from mlx_mtp.cli.options import DEFAULT_MODEL


@pytest.fixture(scope="module")
def smol():
    model, tokenizer = mlx_mtp.load(DEFAULT_MODEL)
    model.set_dtype(mx.float32)
    return model, tokenizer


def test_greedy_ids_equal_mlx_lms_and_the_head_is_often_right(smol):
    # Without the template's system message, which mlx-lm takes seconds to read on a CPU.
    prompt = "<|im_start|>user\nExplain what a list is.<|im_end|>\n<|im_start|>assistant\n"
    model, tokenizer = mlx_lm.load(str(locate(DEFAULT_MODEL, model_files())))
    model.set_dtype(mx.float32)
    expected = run_mlx_lm((model, tokenizer), 20, prompt).tokens
    for depth in (0, "auto", *range(1, 7)):
        ours = run(smol, 20, prompt, depth=depth)
        assert ours.tokens == expected, f"depth {depth}"
        assert depth in (0, "auto") or (ours.mixed and ours.stats.acceptance[0] > 0.25)


def test_the_manuals_example_writes_our_text_in_fewer_passes(smol):
    example = runpy.run_path(str(Path(__file__).parents[1] / "docs/mtp_example.py"))
    model, head, tokenizer = example["load"]()
    prompt = tokenizer.encode(
        "<|im_start|>user\nWhat is a list?<|im_end|>\n<|im_start|>assistant\n"
    )

    def passes(count, depth, **sampling):
        return [*islice(example["Decoder"](model, head, **sampling).generate(prompt, depth), count)]

    greedy = [*chain(*passes(6, 3))]
    assert len(greedy) > 8 and greedy == run(smol, len(greedy), prompt, depth="auto").tokens
    sampled = [*chain(*passes(3, 2, temp=1.5))]
    assert [*chain(*passes(len(sampled), 0, temp=1.5))] == sampled != greedy[: len(sampled)]


def test_text_is_split_as_the_model_was_trained(smol):
    assert smol[1].tokenize("Steps:\n\n1. Mix") == ["Steps", ":", "ĊĊ", "1", ".", "ĠMix"]


def test_stop_strings_inside_an_accepted_run(smol):
    plain = run(smol, 14, "1, 2, 3, 4,", depth=0)
    assert plain.text.lstrip().startswith("5, 6, 7, 8,")
    for stop in ("7", "6, 7, 8"):
        with scripted(plain.tokens):
            ours = run(smol, 14, "1, 2, 3, 4,", depth=6, stop=stop)
        assert ours.stats.accepted and ours.last.finish_reason == "stop"
        assert ours.text == plain.text.partition(stop)[0]


def test_characters_that_span_tokens(smol):
    text = "naïve 日本語 🦊"
    tokens = smol[1].encode(text)
    with scripted(tokens):
        ours = run(smol, len(tokens), [1], logits_processors=[forcing(tokens, [1])])
    assert ours.stats.accepted and ours.text == text
