"""An ordinary model as the drafter."""

import json
import shutil

import families
import mlx.core as mx
import mlx_lm
import pytest
import tiny
from command import mlx_mtp as command
from mlx_lm.models import mamba
from mlx_lm.models.cache import make_prompt_cache
from scripted import Run, assert_cache_holds, run, run_mlx_lm, text
from tiny import PROMPT

import mlx_mtp
from mlx_mtp.drafters.model import ModelDrafter

MODEL = {"drafter": "model", "depth": 4}


def blurred(folder):
    """The same model, but wrong now and then."""
    model = mlx_mtp.load(folder, head=False)[0]
    layer = model.layers[0].mlp.down_proj
    layer.weight = layer.weight * -3
    return model


@pytest.mark.parametrize("options", [{}, {"temp": 1.5, "top_k": 9, "seed": 1}])
@pytest.mark.parametrize("name", ["qwen3_next", "gemma4", "deepseek_v3"])
def test_a_model_that_drafts_for_itself_is_always_right(name, options):
    """So its state, recurrent or a window, is exact, and it samples with the target's noise."""
    loaded = families.loaded(name)
    ours = run(loaded, 30, draft_model=loaded[0], **MODEL, **options)
    assert ours.stats.accepted == ours.stats.drafted > 20
    assert ours.tokens == run(loaded, 30, depth=0, **options).tokens


def test_after_a_rejection_it_drafts_what_it_would_say_alone(loaded, stock, folder):
    draft = blurred(folder)
    ours = run(loaded, 30, draft_model=draft, **MODEL)
    assert ours.mixed and ours.tokens == run_mlx_lm(stock, 30).tokens
    for cycle in ours.stats.trace[:-1]:
        said = PROMPT + ours.tokens[: cycle.position]
        assert cycle.drafts == run_mlx_lm((draft, stock[1]), len(cycle.drafts), said).tokens


def test_at_a_fixed_depth_it_drafts_in_place_of_the_head(llama, llama_folder):
    ours = run(llama, 20, draft_model=blurred(llama_folder), drafter="auto")
    assert {cycle.drafter for cycle in ours.stats.trace if cycle.drafts} == {"model"}


def test_a_model_whose_state_cannot_roll_back_can_draft(llama):
    sizes = {"hidden_size": 32, "intermediate_size": 32, "state_size": 4, "conv_kernel": 4}
    sizes |= {"use_bias": False, "use_conv_bias": True, "time_step_rank": 2}
    mx.random.seed(0)
    draft = mamba.Model(mamba.ModelArgs("mamba", tiny.VOCAB + 64, num_hidden_layers=1, **sizes))
    bias = {"logit_bias": dict.fromkeys(range(33, 127), 50.0)}
    ours = run(llama, 8, draft_model=draft, **MODEL, **bias)
    assert ours.tokens == run(llama, 8, depth=0, **bias).tokens
    said = PROMPT + ours.tokens[: ours.stats.trace[2].position]
    assert ours.drafts[2] == run((draft, llama[1]), 4, said, depth=0, **bias).tokens


def test_a_batch_and_the_prefix_cache_give_the_same_drafts(loaded, folder, monkeypatch):
    options, cache = {"draft_model": blurred(folder), **MODEL}, mlx_mtp.PrefixCache()
    prompts = [text(seed, 20 + seed) for seed in range(3)]
    alone = [run(loaded, 12, prompt, **options) for prompt in prompts]
    seen, propose = [], ModelDrafter.propose
    monkeypatch.setattr(ModelDrafter, "propose", lambda *a: seen.append(propose(*a)) or seen[-1])
    texts = mlx_mtp.batch_generate(*loaded, prompts, None, 12, prefix_cache=cache, **options).texts
    assert texts == [each.text for each in alone]
    for step in (0, 1):
        assert [draft.ids for draft in seen[step]] == [each.drafts[step] for each in alone]
    later = prompts[0] + alone[0].tokens + text(9, 5)
    warm = run(loaded, 12, later, prefix_cache=cache, **options)
    assert warm.last.cached_tokens >= 30 and warm.drafts == run(loaded, 12, later, **options).drafts


