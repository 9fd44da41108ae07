"""Random trees of drafts give plain decoding's text, and leave its caches."""

import random
from itertools import islice

import families
import mlx.core as mx
import mlx_lm
import numpy as np
import pytest
import tiny
from batches import Batch
from block_drafters import Reference
from mlx_lm.models.cache import make_prompt_cache
from scripted import assert_cache_holds, run, run_mlx_lm, stream, text
from tiny import PROMPT

import mlx_mtp
from mlx_mtp.drafters import Draft, TreeBudget
from mlx_mtp.drafters.trees import grow, top_candidates

COUNT = 40


def random_trees(reply, prompt=PROMPT, seed=0):
    """A drafter whose guesses part from `reply` at random places. The best is seldom the first."""
    draw = random.Random(seed)

    def drafter(tokens, depth):
        coming = (reply[len(tokens) - len(prompt) :] + [0] * depth)[:depth]
        rights = [draw.randint(0, depth) for _ in range(draw.randint(1, 6))]
        return [coming[:n] + draw.choices(range(65, 69), k=draw.randint(0, 3)) for n in rights]

    return drafter


def took_a_side_branch(result):
    return any(
        cycle.parents
        and cycle.drafts[: cycle.accepted] != result.tokens[cycle.position :][: cycle.accepted]
        for cycle in result.stats.trace
    )


def assert_as_plain(loaded, exact=False, **options):
    plain = run(loaded, COUNT, depth=0, **options)
    ours = run(loaded, COUNT, depth=12, drafter=random_trees(plain.tokens), **options)
    assert (ours.tokens, ours.text) == (plain.tokens, plain.text) and took_a_side_branch(ours)
    np.testing.assert_allclose(ours.logprobs, plain.logprobs, atol=0 if exact else 2e-3, rtol=0)


@pytest.mark.parametrize(
    "options",
    [
        {},
        {"temp": 1.5, "top_k": 9, "seed": 1, "presence_penalty": 0.5, "xtc_probability": 0.5},
        {"temp": 1.0, "seed": 2, "logits_processors": [lambda seen, x: x * (1 + seen[-1] % 2)]},
        {"kv_bits": 8, "quantized_kv_start": 45},
    ],
    ids=["greedy", "sampled", "stateful", "quantised"],
)
def test_llama_and_qwen(loaded, options):
    assert_as_plain(loaded, **options)


@pytest.mark.parametrize("name", ["qwen3_next", "gemma4", "glm4_moe", "deepseek_v3"])
def test_other_families(name):
    assert_as_plain(families.loaded(name))


@pytest.mark.parametrize("name", ["qwen3_next", "gemma4"])
def test_the_reference_operations(name):
    folder, _ = families.folders(name)
    assert_as_plain(mlx_mtp.load(folder, head=False, kernels="stock"))


@pytest.mark.parametrize("name", ["llama", "qwen3_5_moe", "gemma4"])
def test_our_cpu_kernels_give_a_tree_the_bits_of_plain_decoding(name, llama_folder):
    model, tokenizer = mlx_mtp.load(llama_folder) if name == "llama" else families.load(name)
    if model.mtp.kernels.name != "cpu":
        pytest.skip("only the CPU kernels promise this")
    model.set_dtype(mx.bfloat16)
    assert_as_plain((model, tokenizer), exact=True)


def test_a_cache_that_takes_no_tree_verifies_the_first_chain():
    loaded = families.loaded("nemotron_h")
    plain = run(loaded, COUNT, depth=0)
    ours = run(loaded, COUNT, depth=12, drafter=random_trees(plain.tokens))
    assert ours.tokens == plain.tokens and ours.mixed
    assert not any(cycle.parents for cycle in ours.stats.trace)


def test_a_batch_of_trees_and_chains(loaded):
    batch, prompts = Batch(loaded), [text(seed, 5 + seed) for seed in range(3)]
    replies = [run(loaded, 20, prompt, depth=0).tokens for prompt in prompts]
    drafters = [*map(random_trees, replies[:2], prompts), "mtp"]
    requests = [
        batch.add(p, 20, depth=6, drafter=d) for p, d in zip(prompts, drafters, strict=True)
    ]
    batch.finish()
    assert [*map(batch.tokens, requests)] == replies


@pytest.mark.parametrize("name", ["qwen3_next", "gemma4"])
def test_only_the_tokens_sent_stay_in_the_caches(name):
    loaded, stock = families.loaded(name), families.stock(name)
    reply = run_mlx_lm(stock, COUNT).tokens
    for taken in range(2, 20, 3):
        caches = make_prompt_cache(loaded[0])
        responses = stream(loaded, depth=12, drafter=random_trees(reply), prompt_cache=caches)
        assert [response.token for response in islice(responses, taken)] == reply[:taken]
        responses.close()
        assert_cache_holds(caches, stock[0], PROMPT + reply[:taken])


