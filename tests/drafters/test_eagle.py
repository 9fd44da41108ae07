"""EAGLE-3 heads."""

import json

import mlx_lm
import numpy as np
import pytest
import tiny
import tiny_gguf
from batches import Batch, NeverDrafts
from command import mlx_mtp
from eagle import DEPTH, KINDS, TAPS, Eagle
from scripted import Run, run, run_mlx_lm, text
from teacher import STEPS, draft_logits
from tiny import PROMPT

from mlx_mtp import PrefixCache, load
from mlx_mtp.models import Target

# At this temperature the noise chooses among these tokens, so even random weights guess right.
NOISY = {"temp": 1000, "seed": 3, "logit_bias": dict.fromkeys(range(65, 69), 1e5)}


@pytest.fixture(scope="module")
def deep(tmp_path_factory):
    """A model's folder, and the model as mlx-lm loads it."""
    folder = tiny.write_llama(tmp_path_factory.mktemp("deep"), num_hidden_layers=DEPTH)
    return folder, mlx_lm.load(str(folder))


def drafting(loaded, count=12, prompt=PROMPT, **options):
    return run(loaded, count, prompt, drafter="eagle3", **options)


def assert_drafts_are(eagle, model, prompt, result):
    cycles = [cycle for cycle in result.stats.trace if cycle.drafts]
    assert cycles
    for cycle in cycles:
        logits = eagle.logits(model, prompt + result.tokens[: cycle.position], cycle.drafts[:-1])
        assert cycle.drafts == eagle.ids[logits.argmax(1)].tolist()


@pytest.mark.parametrize("kernels", ["auto", "stock"])
@pytest.mark.parametrize("kind", KINDS)
def test_the_logits_of_chained_steps(deep, kind, kernels, tmp_path):
    (folder, stock), eagle = deep, Eagle(kind)
    model, _ = load(folder, draft_model=eagle.write(tmp_path), kernels=kernels)
    for last in (4, 7, 20):  # within a window, at its end, and beyond it
        ours = draft_logits(model, PROMPT, last, "eagle3")
        expected = eagle.logits(stock[0], PROMPT[: last + 2], PROMPT[last + 2 :][: STEPS - 1])
        np.testing.assert_allclose(ours[:, eagle.ids], expected, atol=1e-3)
        assert np.isnan(ours).sum() == STEPS * (tiny.VOCAB - len(eagle.ids))


@pytest.mark.parametrize("kind", ["SpecForge", "speculators, 3.1"])
def test_in_a_batch_and_from_a_prefix_cache(deep, kind, tmp_path):
    (folder, stock), eagle = deep, Eagle(kind)
    loaded = load(folder, head=eagle.write(tmp_path / "head"))
    drafting(loaded, 2, prefix_cache=(cache := PrefixCache(0, tmp_path / "cache")))
    cache.flush()
    batch, options = Batch(loaded), {"drafter": "eagle3", "prefix_cache": cache}
    prompts = [PROMPT + text(0, 3), text(1, 4), text(2, 15)]
    requests = [batch.add(prompt, 8, depth=n, **options) for n, prompt in enumerate(prompts, 2)]
    batch.finish()
    assert batch.responses[requests[0]][-1].cached_tokens >= len(PROMPT) - 1
    for request, prompt in zip(requests, prompts, strict=True):
        assert batch.tokens(request) == run_mlx_lm(stock, 8, prompt).tokens
        assert_drafts_are(eagle, stock[0], prompt, Run(batch.responses[request]))


def test_it_is_scored_by_what_it_would_have_drafted(deep, tmp_path):
    (folder, stock), eagle = deep, Eagle("speculators, 3.1")
    loaded = load(folder, draft_model=eagle.write(tmp_path))
    batch = Batch(loaded, controller=NeverDrafts(Target(loaded[0])))
    request = batch.add(PROMPT, 30, drafter="eagle3")
    for _ in range(12):
        batch.step()
    whole = request.tokens
    expected = [eagle.logits(stock[0], whole[:-back], []).argmax() for back in range(6, 0, -1)]
    drafter = request.drafters["eagle3"]
    assert drafter.can_score and drafter.guesses(request, 6).tolist() == expected


