"""A trained head's drafts from the text itself, in decoding and in training."""

import random
from unittest.mock import patch

import mlx.core as mx
import mlx.nn as nn
import mlx_lm
import numpy as np
import pytest
import tiny
from mlx.utils import tree_flatten
from scripted import run, run_mlx_lm
from teacher import STEPS, draft_logits

import mlx_mtp
from mlx_mtp.checkpoints import read_head
from mlx_mtp.drafters import copying
from mlx_mtp.drafters.matching import Matcher
from mlx_mtp.kernels import Kernels
from mlx_mtp.models import Target, put_on_kernels
from mlx_mtp.training.dataset import Sample
from mlx_mtp.training.student import student
from mlx_mtp.training.trainer import Trainer
from mlx_mtp.training.unroll import unroll

# The draft vocabulary ends at "c", so the later letters are rare.
TEXT = list(b"ABC-xyB!ABC-xyA?zBC-xaaaaaaaz")
COMMON = np.arange(33, 100)


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return tiny.let_copy(tiny.write_llama(tmp_path_factory.mktemp("copies")))


@pytest.fixture(scope="module")
def copies(folder):
    return mlx_mtp.load(folder)


def sample_of(target):
    tokens = mx.array(TEXT, mx.uint32)
    return Sample(tokens, tokens, target(tokens, target.fresh_caches())[1][0])


def offer(last, step):
    """By brute force: the token that a match offers at this step of a draft, and its copy row."""
    end = last + 1

    def length(source):
        return next(
            n for n in range(end) if n == source or TEXT[source - n - 1] != TEXT[end - n - 1]
        )

    source = max(range(end), key=lambda source: (length(source), source))
    run = (TEXT[source:end] * STEPS)[: step + 1]
    if not length(source) or run[:step] != TEXT[end : end + step]:
        return None
    return run[step], sum(length(source) + step >= n for n in (1, 2, 3, 4, 6, 9, 14, 24))


def expected_logits(target, rows, state, last, step):
    """For the whole vocabulary, with -inf for a token that is not on offer."""
    rare = [t for t in set(TEXT[: last + step + 1]) if t not in COMMON]
    vectors = mx.array(target.output_layer.weight)
    if rare:
        vectors = vectors.at[mx.array(rare)].add(rows[0])
    if match := offer(last, step):
        vectors = vectors.at[match[0]].add(rows[match[1]])
    offered = mx.array(np.isin(np.arange(tiny.VOCAB), [*COMMON, *rare]))
    return mx.where(offered, vectors @ state, -mx.inf)


def test_a_match_is_real_and_as_long_as_any_up_to_three_tokens():
    text, matcher = random.Random(0).choices(b"abcdef", k=400), Matcher([])
    for end, token in enumerate(text, 1):
        matcher.append(token)
        before, size = bytes(text[: end - 1]), matcher.length
        found = [n for n in (1, 2, 3) if n < end and bytes(text[end - n : end]) in before]
        assert min(size, 3) == max(found, default=0)
        assert not size or bytes(text[end - size : end] + matcher.following(1)) in bytes(text[:end])


def test_decoding_and_training_score_the_same_offers(copies, folder):
    target = Target(copies[0])
    sample, head = sample_of(target), student(target, read_head(folder))
    candidates = Trainer(target, head, mx.array(COMMON, mx.uint32)).candidates(sample)
    steps = list(unroll(head, target.embed, sample, [range(len(TEXT) - STEPS)] * STEPS))
    matches = 0
    for last in range(1, len(TEXT) - STEPS):
        drafted = np.nan_to_num(draft_logits(copies[0], TEXT, last - 1), nan=-np.inf)
        for step, (at, states) in enumerate(steps):
            state = states[last - 1]
            expected = np.array(expected_logits(target, head.copy_rows, state, last, step))
            taught = np.full(tiny.VOCAB, -np.inf)
            logits = np.array(candidates.head_logits(states, step, at)[last - 1])
            np.maximum.at(
                taught, np.array(candidates.ids), np.where(logits < -1e3, -np.inf, logits)
            )
            np.testing.assert_allclose(taught, expected, atol=1e-3)
            if not set(TEXT[last + 1 : last + step + 1]) <= {*COMMON, *TEXT[: last + 1]}:
                continue  # no draft could have come this way
            if match := offer(last, step):  # which is also scored as any other token is
                without = expected[match[0]] - (head.copy_rows[match[1]] @ state).item()
                expected[match[0]] = max(expected[match[0]], without)
                matches += 1
            ours = np.where(drafted[step] < -1e3, -np.inf, drafted[step])
            np.testing.assert_allclose(ours, expected, atol=1e-3)
    assert matches > 20


