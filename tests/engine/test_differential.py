"""Whatever the family, drafter, sampler, cache, batch and interruption, the text is mlx-lm's.

Where mlx-lm has no answer, as with our seeds, it is that of plain decoding alone.
"""

import itertools
import random
import time
from types import SimpleNamespace

import families
import mlx_lm
import numpy as np
import pytest
from batches import Batch
from block_drafters import KINDS, Reference
from eagle import Eagle
from mlx_lm.models.cache import make_prompt_cache
from scripted import Run, assert_cache_holds, run, run_mlx_lm, text

import mlx_mtp
from mlx_mtp.engine import Request, scheduler

SYSTEM, REQUESTS = text(0, 40), 20
SAMPLERS = [
    {},
    {},
    {"temp": 1.5, "top_k": 9},
    {"temp": 8.0, "top_p": 0.9, "presence_penalty": 0.5},
    {"temp": 1.0, "logits_processors": [lambda _, logits: logits * 0.7], "stop": "E"},
]


def with_every_drafter(name, draw, request, tmp_path):
    """The model with a head, a drafter of its layers and a draft model; and as mlx-lm loads it."""
    if name in ("llama", "qwen"):
        folder, head = request.getfixturevalue(f"{name}_folder"), None
    else:
        folder, head = families.folders(name)
    stock = mlx_lm.load(str(folder))
    language = stock[0].get("language_model", stock[0])
    table, block = language.model.embed_tokens.weight, "none"
    if name == "qwen":
        block = Eagle("speculators, 3.1", taps=(0, 2)).write(tmp_path)
    elif name != "gemma4":  # which is wider than the tiny block drafters
        block = Reference(draw.choice([*KINDS]), table, language.lm_head.weight).write(tmp_path)
    loaded = mlx_mtp.load(folder, head=None if head == folder else head, draft_model=block)
    loaded[0].mtp.draft_model = draft = mlx_mtp.load(folder, head=False)[0]
    draft.layers[0].input_layernorm.weight *= -2  # so that it is wrong now and then
    return loaded, stock


@pytest.mark.parametrize("name", ["llama", "qwen", "gemma4", "glm4_moe"])
def test_nothing_changes_the_text(name, request, tmp_path, monkeypatch):
    draw = random.Random(name)
    loaded, stock = with_every_drafter(name, draw, request, tmp_path / "block")
    drafters = ["auto", "mtp", "model", "ngram", *loaded[0].mtp.drafters]
    # The controller's choices are then the same in every run.
    clock = SimpleNamespace(perf_counter=itertools.count().__next__, sleep=time.sleep)
    monkeypatch.setattr(scheduler, "time", clock)
    # Memory that runs short at random, so that requests wait and are preempted anywhere.
    memory = SimpleNamespace(holds=lambda *_: draw.random() > 0.15, make_way=lambda _: None)
    batch = Batch(loaded, memory=memory)
    stores = [mlx_mtp.PrefixCache(), mlx_mtp.PrefixCache(0, tmp_path / "disk")]
    calls, preempted, preempt = {}, [], Request.preempt
    monkeypatch.setattr(Request, "preempt", lambda own: preempted.append(own) or preempt(own))

    def arrive():
        earlier = [own.prompt + batch.tokens(own) for own in calls if len(own.prompt) < 60]
        prompt = draw.choice([[], SYSTEM, SYSTEM, *earlier[-2:]]) + text(
            draw.random(), draw.choice([1, 2, 9])
        )
        sampling, cache = (
            draw.choice(SAMPLERS),
            draw.choice([{}, *[{"prefix_cache": s} for s in stores]]),
        )
        if name in ("llama", "qwen") and draw.random() < 0.25:
            sampling = sampling | {"kv_bits": 8, "quantized_kv_start": draw.choice([0, 45])}
        fixed = {"seed": draw.randrange(99), "prefill_step_size": draw.choice([7, 64]), **sampling}
        free = {
            "drafter": drafters[len(calls) % len(drafters)],
            "depth": draw.choice([2, 4, 4, "auto"]),
            "tree": bool(len(calls) % 2) or None,
        }
        count = draw.choice([1, 6, 12, 20])
        calls[batch.add(prompt, count, **fixed, **free, **cache)] = count, fixed, sampling, cache

    while len(calls) < REQUESTS or batch.scheduler.busy:
        if len(calls) < REQUESTS and draw.random() < 0.5:
            arrive()
        if calls and draw.random() < 0.04:
            draw.choice([*calls]).close()
        batch.step(hang_up=lambda: draw.random() < 0.02)
        stores[1].flush()

    assert preempted and not batch.errors
    for own, (count, options, sampling, cache) in calls.items():
        if not (ours := batch.tokens(own)):
            continue
        if sampling:
            cold = {"prefix_cache": mlx_mtp.PrefixCache(0)} if cache else {}
            expected = run(loaded, count, own.prompt, depth=0, **options, **cold)
        else:
            expected = run_mlx_lm(stock, count, own.prompt)
        assert ours == expected.tokens[: len(ours)]
        if "kv_bits" not in options:  # a tiny model's tokens hardly show a wrong entry in a cache
            logprobs = Run(batch.responses[own]).logprobs
            np.testing.assert_allclose(logprobs, expected.logprobs[: len(ours)], atol=5e-3)
        if batch.responses[own][-1].finish_reason:
            assert Run(batch.responses[own]).text == expected.text
    ends = [own[-1] for own in batch.responses.values() if own]
    used = {cycle.drafter for end in ends for cycle in end.stats.trace}
    assert used >= set(drafters) - {"auto", "ngram"}
    assert any(end.stats.accepted for end in ends) and any(end.cached_tokens for end in ends)


@pytest.mark.parametrize("drafter", ["mtp", "model"])
def test_a_prompt_cache_is_settled_wherever_its_request_leaves_a_batch(loaded, stock, drafter):
    draw, batch, caches = random.Random(0), Batch(loaded), {}
    for seed in range(8):
        options = {"prompt_cache": make_prompt_cache(loaded[0]), "drafter": drafter}
        own = batch.add(text(seed, 3 + seed), 12, draft_model=loaded[0], **options)
        caches[own] = options["prompt_cache"]
    while batch.scheduler.busy:
        batch.step(hang_up=lambda: draw.random() < 0.15)
    assert len({len(batch.tokens(own)) for own in caches}) > 3
    for own, cache in caches.items():
        assert_cache_holds(cache, stock[0], own.prompt + batch.tokens(own))
