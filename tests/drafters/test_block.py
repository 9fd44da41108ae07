"""DFlash, DFlash 2 and DSpark, against their formulas and end to end."""

import json
import logging
import shutil
from unittest.mock import patch

import mlx.core as mx
import mlx_lm
import pytest
import tiny
import tiny_families
from block_drafters import BLOCK, KINDS, KV_HEADS, MASK, D, Reference
from command import mlx_mtp
from emulator import gpu_backend
from mlx.utils import tree_flatten
from scripted import run, run_mlx_lm
from tiny import PROMPT

from mlx_mtp import MTPError, PrefixCache, batch_generate, load
from mlx_mtp.chat import Engine
from mlx_mtp.drafters.block import BlockDrafter
from mlx_mtp.engine import Options


def reference(kind, stock):
    model = stock[0]
    return Reference(kind, model.model.embed_tokens.weight, model.lm_head.weight)


def states(stock, text):
    """What leaves each layer of a model that mlx-lm runs, and at -1 what enters the first."""
    kind, seen = type(stock[0].layers[0]), []
    call = kind.__call__

    def watched(layer, x, *args, **kwargs):
        out = call(layer, x, *args, **kwargs)
        seen.extend([x] * (not seen) + [out[0] if isinstance(out, tuple) else out])
        return out

    with patch.object(kind, "__call__", watched):
        stock[0](text[None])
    return {index: hidden[0] for index, hidden in enumerate(seen, -1)}


def drafting(loaded, count=20, prompt=PROMPT, **options):
    return run(loaded, count, prompt, **{"drafter": "block", "depth": 15} | options)


@pytest.fixture(scope="module")
def stock(llama_folder):
    return mlx_lm.load(str(llama_folder))


@pytest.fixture(scope="module")
def fitted(stock, tmp_path_factory):
    """A DFlash drafter that has learnt the model's reply to `PROMPT`."""
    text, drafter = mx.array(PROMPT + run_mlx_lm(stock, 30).tokens), reference("dflash", stock)
    drafter.fit(text, states(stock, text), len(PROMPT), steps=30)
    return drafter.write(tmp_path_factory.mktemp("fitted"))


def assert_drafts_are(drafter, stock, result, prompt=PROMPT):
    depth, text = BLOCK - drafter.kind.first, mx.array(prompt + result.tokens)
    cycles = [cycle for cycle in result.stats.trace if len(cycle.drafts) == depth]
    lasts = mx.array([len(prompt) + cycle.position - 1 for cycle in cycles])
    drafted = mx.array([cycle.drafts for cycle in cycles])
    assert len(cycles) > 2
    assert drafter.drafts(text, states(stock, text), lasts, drafted).tolist() == drafted.tolist()


@pytest.mark.parametrize("kind", KINDS)
def test_each_layout_drafts_as_its_formulas_say(kind, llama_folder, stock, tmp_path):
    drafter = reference(kind, stock)
    loaded = load(llama_folder, head=drafter.write(tmp_path))
    for prompt in (PROMPT[:3], PROMPT):  # one grows past the window, and one is read in chunks
        result = drafting(loaded, 16, prompt, prefill_step_size=16)
        assert result.tokens == run_mlx_lm(stock, 16, prompt).tokens
        assert_drafts_are(drafter, stock, result, prompt)
    shallow = drafting(loaded, 16, depth=2)
    assert shallow.drafts[0] == result.drafts[0][:2]


def test_a_fitted_drafter_is_accepted_and_changes_no_text(llama_folder, stock, fitted):
    loaded = load(llama_folder, head=fitted)
    result = drafting(loaded, 25)
    assert result.tokens == run_mlx_lm(stock, 25).tokens
    assert result.stats.accepted >= 18 and len(result.drafts) <= 6
    penalised = drafting(loaded, 25, repetition_penalty=1.5)
    assert penalised.tokens == run(loaded, 25, depth=0, repetition_penalty=1.5).tokens


@pytest.mark.parametrize("kind", ["dflash", "dspark"])
@pytest.mark.parametrize("processors", [{}, {"logit_bias": {tiny.END: -1e4, tiny.OTHER_END: -1e4}}])
def test_it_drafts_with_the_models_own_noise(kind, processors, llama_folder, stock, tmp_path):
    """At this temperature the noise decides, so even random weights are right."""
    loaded = load(llama_folder, head=reference(kind, stock).write(tmp_path))
    options = {"temp": 1000, "seed": 3, **processors}
    result = drafting(loaded, 20, **options)
    assert result.stats.accepted >= 14
    assert result.tokens == run(loaded, 20, depth=0, **options).tokens


def test_the_context_follows_accepted_drafts(llama_folder, stock, fitted):
    drafter = reference("dflash", stock)
    drafter.weights = mx.load(str(fitted / "model.safetensors"))
    result = drafting(load(llama_folder, head=fitted), 45)
    assert result.mixed
    assert_drafts_are(drafter, stock, result)


