"""Drafts copied from the text that the caller expects."""

import json

import pytest
import tiny
from command import mlx_mtp
from scripted import forcing, run, run_mlx_lm

from mlx_mtp import MTPError, batch_generate, generate

TEXT = "Quick zephyrs blow, vexing daft Jim.\nPack my box with five dozen liquor jugs!\n" + (
    "How razorback-jumping frogs can level six piqued gymnasts; sphinx of black quartz, judge."
)


def cycles(llama, reply, prediction, prompt=tiny.PROMPT):
    forced = [forcing([*reply.encode()], prompt)]
    options = {"drafter": "auto", "depth": 15, "logits_processors": forced}
    done = run(llama, len(reply), prompt, prediction=prediction, **options)
    assert done.text == reply and done.last.prompt_tokens == len(prompt)
    return done.stats.cycles


def test_it_is_drafted_from_its_start_and_found_again_after_edits(llama):
    assert cycles(llama, TEXT, TEXT) == len(TEXT) // 16 + 1
    assert cycles(llama, TEXT, None) > 100
    assert cycles(llama, "Sure: " + TEXT.replace("five dozen", "60"), TEXT) < 28
    assert cycles(llama, TEXT[80:], TEXT) < 16


def test_it_is_preferred_to_an_older_version_in_the_prompt(llama):
    old = [*TEXT.replace("frogs", "toads").replace("box", "bag").encode()]
    assert cycles(llama, TEXT, TEXT, old) == len(TEXT) // 16 + 1


def test_the_text_is_mlx_lms(loaded, stock):
    expected = run_mlx_lm(stock)
    for prediction in (expected.tokens, expected.tokens[:9] + expected.tokens[12:], TEXT, ""):
        assert run(loaded, drafter="auto", prediction=prediction).tokens == expected.tokens


def test_each_prompt_of_a_batch_has_its_own(llama):
    options = {"max_tokens": 40, "drafter": "ngram", "depth": 7}
    options["logits_processors"] = [forcing([*TEXT.encode()])]
    result = batch_generate(*llama, [tiny.PROMPT] * 2, prediction=[None, TEXT], **options)
    assert result.texts == [TEXT[:40]] * 2
    assert [result.stats.by_prompt[index].accepted for index in (0, 1)] == [1, 34]
    assert (
        batch_generate(*llama, [tiny.PROMPT] * 2, prediction=TEXT, **options).stats.accepted == 68
    )


@pytest.mark.parametrize(
    "bad", [5, ["text"], {"content": "a"}, [10**6], "\udc80", "a" * 1_000_001], ids=range(6)
)
def test_a_bad_one_is_refused(llama, bad):
    with pytest.raises(MTPError, match="prediction"):
        generate(*llama, tiny.PROMPT, prediction=bad)


def test_the_command_takes_text_or_a_file(llama_folder, tmp_path):
    letters = json.dumps(dict.fromkeys(range(65, 91), 100))
    flags = "--model", llama_folder, "-m", 40, "--temp", 9, "--seed", 0, "--logit-bias", letters

    def command(*more):
        return mlx_mtp("generate", *flags, "--drafter", "ngram", "--depth", 7, "--json", *more)

    alone = json.loads(command().out)
    (file := tmp_path / "expected").write_text(alone["text"], "utf-8-sig")
    for given in (("--prediction", alone["text"]), ("--prediction-file", file)):
        result = json.loads(command(*given).out)
        assert result["text"] == alone["text"] and result["accepted"] > 30 > alone["accepted"]
    assert "leave one out" in command("--prediction", "a", "--prediction-file", file).err