@pytest.mark.parametrize("bits", [None, 4])
def test_its_drafts_are_accepted_beside_a_hybrid_model_and_its_head(qwen_folder, bits, tmp_path):
    folder = tiny.convert(qwen_folder, tmp_path / "model", bits=bits) if bits else qwen_folder
    loaded = load(folder, draft_model=Eagle("SpecForge", taps=(0, 1, 2)).write(tmp_path / "head"))
    assert getattr(loaded[0].mtp.drafters["eagle3"].lm_head, "bits", None) == bits
    ours = run(loaded, 21, drafter="auto", **NOISY)
    assert ours.tokens == run(loaded, 21, depth=0, **NOISY).tokens and ours.stats.accepted >= 12
    assert {cycle.drafter for cycle in ours.stats.trace if cycle.drafts} == {"eagle3"}
    assert run(loaded, 8, drafter="mtp").stats.accepted


def test_a_preset_takes_llama_cpps_gguf(deep, tmp_path):
    (folder, stock), eagle = deep, Eagle("speculators")
    path = tiny_gguf.write(tmp_path / "eagle3.gguf", *tiny_gguf.eagle_head(eagle))
    assert_drafts_are(eagle, stock[0], PROMPT, drafting(load(folder, draft_model=path), 6))
    (tmp_path / "a.ini").write_text(f"model-draft = {path}\nspec-type = draft-eagle3\nn = 9")
    flags = "--models-preset", tmp_path / "a.ini", "--depth", 3, "--trace", tmp_path / "trace"
    assert mlx_mtp("generate", "--model", folder, *flags).status == 0
    assert '"eagle3"' in (tmp_path / "trace").read_text()


def test_inspect_checks_it_without_a_download(deep, hub, tmp_path):
    hub.repos["some/eagle"] = head = Eagle("SpecForge").write(tmp_path / "head")
    alone, ours = (
        json.loads(mlx_mtp("inspect", deep[0], "--json", *flags).out)
        for flags in ([], ["--head", "some/eagle"])
    )
    size = (head / "model.safetensors").stat().st_size
    assert ours["named_drafter"] == {"source": "some/eagle", "kind": "eagle3", "bytes": size}
    assert ours["memory_weights"] == alone["memory_weights"] + size and ours["head"]
    assert "model.safetensors" not in hub.fetched
    assert "eagle3" in mlx_mtp("inspect", deep[0], "--head", head / "model.safetensors").out
    other = Eagle("SpecForge").write(tmp_path / "other", hidden_size=128)
    mlx_mtp("inspect", deep[0], "--head", other).assert_refused("width of 128", "--draft-model")
    mlx_mtp("inspect", head).assert_refused("a drafter, not a model", "--draft-model")


@pytest.mark.parametrize(
    ("kind", "config", "cause", "cure"),
    [
        ("speculators", {"num_hidden_layers": 2}, "num_hidden_layers is 2", "name a DFlash"),
        ("speculators", {"model_type": "deepseek_v3"}, "'deepseek_v3'", "name a DFlash"),
        ("speculators", {"speculators_model_type": "eagle"}, "is 'eagle'", "or EAGLE-3"),
        ("speculators", {TAPS: [2, 4, 30]}, "layers [1, 3, 29]", "--draft-model"),
        ("speculators", {"fc_norm": True}, "lacks fc_norm.0.weight", "--draft-model"),
        ("SpecForge", {"architectures": ["Eagle3DeepseekV2ForCausalLM"]}, "Deepseek", "name a"),
        ("SpecForge", {"eagle_config": {"use_aux_hidden_state": False}}, "use_aux", "name a"),
        ("SpecForge", {"rope_scaling": {"type": "new"}}, "position encoding", "--draft-model"),
        ("SpecForge", {"vocab_size": 999}, "vocabulary of 999", "--draft-model"),
        ("SpecForge", {"intermediate_size": None}, "lacks 'intermediate_size'", "fetch it again"),
    ],
)
def test_a_head_that_cannot_run_is_refused(deep, tmp_path, kind, config, cause, cure):
    head = Eagle(kind).write(tmp_path, **config)
    mlx_mtp("generate", "--model", deep[0], "--draft-model", head).assert_refused(cause, cure)


def test_the_authors_config_and_a_head_without_an_output_matrix(deep, tmp_path):
    (folder, stock), eagle = deep, Eagle("SpecForge")
    eagle.ids, _ = np.arange(tiny.VOCAB), eagle.weights.pop("lm_head.weight")
    eagle.write(tmp_path, architectures=["LlamaForCausalLM"], draft_vocab_size=tiny.VOCAB)
    eagle.weights["lm_head.weight"] = np.array(stock[0].lm_head.weight)
    assert_drafts_are(eagle, stock[0], PROMPT, drafting(load(folder, draft_model=tmp_path), 6))
