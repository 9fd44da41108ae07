"""A function or a `Drafter` that the user brings."""

import mlx.core as mx
import numpy as np
import pytest
from mlx_lm.models.cache import make_prompt_cache
from scripted import assert_cache_holds, run, run_mlx_lm, stream, text
from tiny import PROMPT

import mlx_mtp


@pytest.mark.parametrize("kind", [list, tuple, np.array, mx.array])
def test_a_function_gets_the_text_and_the_depth(loaded, stock, kind):
    whole, calls = PROMPT + run_mlx_lm(stock, 20).tokens, []

    def oracle(tokens, most):
        calls.append((tokens, most))
        return kind(whole[len(tokens) :])  # too many, so they are cut

    ours = run(loaded, 20, drafter=oracle, depth=5)
    assert PROMPT + ours.tokens == whole and ours.stats.accepted == ours.stats.drafted == 15
    assert calls == [(whole[: len(PROMPT) + n], 5) for n in (1, 7, 13)]
    assert [cycle.drafter for cycle in ours.stats.trace] == ["custom"] * 3 + [None]


@pytest.mark.parametrize("nothing", [[], [[]], [[], []]])
def test_it_may_draft_nothing(llama, nothing):
    ours = run(llama, 8, drafter=lambda *_: nothing)
    assert ours.tokens == run(llama, 8, depth=0).tokens and not ours.stats.drafted


def test_a_tree_is_cut_to_what_a_pass_takes(llama):
    ours = run(llama, 8, drafter=lambda *_: [[token] * 3 for token in range(40)])
    assert len(ours.drafts[0]) == 31 and ours.tokens == run(llama, 8, depth=0).tokens


@pytest.mark.parametrize(
    ("fault", "message"),
    [
        (lambda: [320], "gave 320, which is not a token id"),
        (lambda: [[1], [-1]], "gave -1"),
        (lambda: [1.5], "gave 1.5"),
        (lambda: [1, [2]], r"gave \[2\]"),
        (lambda: None, "gave NoneType"),
        (lambda: "ab", "gave str"),
        (lambda: 1 / 0, "raised ZeroDivisionError: division by zero"),
    ],
)
def test_a_fault_is_one_line_and_leaves_the_caches_settled(loaded, stock, fault, message):
    caches, seen = make_prompt_cache(loaded[0]), []

    def drafter(tokens, most):
        return fault() if len(tokens) > len(PROMPT) + 3 else [65, 66]

    with pytest.raises(mlx_mtp.MTPError, match=message):
        seen.extend(r.token for r in stream(loaded, drafter=drafter, prompt_cache=caches))
    assert len(seen) >= 4
    assert_cache_holds(caches, stock[0], PROMPT + seen)


class Lens(mlx_mtp.Drafter):
    name = "lens"
    layers = (0, mlx_mtp.Drafter.FINAL)

    def __init__(self):
        self.seen = []

    def start(self, request):
        request.state[self.name] = []

    def update(self, request, hidden):
        assert hidden.keys() == {*self.layers}
        request.state[self.name].append(hidden[self.FINAL])

    def propose(self, requests, depths):
        return [[[token] for token in range(65, 90)] for _ in requests]

    def close(self, request):
        states = mx.concatenate(request.state[self.name], axis=1)
        self.seen.append((request.tokens[: request.position], states))


def test_a_drafter_reads_the_states_of_the_tokens_that_stay(loaded, stock):
    lens, prompts = Lens(), [text(0, 9), text(1, 20)]
    options = {"max_tokens": 16, "prefill_step_size": 8}
    ours = mlx_mtp.batch_generate(*loaded, prompts, drafter=lens, depth=1, **options)
    assert ours.texts == mlx_mtp.batch_generate(*loaded, prompts, depth=0, **options).texts
    decoder = stock[0].get("language_model", stock[0]).model
    assert len(lens.seen) == 2
    for tokens, states in lens.seen:
        np.testing.assert_allclose(states, decoder(mx.array([tokens])), atol=1e-3)


def test_what_is_no_drafter_is_refused(llama):
    for drafter in (Lens, 3, "lens"):
        with pytest.raises(mlx_mtp.MTPError, match="or a function or a Drafter"):
            run(llama, drafter=drafter)
    with pytest.raises(mlx_mtp.MTPError, match="pass it as draft_model"):
        run(llama, drafter=llama[0])
    for layers in ((7,), (-1,), mlx_mtp.Drafter.FINAL, None, llama[0].layers):
        (lens := Lens()).layers = layers
        with pytest.raises(mlx_mtp.MTPError, match=r"^.{,80}a tuple of numbers from 0 to 1"):
            run(llama, drafter=lens)


def test_a_drafter_may_change_what_it_is_given(llama):
    class Appending(Lens):
        def propose(self, requests, depths):
            (tokens := requests.pop().tokens).extend([65] * depths.pop())
            return [tokens[-3:]]

    assert run(llama, 12, drafter=Appending()).tokens == run(llama, 12, depth=0).tokens


@pytest.mark.parametrize(
    ("method", "read", "sent"), [("start", 0, 0), ("update", 8, 0), ("close", len(PROMPT), 5)]
)
def test_a_fault_in_any_method_ends_the_call_at_once_and_loses_nothing(llama, method, read, sent):
    caches, seen, lens, store = make_prompt_cache(llama[0]), [], Lens(), mlx_mtp.PrefixCache()
    setattr(lens, method, lambda *_: 1 / 0)
    options = {"drafter": lens, "prefill_step_size": 8}
    with pytest.raises(mlx_mtp.MTPError, match="raised ZeroDivisionError"):
        seen.extend(r.token for r in stream(llama, 5, prompt_cache=caches, **options))
    assert len(seen) == sent
    assert_cache_holds(caches, llama[0], PROMPT[:read] + seen)
    run(llama, 1, prefix_cache=store)
    with pytest.raises(mlx_mtp.MTPError, match="raised ZeroDivisionError"):
        run(llama, 5, prefix_cache=store, **options)
    assert run(llama, 1, prefix_cache=store).last.cached_tokens >= len(PROMPT) - 3