def test_a_warm_start_drafts_as_a_cold_one(folder, stock, tmp_path):
    loaded, cache = load(folder, head=reference("dspark", stock).write(tmp_path)), PrefixCache()
    first = drafting(loaded, prefix_cache=cache)
    for prompt in ([*PROMPT, *first.tokens, 65, 66], [*PROMPT[:-1], 70, 71]):
        warm = drafting(loaded, 8, prompt, prefix_cache=cache)
        assert warm.last.cached_tokens > 30 and warm.drafts == drafting(loaded, 8, prompt).drafts


@pytest.mark.parametrize("kind", ["dflash", "dflash2"])
def test_a_batch_drafts_as_each_request_does_alone(kind, folder, stock, tmp_path, monkeypatch):
    loaded = load(folder, draft_model=reference(kind, stock).write(tmp_path))
    prompts, propose, batches = [PROMPT, PROMPT[:5]], BlockDrafter.propose, []
    alone = [drafting(loaded, 9, prompt) for prompt in prompts]

    def watched(*arguments):
        drafts = propose(*arguments)
        batches.append([draft.ids for draft in drafts])
        return drafts

    monkeypatch.setattr(BlockDrafter, "propose", watched)
    together = batch_generate(*loaded, prompts, max_tokens=9, drafter="block", depth=15)
    assert together.texts == [result.text for result in alone] and max(map(len, batches)) == 2
    expected = sorted(drafts for result in alone for drafts in result.drafts if drafts)
    assert sorted(drafts for batch in batches for drafts in batch) == expected


def test_its_context_comes_back_from_disk(llama_folder, fitted, tmp_path):
    cache = PrefixCache(path=tmp_path)
    cold = drafting(load(llama_folder, head=fitted), 9, prefix_cache=cache)
    cache.flush()
    warm = drafting(load(llama_folder, head=fitted), 9, prefix_cache=PrefixCache(path=tmp_path))
    assert warm.last.cached_tokens > 30 and warm.drafts == cold.drafts


def test_it_drafts_the_same_on_metal(llama_folder, stock, tmp_path):
    drafter = reference("dflash", stock)
    with (
        gpu_backend("metal", checked=False) as kernels,
        patch("mlx_mtp.loading.load.select_kernels", lambda _: kernels),
    ):
        result = drafting(load(llama_folder, head=drafter.write(tmp_path)), 11, PROMPT[:3])
    assert any(case.op == "attend" and launch for case, launch in kernels.chosen.items())
    assert_drafts_are(drafter, stock, result, PROMPT[:3])


def test_the_memory_estimate_counts_its_caches(llama_folder, fitted):
    def per_token(**drafter):
        memory = Engine(*load(llama_folder, **drafter), 0).memory
        return memory.kv_bytes(1001, Options()) - memory.kv_bytes(1000, Options())

    layers, keys_and_values, float32 = 2, 2 * KV_HEADS * D, 4
    assert per_token(draft_model=fitted) - per_token() == layers * keys_and_values * float32


def test_beside_gemma_the_embeddings_are_scaled(tmp_path, monkeypatch):
    monkeypatch.setattr("block_drafters.H", width := 2 * tiny.WIDTH)
    folder, _ = tiny_families.write(tmp_path, "gemma4_edge")
    stock = mlx_lm.load(str(folder))
    decoder = stock[0].get("language_model", stock[0]).model
    table = decoder.embed_tokens.weight
    drafter = Reference("dflash", table, table, embedding_scale=width**0.5)
    written = drafter.write(tmp_path / "drafter", hidden_size=width)
    result = drafting(load(folder, draft_model=written), 12)
    assert result.tokens == run_mlx_lm(stock, 12).tokens
    assert_drafts_are(drafter, stock, result)


def test_each_flag_takes_each_kind(llama_folder, fitted, tmp_path):
    bare = tiny.write_llama(tmp_path / "bare", head=False)
    small = tiny.write_llama(tmp_path / "small", head=False, num_hidden_layers=1)
    kinds = {"head": llama_folder / "mtp.safetensors", "drafters": fitted, "draft_model": small}
    for option in ("head", "draft_model"):
        for kind, name in kinds.items():
            attachment = load(bare, **{option: name})[0].mtp
            assert [each for each in kinds if getattr(attachment, each)] == [kind]
    with pytest.raises(MTPError, match="the same kind"):
        load(bare, head=fitted, draft_model=fitted)
    (tmp_path / "a.ini").write_text(f"model-draft = {fitted}\nspec-type = draft-dflash\nn = 9")
    flags = "--models-preset", tmp_path / "a.ini", "--depth", 3, "--trace", tmp_path / "trace"
    assert mlx_mtp("generate", "--model", bare, *flags).status == 0
    assert '"block"' in (tmp_path / "trace").read_text()


