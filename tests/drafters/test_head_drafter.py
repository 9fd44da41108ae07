"""What the head remembers, and which tokens it scores."""

import mlx.core as mx
import mlx_lm
import pytest
import tiny
from mlx_lm.models.cache import make_prompt_cache, trim_prompt_cache
from scripted import run
from tiny import PROMPT

import mlx_mtp
from mlx_mtp.drafters import backlog, mtp
from mlx_mtp.drafters.mtp import HeadDrafter
from mlx_mtp.engine import PLAIN, Controller


@pytest.fixture
def head_caches(monkeypatch):
    """The keys in the head's cache at each draft."""
    seen, propose = [], HeadDrafter.propose

    def watched(drafter, requests, depths):
        drafts = propose(drafter, requests, depths)
        seen.append(requests[0].state["mtp"].cache.keys_and_values()[0])
        return drafts

    monkeypatch.setattr(HeadDrafter, "propose", watched)
    return seen


def assert_same_entries(ours, theirs):
    assert ours.shape == theirs.shape and mx.allclose(ours, theirs, atol=1e-4)


def test_the_heads_cache_holds_only_committed_tokens(loaded, head_caches):
    ours = run(loaded)
    assert ours.mixed
    entries = head_caches[-1]
    head_caches.clear()
    run(loaded, 3, (PROMPT + ours.tokens)[: entries.shape[2]])
    assert_same_entries(entries, head_caches[0])


def test_the_head_catches_up_after_plain_cycles(loaded, head_caches, monkeypatch):
    monkeypatch.setattr(backlog, "MAX_BACKLOG", 8)
    choose = Controller.choose
    with monkeypatch.context() as late:
        late.setattr(
            Controller,
            "choose",
            lambda c, b: [choose(c, b), [PLAIN]][b[0].max_depth >= 9],
        )
        ours = run(loaded)
    entries = head_caches[0]
    assert entries.shape[2] == len(PROMPT) + 30
    head_caches.clear()
    run(loaded, 3, PROMPT + ours.tokens[:30])
    assert_same_entries(entries, head_caches[0])


def test_the_heads_history_follows_a_prompt_cache(loaded, head_caches):
    caches = make_prompt_cache(loaded[0])
    said = run(loaded, 10, prompt_cache=caches).tokens
    head_caches.clear()
    warm = run(loaded, 10, [65, 66], prompt_cache=caches)
    entries = head_caches[0]
    head_caches.clear()
    assert warm.tokens == run(loaded, 10, [*PROMPT, *said, 65, 66]).tokens
    assert_same_entries(entries, head_caches[0])


def test_the_heads_history_is_trimmed_with_the_prompt_cache(llama, head_caches):
    caches = make_prompt_cache(llama[0])
    cold = run(llama, 20, prompt_cache=caches)
    entries = head_caches[0]
    head_caches.clear()
    trim_prompt_cache(caches, 20 + 5)
    assert run(llama, 20, PROMPT[-5:], prompt_cache=caches).drafts == cold.drafts
    assert_same_entries(entries, head_caches[0])


def test_only_common_tokens_are_drafted_until_the_text_strays(llama, monkeypatch):
    expected = run(llama, 60, [40] * 30, depth=0).tokens
    monkeypatch.setattr(mtp, "COMMON_TOKENS", 80)
    ours = run(llama, 60, [40] * 30, depth=2)
    assert ours.mixed and ours.tokens == expected
    # The fourth rare token takes their share past 5%.
    strayed = [index for index, token in enumerate(expected) if token >= 80][3]
    early = [t for cycle in ours.stats.trace if cycle.position <= strayed for t in cycle.drafts]
    late = [t for cycle in ours.stats.trace if cycle.position > strayed for t in cycle.drafts]
    assert max(early) < 80 <= max(late)


def test_a_prompt_of_rare_tokens_gets_the_whole_vocabulary(llama, monkeypatch):
    whole = run(llama)
    monkeypatch.setattr(mtp, "COMMON_TOKENS", 40)
    assert run(llama).drafts == whole.drafts


@pytest.mark.parametrize("options", [{}, {"temp": 1.5, "seed": 1}, {"presence_penalty": 1.0}])
def test_a_head_that_names_its_tokens(llama, llama_folder, tmp_path, options):
    """These are all that the model says, so a head trimmed to them drafts as the whole one does."""
    tensors = tiny.head_tensors(llama_folder) | {"mtp.draft_vocab": mx.arange(126, 32, -1)}
    mx.save_safetensors(str(tmp_path / "head.safetensors"), tensors)
    loaded = mlx_mtp.load(llama_folder, head=tmp_path / "head.safetensors")
    ours, whole = run(loaded, 20, **options), run(llama, 20, **options)
    assert loaded[0].mtp.draft_output.weight.matrix.shape[0] == 94
    assert ours.mixed and (ours.tokens, ours.drafts) == (whole.tokens, whole.drafts)


@pytest.mark.parametrize("mode", ["mxfp4", "nvfp4"])
def test_an_output_layer_in_any_format_is_trimmed(llama_folder, tmp_path, mode):
    folder = tmp_path / mode
    mlx_lm.convert(str(llama_folder), str(folder), quantize=True, q_mode=mode)
    tensors = tiny.head_tensors(llama_folder) | {"mtp.draft_vocab": mx.arange(126, 32, -1)}
    mx.save_safetensors(str(folder / "mtp.safetensors"), tensors)
    loaded = mlx_mtp.load(folder)
    weight = loaded[0].mtp.draft_output.weight
    assert (weight.mode, len(weight.matrix)) == (mode, 94)
    assert run(loaded, 20).mixed