def test_mlx_lms_call_with_a_cache_for_both_models(llama, llama_folder):
    draft, stock = blurred(llama_folder), mlx_lm.load(str(llama_folder))
    caches = make_prompt_cache(llama[0]) + make_prompt_cache(draft)
    call = {"draft_model": draft, "num_draft_tokens": 3, "max_tokens": 14}
    ours = Run(
        mlx_mtp.stream_generate(*llama, PROMPT, prompt_cache=caches, drafter="model", **call)
    )
    assert ours.mixed and ours.tokens == Run(mlx_lm.stream_generate(*stock, PROMPT, **call)).tokens
    assert_cache_holds(caches[:2], stock[0], PROMPT + ours.tokens)
    assert_cache_holds(caches[2:], draft, PROMPT + ours.tokens)


def test_the_flag_and_a_preset_load_it_in_8_bits(llama_folder, tmp_path):
    draft = mlx_mtp.load(llama_folder, draft_model=llama_folder)[0].mtp.draft_model
    assert draft.layers[0].mlp.up_proj.bits == 8 and draft.mtp.head is None
    (tmp_path / "p.ini").write_text(f"model-draft = {llama_folder}\nspec-type = draft-simple\n")
    common = "generate", "--model", llama_folder, "--prompt", "Sphinx", "-m", 20, "--depth", 3
    plain = command(*common, "--depth", 0)
    flags = "--draft-model", llama_folder, "--drafter", "model"
    for result in (
        command(*common, *flags),
        command(*common, "--models-preset", tmp_path / "p.ini"),
    ):
        assert result.out == plain.out
        assert "by position: 100% 100% 100%" in result.err  # which the head is far from


def test_another_vocabulary_is_refused_before_any_output(llama, llama_folder, tmp_path):
    other = shutil.copytree(llama_folder, tmp_path / "other")
    tokenizer = json.loads((other / "tokenizer.json").read_text())
    tokenizer["model"]["vocab"] = {t: 255 - i for t, i in tokenizer["model"]["vocab"].items()}
    (other / "tokenizer.json").write_text(json.dumps(tokenizer))
    result = command("generate", "--model", llama_folder, "--draft-model", other)
    result.assert_refused("another vocabulary", "same family")
    wide = mlx_lm.load(str(tiny.write_llama(tmp_path / "wide", vocab_size=2000)))[0]
    with pytest.raises(mlx_mtp.MTPError, match="2,000 tokens against 320"):
        run(llama, draft_model=wide, **MODEL)


def test_a_drafter_that_never_wins_is_no_longer_fed(llama_folder, monkeypatch):
    loaded, draft = mlx_mtp.load(llama_folder), blurred(llama_folder)
    draft.model.norm.weight = -draft.model.norm.weight
    auto, fed = {"draft_model": draft, "drafter": "auto", "depth": "auto"}, []
    for count in (200, 12):
        run(loaded, count, logit_bias={tiny.END: -99, tiny.OTHER_END: -99}, **auto)
    loaded[0].mtp.history.requests = 0
    monkeypatch.setattr(ModelDrafter, "catch_up", lambda *_: fed.append(True) or [])
    for _ in range(8):
        run(loaded, 2, **auto)
    assert len(fed) == 2


def test_it_does_not_stall_to_read_a_long_prefix_that_the_model_had_cached(qwen, monkeypatch):
    monkeypatch.setattr("mlx_mtp.drafters.model.MAX_CATCH_UP", 32)
    prompt, cache, read, take = text(0, 200), mlx_mtp.PrefixCache(), [], ModelDrafter._unread
    plain = run(qwen, 8, prompt, depth=0, prefix_cache=cache)
    monkeypatch.setattr(ModelDrafter, "_unread", lambda *a: read.append(take(*a)) or read[-1])
    for follows in ([], text(1, 9)):
        read.clear()
        warm = run(qwen, 8, prompt + follows, draft_model=qwen[0], prefix_cache=cache, **MODEL)
        assert warm.stats.drafted and sum(len(segment.tokens) for segment in read) < 64
        assert follows or warm.tokens == plain.tokens