def test_beside_a_quantised_model_it_is_quantised(llama_folder, fitted, tmp_path):
    loaded = load(tiny.convert(llama_folder, tmp_path / "model", bits=8, head=False), head=fitted)
    assert loaded[0].mtp.drafters["block"].layers[0].mlp.up_proj.bits == 8
    result = drafting(loaded, 13)
    assert result.stats.accepted >= 5 and result.tokens == run(loaded, 13, depth=0).tokens


def test_it_never_runs_in_float16(stock, tmp_path):
    folder = tiny.write_llama(tmp_path / "model", dtype=mx.float16, head=False)
    loaded = load(folder, head=reference("dflash2", stock).write(tmp_path / "drafter"))
    parameters = tree_flatten(loaded[0].mtp.drafters["block"].parameters())
    assert {a.dtype for _, a in parameters} == {mx.bfloat16}
    assert drafting(loaded, 8).stats.drafted


def test_a_shipped_mask_embedding_is_preferred(llama_folder, stock, tmp_path):
    drafter, row = reference("dflash", stock), mx.linspace(-1, 1, tiny.WIDTH)
    mx.save_safetensors(str(drafter.write(tmp_path) / "mask_embedding.safetensors"), {"row": row})
    drafter.embedding[MASK] = row
    assert_drafts_are(drafter, stock, drafting(load(llama_folder, head=tmp_path), 12))


@pytest.mark.parametrize(
    ("config", "cause", "cure"),
    [
        ({"hidden_size": 128}, "width of 128, not 64", "--draft-model"),
        ({"vocab_size": 999}, "vocabulary of 999", "--draft-model"),
        ({"num_target_layers": 36}, "depth of 36", "--draft-model"),
        ({"target_layer_ids": [0, 7]}, "layers [0, 7]", "--draft-model"),
        ({"intermediate_size": 64}, "belongs to another model", "--draft-model"),
        ({"markov_head_type": "rnn"}, "markov_head_type is 'rnn'", "name a DFlash"),
        ({"dflash_config": {"selected_prefix_size": 4}}, "not supported", "name a DFlash"),
        ({"architectures": ["Eagle3DraftModel"]}, "Eagle3DraftModel", "name a DFlash"),
        ({"block_size": "7"}, "block_size is '7'", "fetch it again"),
        ({"mask_token_id": None}, "lacks 'mask_token_id'", "fetch it again"),
    ],
)
def test_a_drafter_that_does_not_fit_is_refused(llama_folder, stock, tmp_path, config, cause, cure):
    folder = reference("dspark", stock).write(tmp_path, **config)
    mlx_mtp("generate", "--model", llama_folder, "--head", folder).assert_refused(cause, cure)


def test_the_wrong_flag_for_it_is_refused(llama_folder, fitted):
    mlx_mtp("generate", "--model", fitted).assert_refused("not a model", "--draft-model")
    without = mlx_mtp("generate", "--model", llama_folder, "--drafter", "block")
    without.assert_refused("no block drafter", "--draft-model")


REPO = "z-lab/Qwen3.8-27B-DFlash2"


@pytest.fixture
def known(llama_folder, fitted, hub, tmp_path):
    """A model whose name has a published drafter."""
    hub.repos[REPO] = fitted
    return shutil.copytree(llama_folder, tmp_path / "Qwen3.8-27B-MLX-4bit")


def test_a_published_drafter_is_named_then_fetched_then_used(known, hub, fitted):
    def generate(*flags):
        result = mlx_mtp("generate", "--model", known, "-m", 4, *flags)
        assert result.status == 0, result.err
        return result.err

    size = (fitted / "model.safetensors").stat().st_size
    report = json.loads(mlx_mtp("inspect", "--json", known).out)
    assert report["block_drafter"] == {"repo": REPO, "bytes": size, "downloaded": False}
    assert f"{REPO} ({size / 1e3:.1f} kB); --draft-model auto" in generate() and not hub.fetched
    generate("--draft-model", "auto", "--drafter", "block")
    assert f"Drafting with {REPO}" in generate("--drafter", "block")
    assert REPO not in generate("--draft-model", "none")


def test_a_downloaded_drafter_gives_way_to_the_context(known, caplog):
    load(known, draft_model="auto")
    assert load(known)[0].mtp.drafters
    with caplog.at_level(logging.INFO, "mlx_mtp"):
        assert not load(known, memory_limit=5_000_000)[0].mtp.drafters
    assert "little memory" in caplog.text


def test_a_misfit_is_not_downloaded_and_an_unknown_model_has_none(
    llama_folder, stock, hub, tmp_path
):
    hub.repos["some/drafter"] = reference("dflash", stock).write(tmp_path, hidden_size=128)
    with pytest.raises(MTPError, match="width of 128"):
        load(llama_folder, head="some/drafter")
    assert "model.safetensors" not in hub.fetched
    with pytest.raises(MTPError, match="no drafter is known"):
        load(llama_folder, draft_model="auto")