def test_the_gradient_is_that_of_the_loss_over_the_offers(copies, folder):
    target, starts = Target(copies[0]), [range(25), range(8, 20), range(9, 13)]
    sample, ours, theirs = sample_of(target), *(student(target, read_head(folder)) for _ in "ab")
    put_on_kernels(theirs, Kernels(), target.attachment.family, ours=True)

    def loss():
        total = 0
        for step, (_, states) in enumerate(unroll(theirs, target.embed, sample, starts)):
            for start, state in zip(starts[step], states, strict=True):
                logits = expected_logits(target, theirs.copy_rows, state, start + 1, step)
                model = target.output_layer.weight @ sample.states[start + step + 1]
                shares = mx.stop_gradient(mx.softmax(mx.where(mx.isinf(logits), -mx.inf, model)))
                total += nn.losses.cross_entropy(mx.maximum(logits, -1e3), shares)
        return total / len(TEXT)

    objective = Trainer(target, ours, mx.array(COMMON, mx.uint32)).objective
    found = dict(tree_flatten(nn.value_and_grad(ours, objective)(sample, starts, ())[1]))
    assert found["copy_rows"][:5].any(axis=1).all()
    for name, expected in tree_flatten(nn.value_and_grad(theirs, loss)()[1]):
        assert mx.abs(found[name] - expected).max() <= 1e-3 * mx.abs(expected).max(), name


@pytest.mark.parametrize("options", [{}, {"temp": 1.5, "seed": 1}, {"presence_penalty": 1.0}])
def test_the_text_is_the_same_and_rare_tokens_get_drafted(copies, options):
    ours = run(copies, 60, **options)
    assert ours.mixed and ours.tokens == run(copies, 60, depth=0, **options).tokens
    accepted = {token for cycle in ours.stats.trace for token in cycle.drafts[: cycle.accepted]}
    assert accepted - set(COMMON) and accepted & set(COMMON)


def test_a_processor_that_changes_nothing_changes_no_draft(copies):
    plain = run(copies, 60)
    assert run(copies, 60, logit_bias={1: 0.0}).drafts == plain.drafts


@pytest.mark.parametrize(("bits", "vocab"), [(4, COMMON.tolist()), (None, None)])
def test_drafts_may_go_deeper_than_the_offers(tmp_path, bits, vocab):
    source = tiny.write_llama(tmp_path / "source", dtype=mx.bfloat16, tied=bool(bits))
    folder = tiny.convert(tiny.let_copy(source, vocab), tmp_path / "model", bits=bits)
    loaded = mlx_mtp.load(folder)
    ours = run(loaded, 30, TEXT, depth=copying.MATCH_OFFERS + 2)
    assert ours.stats.accepted
    assert ours.tokens[:8] == run_mlx_lm(mlx_lm.load(str(folder)), 8, TEXT).tokens


def test_only_the_latest_rare_tokens_are_offered(copies):
    with patch.object(copying, "RARE_OFFERS", 2):
        logits = draft_logits(copies[0], list(b"xyzx!wABC"), 4)[0]
    assert [chr(t) for t in range(100, 127) if logits[t] > -1e3] == ["w", "x"]
