"""`generate_step` and `input_embeddings`, against mlx-lm's."""

import inspect

import mlx.core as mx
import mlx_lm
import numpy as np
import pytest
from mlx_lm.generate import generate_step as their_step
from mlx_lm.models.cache import make_prompt_cache
from mlx_lm.sample_utils import make_logits_processors
from other_families import write_other
from scripted import assert_cache_holds, run, run_mlx_lm
from tiny import END, PROMPT

import mlx_mtp
from mlx_mtp.generate import generate_step


def test_it_is_imported_and_called_as_mlx_lms_is(llama):
    assert inspect.isfunction(mlx_mtp.generate)
    ours, theirs = (inspect.signature(step).parameters for step in (generate_step, their_step))
    assert [*ours][:4] == [*theirs][:4]
    defaults = {name: theirs[name].default for name in [*theirs][2:]}
    assert next(generate_step(mx.array(PROMPT), llama[0], **defaults))[0] == run(llama, 1).tokens[0]
    with pytest.raises(mlx_mtp.MTPError, match="use stream_generate"):
        next(generate_step(PROMPT, llama[0], stop="a"))


@pytest.mark.parametrize("count", [0, 1, 20])
def test_it_drafts_and_yields_and_caches_what_mlx_lms_does(loaded, stock, count):
    def steps(step, model, **more):
        cache, progress = make_prompt_cache(model), []
        more |= {"prompt_progress_callback": lambda *at: progress.append(at)}
        made = [*step(mx.array(PROMPT), model, max_tokens=count, prompt_cache=cache, **more)]
        return [token for token, _ in made], np.array([row for _, row in made]), cache, progress[-1]

    def drafter(so_far, most):
        asked.append(len(so_far))
        return tokens[len(so_far) - len(PROMPT) :][:most]

    asked, (tokens, logprobs, _, progress) = [], steps(their_step, stock[0])
    ours = steps(generate_step, loaded[0], depth=3, drafter=drafter)
    assert (ours[0], ours[3]) == (tokens, progress) and {*map(type, ours[0])} <= {int}
    np.testing.assert_allclose(ours[1], logprobs, atol=1e-3)
    assert_cache_holds(ours[2], stock[0], PROMPT + tokens)
    assert len(asked) == count // 4


def test_it_goes_on_past_an_end_token(llama):
    steps = generate_step(PROMPT, llama[0], max_tokens=3, logit_bias={END: 99})
    assert [token for token, _ in steps] == [END] * 3


def embeddings(model):
    width = getattr(model, "language_model", model).args.hidden_size
    return mx.random.normal((len(PROMPT), width), key=mx.random.key(0))


@pytest.mark.parametrize("prompt", [PROMPT, []], ids=["with ids", "alone"])
def test_embeddings_stand_for_the_prompt(loaded, stock, prompt):
    def processors(seen):
        def note(tokens, logits):
            seen.append(tokens.tolist())
            return logits

        return [*make_logits_processors(repetition_penalty=1.5), note]

    given = {"input_embeddings": embeddings(stock[0]), "prefill_step_size": 16}
    ours, theirs = [], []
    expected = run_mlx_lm(stock, 8, prompt, logits_processors=processors(theirs), **given)
    made = run(loaded, 8, prompt, logits_processors=processors(ours), **given)
    np.testing.assert_allclose(made.logprobs, expected.logprobs, atol=1e-3)
    assert made.stats.drafted and ours == theirs[:-1]  # mlx-lm samples a token too many


@pytest.mark.parametrize("family", ["qwen3", "gemma3_text"])
def test_embeddings_in_a_batch_of_another_family(tmp_path, family):
    stock, loaded = mlx_lm.load(str(write_other(tmp_path, family))), mlx_mtp.load(tmp_path)
    each = [None, embeddings(stock[0]), -embeddings(stock[0])]
    given = {"max_tokens": 4, "return_logprobs": True}
    ours = mlx_mtp.batch_generate(*loaded, [PROMPT] * 3, input_embeddings=each, **given)
    for own, logprobs in zip(each, ours.logprobs, strict=True):
        expected = run_mlx_lm(stock, 4, input_embeddings=own).logprobs.max(1)
        assert logprobs == pytest.approx(expected, abs=1e-3)
