"""Drafts copied from earlier text."""

import random
from types import SimpleNamespace

import mlx.core as mx
import mlx_lm
import pytest
import tiny
from mlx_lm.models import gemma3_text, mamba
from mlx_lm.sample_utils import make_logits_processors

import mlx_mtp
from mlx_mtp.drafters.ngram import NgramDrafter


def started(prompt):
    request = SimpleNamespace(state={}, tokens=prompt, known_tokens=[*prompt])
    NgramDrafter().start(request)
    return request


def proposal(request, depth):
    return NgramDrafter().propose([request], [depth])[0].ids


def feed(request, tokens):
    request.known_tokens += tokens
    request.tokens = None  # which would wait for the device
    return NgramDrafter().chances(request)


def test_it_drafts_what_followed_the_longest_match():
    request = started([1, 2, 3, 4, 50, 51, 9, 3, 4, 60, 61, 8])
    assert not feed(request, [])
    assert feed(request, [2, 3, 4])
    assert proposal(request, 3) == [50, 51, 9]


def test_a_repeating_pattern_is_continued_past_the_end_of_the_text():
    assert proposal(started([7, 1, 2, 1, 2]), 5) == [1, 2, 1, 2, 1]


def test_it_finds_its_place_again_after_an_edit_and_grows_surer():
    text = random.Random(0).sample(range(1000), 300)
    drafter = started(text)
    early = feed(drafter, text[:30])[0]
    assert not feed(drafter, [*text[30:200], 5000])
    assert feed(drafter, text[201:240])[0] > early
    assert proposal(drafter, 15) == text[240:255]


def test_the_work_per_token_does_not_grow_with_the_context():
    class Counted(list):
        reads = 0

        def __getitem__(self, index):
            found = super().__getitem__(index)
            self.reads += len(found) if isinstance(index, slice) else 1
            return found

        def __iter__(self):
            raise AssertionError("a scan of the whole context")

    reads = []
    for size in (500, 50_000):
        draw = random.Random(0)
        drafter = started(draw.choices(range(4), k=size))
        matcher = drafter.state["ngram"].matcher
        tokens = matcher._tokens = Counted(matcher._tokens)
        feed(drafter, draw.choices(range(4), k=300))
        reads.append(tokens.reads)
    assert reads[1] < 1.3 * reads[0]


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