@pytest.mark.parametrize("width", [9, 5000, 49152])
def test_the_candidates_are_the_best_tokens(width):
    logits = np.random.default_rng(0).standard_normal((3, width), np.float32)
    logits[0, :20] += 9  # all in one chunk
    tokens, scores = map(np.array, top_candidates(mx.array(logits), None, 16))
    np.testing.assert_array_equal(np.sort(tokens), np.sort(logits.argsort()[:, -16:]))
    np.testing.assert_array_equal(scores, np.take_along_axis(logits, tokens.astype(int), -1))


def test_the_likeliest_path_is_the_first_rows():
    draft = Draft.of([[1], [2], [1, 3], [2, 5], [1, 4], [1, 3, 6]])
    assert draft.ids == [1, 3, 6, 4, 2, 5] and draft.tree.parents == (-1, 0, 1, 2, 1, 0, 5)
    assert draft.first_chain().ids == [1, 3, 6]


def test_a_tree_grows_deep_where_the_drafter_is_sure_and_stops_where_it_does_not_pay():
    def grown(lead, price):
        def children(paths):
            return [np.arange(4)] * len(paths), [np.array([lead, 0, 0, 0.0])] * len(paths)

        chances = grow(children, TreeBudget([price * n for n in range(1, 9)], price, 1.0))
        return max(map(len, sorted(chances, key=chances.get)[-8:]))

    assert (grown(9, 0), grown(0, 0), grown(0, 0.3)) == (8, 2, 1)


def test_a_draft_models_tree_holds_what_it_would_say_alone(llama, llama_folder):
    draft = mlx_mtp.load(llama_folder, head=False)[0]
    draft.layers[0].mlp.down_proj.weight *= -3
    options = {"draft_model": draft, "drafter": "model", "depth": 15}
    chains, trees = run(llama, 60, **options), run(llama, 60, tree=True, **options)
    assert trees.tokens == chains.tokens and trees.stats.cycles < chains.stats.cycles
    for cycle in [cycle for cycle in trees.stats.trace if cycle.parents][:3]:
        paths = {-1: []}
        for index, parent in enumerate(cycle.parents):
            paths[index] = [*paths[parent], cycle.drafts[index]]
            if parent == index - 1:  # a first child, which is the likeliest
                said = PROMPT + trees.tokens[: cycle.position] + paths[parent]
                assert cycle.drafts[index] == draft(mx.array([said]))[0, -1].argmax().item()


@pytest.mark.parametrize("kind", ["dflash", "dflash2", "dspark"])
@pytest.mark.parametrize("options", [{}, {"temp": 1000, "seed": 3}], ids=["greedy", "noisy"])
def test_a_block_drafters_tree_begins_as_its_chain(kind, options, llama_folder, tmp_path):
    stock = mlx_lm.load(str(llama_folder))[0]
    drafter = Reference(kind, stock.model.embed_tokens.weight, stock.lm_head.weight)
    loaded = mlx_mtp.load(llama_folder, head=drafter.write(tmp_path))
    bias = dict.fromkeys(range(65, 69), 1e5 if options else 0)
    options = options | {"drafter": "block", "depth": 15, "logit_bias": bias}
    chains, trees = run(loaded, 20, **options), run(loaded, 20, tree=True, **options)
    assert trees.tokens == chains.tokens
    if options.get("temp"):  # at which the noise decides, so even random weights are right
        assert trees.stats.accepted >= 12
    else:
        assert len(trees.drafts[0]) == 15
        first = trees.stats.trace[0]
        shared = next(
            n for n, parent in enumerate([*(first.parents or []), None]) if parent != n - 1
        )
        assert first.drafts[:shared] == chains.drafts[0][:shared] and shared


def test_a_copy_joins_a_tree_as_one_more_branch(llama, llama_folder):
    draft = mlx_mtp.load(llama_folder, head=False)[0]
    draft.model.norm.weight *= -1
    draft.lm_head.weight *= 0.01
    prompt = text(0, 60)

    def copy(history, logits):
        return logits + 1e4 * (mx.arange(tiny.VOCAB) == prompt[len(history) - len(prompt)])

    options = {"drafter": "auto", "depth": 8, "tree": True, "logits_processors": [copy]}
    ours = run(llama, 50, prompt, draft_model=draft, **options)
    assert {cycle.drafter for cycle in ours.stats.trace if cycle.drafts} == {"model"}
    assert ours.stats.accepted > 30


@pytest.mark.parametrize("options", [{}, {"temp": 1.0, "seed": 1, "presence_penalty": 0.5}])
def test_a_heads_runners_up_are_leaves_beside_its_chain(loaded, options):
    chains, trees = run(loaded, depth=3, **options), run(loaded, depth=12, tree=True, **options)
    assert trees.tokens == chains.tokens and trees.stats.cycles < chains.stats.cycles
    first = trees.stats.trace[0]
    assert options or first.drafts[: min(3, first.depth)] == chains.drafts[0][: first.depth]
    assert all(parent < first.depth for parent in first.parents or ())
