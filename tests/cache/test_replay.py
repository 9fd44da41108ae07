"""Mamba hybrids drop rejected drafts from their recurrent states, so they can be drafted for."""

import families
import mlx.core as mx
import numpy as np
import pytest
from mlx_lm.models.cache import make_prompt_cache
from mlx_lm.sample_utils import make_logits_processors
from other_families import MAMBA_HYBRIDS, write_other
from scripted import run, run_mlx_lm, text

import mlx_mtp
from mlx_mtp.kernels import Tree
from mlx_mtp.loading.target import load_target
from mlx_mtp.models import Segment, Target


@pytest.mark.parametrize("family", MAMBA_HYBRIDS)
def test_the_logits_are_mlx_lms_whatever_is_rejected(family, tmp_path):
    folder = write_other(tmp_path, family)
    target, (stock, _) = Target(mlx_mtp.load(folder)[0]), load_target(folder)
    ours, theirs = target.fresh_caches(), make_prompt_cache(stock)
    assert ours.without_rollback is None
    for seed, (length, accepted) in enumerate([(3, 2), (5, 0), (5, 1), (4, 4), (6, 5), (1, 1)]):
        tokens = mx.array(text(seed, length), mx.uint32)
        [(logits, _)] = target.forward([Segment(tokens, ours, Tree.chain(length))])
        ours.keep(range(accepted))
        if accepted:
            expected = np.array(stock(tokens[None, :accepted], cache=theirs)[0])
            np.testing.assert_allclose(logits[:accepted], expected, atol=1e-4 * abs(expected).max())


def test_n_grams_and_a_draft_model_leave_the_text_alone(tmp_path):
    loaded, prompt = mlx_mtp.load(write_other(tmp_path, "granitemoehybrid")), [*b"AABABBAABBBAAAB"]
    draft, _ = families.loaded("nemotron_h")
    two_letters = {65: 50.0, 66: 50.0}  # a text that n-grams are found in
    for drafter, bias in (("ngram", two_letters), ("model", None)):
        processors = make_logits_processors(logit_bias=bias)
        expected = run_mlx_lm(loaded, 16, prompt, logits_processors=processors)
        ours = run(loaded, 16, prompt, logit_bias=bias, drafter=drafter, draft_model=draft)
        assert ours.tokens == expected.tokens
        assert ours.stats.accepted < ours.stats.drafted


def test_a_batch_rolls_each_request_back_alone():
    loaded, prompts = families.loaded("nemotron_h"), [text(seed, 5 + seed) for seed in range(3)]
    batch = mlx_mtp.batch_generate(*loaded, prompts, max_tokens=12, depth=3, drafter="mtp")
    assert batch.texts == [run_mlx_lm(loaded, 12, prompt).text for prompt in prompts]
