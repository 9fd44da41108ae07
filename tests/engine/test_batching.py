"""One seed gives one text, alone or in any batch."""

import gc
import itertools
import math
import random
import signal
import tracemalloc
import weakref
from types import SimpleNamespace

import families
import mlx.core as mx
import mlx_lm
import numpy as np
import pytest
import tiny
from batches import Batch, NeverDrafts
from mlx_lm.models.cache import make_prompt_cache
from scripted import Run, assert_cache_holds, held_bytes, run, text

import mlx_mtp
from mlx_mtp.api import make_request
from mlx_mtp.cache import Caches
from mlx_mtp.engine import MemoryBudget, Request, prefill, scheduler
from mlx_mtp.models import Target

SYSTEM = text(0, 48)


@pytest.fixture
def passes(monkeypatch):
    """The query lengths of each pass of the model."""
    seen, forward = [], Target.forward

    def watched(target, segments, *more, **options):
        seen.append([len(segment.tokens) for segment in segments])
        return forward(target, segments, *more, **options)

    monkeypatch.setattr(Target, "forward", watched)
    return seen


def random_call(draw, quantisable):
    prompt = SYSTEM * (draw.random() < 0.4) + text(draw.random(), draw.choice([1, 2, 9, 40]))
    options = {"depth": draw.choice([0, 1, 4, "auto"]), "prefill_step_size": draw.choice([7, 64])}
    options["drafter"] = draw.choice(["auto", "mtp", "ngram"])
    options |= draw.choice([{}, {"temp": 1.5, "top_k": 9}, {"temp": 1.0, "presence_penalty": 0.5}])
    options |= draw.choice([{}, {}, {"stop": "E"}, {"logits_processors": [lambda _, x: x * 0.7]}])
    if quantisable and draw.random() < 0.3:
        options |= {"kv_bits": 8, "quantized_kv_start": draw.choice([0, 12, 45])}
    return prompt, draw.randint(1, 20), options | {"seed": draw.randrange(99)}


def assert_same_in_any_batch(loaded, seed, passes, quantisable=True, exact=False):
    draw, batch, calls = random.Random(seed), Batch(loaded), {}
    cache = mlx_mtp.PrefixCache()
    while len(calls) < 10:
        if draw.random() < 0.5:
            prompt, count, options = random_call(draw, quantisable)
            shared = {"prefix_cache": cache} if draw.random() < 0.6 else {}
            calls[batch.add(prompt, count, **options, **shared)] = prompt, count, options, shared
        if calls and draw.random() < 0.08:
            draw.choice([*calls]).close()
        batch.step()
    batch.finish()
    assert not batch.errors and max(map(len, passes)) >= 3
    for request, (prompt, count, options, shared) in calls.items():
        cold = {"prefix_cache": mlx_mtp.PrefixCache(0)} if shared else {}
        alone, ours = (
            run(loaded, count, prompt, **options | cold | {"depth": 0}),
            batch.tokens(request),
        )
        assert ours == alone.tokens[: len(ours)]
        if ours and batch.responses[request][-1].finish_reason:
            assert Run(batch.responses[request]).text == alone.text
        if ours and exact:
            together = Run(batch.responses[request]).logprobs
            np.testing.assert_array_equal(together, alone.logprobs[: len(ours)])
    assert any(own[-1].stats.accepted for own in batch.responses.values() if own)


@pytest.mark.parametrize("seed", range(3))
def test_random_arrivals_and_hang_ups(loaded, seed, passes):
    assert_same_in_any_batch(loaded, seed, passes)


@pytest.mark.parametrize("name", ["qwen3_5_moe", "qwen3_next", "gemma4", "glm4_moe"])
def test_in_the_other_families(name, passes):
    assert_same_in_any_batch(families.loaded(name), 2, passes, name.startswith("qwen"))


@pytest.mark.parametrize("write", [tiny.write_llama, tiny.write_qwen])
@pytest.mark.parametrize("bits", [None, 4])
def test_in_bfloat16_our_cpu_kernels_give_the_same_bits(write, bits, tmp_path, passes):
    folder = write(tmp_path / "model", dtype=mx.bfloat16)
    loaded = mlx_mtp.load(tiny.convert(folder, tmp_path / "4", bits=bits) if bits else folder)
    if loaded[0].mtp.kernels.name != "cpu":
        pytest.skip("only the CPU kernels promise this")
    assert_same_in_any_batch(loaded, 2, passes, exact=True)


@pytest.mark.parametrize("name", ["qwen3_5_moe", "gemma4"])
def test_so_they_do_with_experts_and_sliding_windows(name, passes):
    model, tokenizer = families.load(name)
    if model.mtp.kernels.name != "cpu":
        pytest.skip("only the CPU kernels promise this")
    model.set_dtype(mx.bfloat16)
    model.mtp.head.set_dtype(mx.bfloat16)
    assert_same_in_any_batch((model, tokenizer), 2, passes, quantisable=False, exact=True)


def test_the_head_drafts_for_a_batch_what_it_drafts_alone(loaded, passes):
    batch, calls = Batch(loaded), [(text(seed, 9 + seed), 1 + seed) for seed in range(3)]
    requests = [batch.add(prompt, 20, depth=depth) for prompt, depth in calls]
    batch.finish()
    assert [2, 3, 4] in passes
    for request, (prompt, depth) in zip(requests, calls, strict=True):
        assert Run(batch.responses[request]).drafts == run(loaded, 20, prompt, depth=depth).drafts


def test_one_requests_error_touches_no_other(loaded):
    def failing(history, logits):
        return logits if len(history) < 12 else 1 / 0

    def overflowing(history, logits):
        return logits * (1 if len(history) < 12 else math.inf)

    def leaving(done, total):
        raise InterruptedError

    class BrokenGrammar:
        def __call__(self, history, logits):
            return logits

        def follow(self, position, token):
            raise LookupError

        def forced_tokens(self):
            return []

    batch, prompt = Batch(loaded, 5), text(1, 9)
    bad = [batch.add(prompt, logits_processors=[fault]) for fault in (failing, overflowing)]
    bad.append(batch.add(prompt, prompt_progress_callback=leaving))
    bad.append(batch.add(prompt, drafter="auto", logits_processors=[BrokenGrammar()]))
    good = batch.add(prompt)
    batch.finish()
    kinds = ZeroDivisionError, mlx_mtp.MTPError, InterruptedError, LookupError
    assert all(isinstance(batch.errors[r], kind) for r, kind in zip(bad, kinds, strict=True))
    assert good not in batch.errors and batch.tokens(good) == run(loaded, 12, prompt).tokens


def test_an_error_is_raised_even_in_the_step_that_ends_the_batch(llama):
    def failing(history, logits):
        return logits if len(history) != 8 else 1 / 0

    options = {"max_tokens": [9, 4], "depth": 0, "logits_processors": [failing]}
    with pytest.raises(ZeroDivisionError):
        mlx_mtp.batch_generate(*llama, [text(0, 5), text(1, 9)], **options)


@pytest.fixture
def slow_layers(monkeypatch):
    """Each layer of a prefill takes as long as may pass between two steps."""
    clock = SimpleNamespace(perf_counter=itertools.count(step=scheduler.PREFILL_SECONDS).__next__)
    monkeypatch.setattr(prefill, "time", clock)


def test_others_go_on_between_the_layers_of_a_long_chunk(qwen, passes, slow_layers):
    batch = Batch(qwen, interactive=True)
    stream = batch.add(text(1, 5), 100)
    while not stream.reply.sent:
        batch.step()
    long, before = batch.add(text(2, 900)), stream.reply.sent
    for _ in range(3):
        batch.step()
    assert [512] in passes and long.position == 0 and stream.reply.sent >= before + 3
    short = batch.add(text(3, 30), 2)
    while not short.finished:
        batch.step()
    assert long.prefill_left
    batch.finish()
    assert [128] in passes  # since its layers were slow
    assert batch.tokens(long) == run(qwen, 12, text(2, 900)).tokens


@pytest.mark.parametrize("layers", [1, 3])
def test_a_chunk_that_is_given_up_is_not_finished(qwen, qwen_folder, slow_layers, layers):
    batch, caches, prompt = Batch(qwen), make_prompt_cache(qwen[0]), text(2, 400)
    request = batch.add(prompt, prompt_cache=caches, prefill_step_size=100)
    while request.position < 100:
        batch.step()
    for _ in range(2 + layers):
        batch.step()
    assert request.position == 100 < request.caches.length
    request.close()
    assert_cache_holds(caches, mlx_lm.load(str(qwen_folder))[0], prompt[:100])


def test_a_lone_prompt_is_read_in_mlx_lms_chunks(llama, passes):
    batch = Batch(llama, interactive=True)
    batch.add(text(0, 1800), 1, prefill_step_size=1024)
    batch.finish()
    assert passes == [[512], [1024], [263], [1]]


def test_a_stream_of_short_prompts_does_not_starve_a_long_one(llama, slow_layers):
    batch = Batch(llama, interactive=True)
    long = batch.add(text(0, 300), 1)
    for seed in range(50):
        batch.add(text(seed, 70), 1)
        batch.step()
    assert long.finished and batch.scheduler.waiting


def test_a_request_that_waits_holds_little_more_than_its_prompt(llama):
    batch, prompt = Batch(llama), text(0, 2000)
    batch.add(prompt, drafter="auto")
    tracemalloc.start()
    batch.add(prompt, drafter="auto")
    size, _ = tracemalloc.get_traced_memory()
    tracemalloc.stop()
    assert size < 50 * len(prompt)


def test_an_idle_scheduler_holds_no_request(llama):
    batch = Batch(llama)
    ended, left = (weakref.ref(batch.add(text(1, 5), count)) for count in (4, 99))
    while not batch.responses[ended()] or not ended().finished:
        batch.step()
    batch.scheduler.close()
    batch.responses.clear()
    assert ended() is None and left() is None


@pytest.mark.parametrize("ending", ["limit", "hang-up in a chunk", "processor", "pass"])
def test_a_request_frees_its_caches_without_the_garbage_collector(
    llama, slow_layers, monkeypatch, ending
):
    """The server runs the collector seldom, and counts that memory as free at once."""
    batch = Batch(llama, memory=SimpleNamespace(make_way=id))
    if ending == "pass":
        monkeypatch.setattr(Caches, "reached", lambda _, layer: 1 / (layer - 2))
    processors = [lambda *_: 1 / 0] * (ending == "processor")
    before = held_bytes()
    gc.disable()
    try:
        request = batch.add(text(0, 600), 2, logits_processors=processors)
        for _ in range(2 if ending == "hang-up in a chunk" else 20):
            batch.step()
        assert request.finished == (ending != "hang-up in a chunk")
        request.close()
        batch.step()
        mx.synchronize()
        assert mx.get_active_memory() - before < 50_000  # one layer's cache is 400 kB
    finally:
        gc.enable()


def test_an_idle_head_does_not_hoard_a_neighbours_prompt(llama):
    def growth(prompt):
        batch = Batch(llama, controller=NeverDrafts(Target(llama[0])))
        idle = batch.add(text(1, 5), 99)
        batch.step()
        before, neighbour = held_bytes(), batch.add(prompt, 1, depth=0, prefill_step_size=256)
        while not neighbour.finished:
            batch.step()
        del neighbour
        batch.responses.clear()
        batch.step()
        assert not idle.finished
        return held_bytes() - before

    assert growth(text(2, 1000)) < growth(text(2, 2)) + 1000 * tiny.WIDTH


@pytest.mark.parametrize("cache_bytes", [0, 2**30])
def test_requests_that_share_a_prefix_compute_it_once(loaded, passes, cache_bytes):
    batch, cache, shared = Batch(loaded), mlx_mtp.PrefixCache(cache_bytes), text(0, 200)
    prompts = [shared + text(1, 9), shared + text(2, 5), shared + text(1, 9)]
    requests = [batch.add(prompt, 6, prefix_cache=cache) for prompt in prompts]
    batch.finish()
    assert sum(map(sum, passes)) < 300
    for request, prompt in zip(requests, prompts, strict=True):
        assert Run(batch.responses[request]).drafts == run(loaded, 6, prompt).drafts
        assert batch.tokens(request) == run(loaded, 6, prompt).tokens


def budget_for(loaded, tokens):
    """Room for the caches of requests of these lengths, and little more."""
    target = Target(loaded[0])
    request = make_request(target, loaded[1], [1, 1], {})
    memory = MemoryBudget(target, request, held_bytes(), 0)
    memory.free = sum(memory.kv_bytes(count, request.options) for count in tokens)
    return memory


def test_what_does_not_fit_waits(qwen, passes):
    batch = Batch(qwen, memory=budget_for(qwen, [20, 20, 100]))
    requests = [batch.add(text(seed, 2), 12) for seed in range(4)]
    batch.finish()
    assert max(map(len, passes)) == 3 and all(len(batch.tokens(r)) == 12 for r in requests)


@pytest.mark.parametrize("options", [{}, {"kv_bits": 8, "quantized_kv_start": 9}])
def test_a_request_that_is_preempted_goes_on_with_the_same_text(
    loaded, passes, monkeypatch, options
):
    monkeypatch.setattr(scheduler, "ADMISSION_LOOKAHEAD", 0)
    memory = budget_for(loaded, [20, 20])
    memory.kv_bytes = lambda tokens, _: memory.free * tokens // 50
    memory.activation_bytes = lambda *_: 0
    batch, options = Batch(loaded, memory=memory), {"temp": 1.0, "seed": 1, **options}
    requests = [batch.add(text(seed, 5), 40, **options) for seed in range(2)]
    batch.finish()
    assert max(map(len, passes)) == 2 and max(map(max, passes)) > 9  # its reply was read again
    for seed, request in enumerate(requests):
        assert batch.tokens(request) == run(loaded, 40, text(seed, 5), **options).tokens


def test_batch_generate_gives_what_mlx_lms_gives(loaded, stock, passes):
    prompts = [text(seed, size) for seed, size in enumerate([3, 30, 11, 1, 7])]
    given = {"max_tokens": [9, 4, 12, 1, 6], "return_token_ids": True, "return_logprobs": True}
    given |= {"return_prompt_caches": True, "completion_batch_size": 3, "prefill_batch_size": 2}
    theirs = mlx_lm.batch_generate(*stock, prompts, **given)
    ours = mlx_mtp.batch_generate(*loaded, prompts, depth=2, **given)
    assert (ours.texts, ours.token_ids) == (theirs.texts, theirs.token_ids)
    assert max(map(len, passes)) == 3 and [3, 3, 3] in passes
    assert ours.stats.generation_tokens == theirs.stats.generation_tokens
    alone = [
        run(loaded, n, p, depth=2).stats for n, p in zip(given["max_tokens"], prompts, strict=True)
    ]
    assert [ours.stats.by_prompt[n].accepted for n in range(5)] == [own.accepted for own in alone]
    assert ours.stats.drafted == sum(own.drafted for own in alone) > ours.stats.accepted > 0
    assert ours.stats.prompt_tps > 0 < ours.stats.generation_tps
    for index, prompt in enumerate(prompts):
        assert ours.logprobs[index] == pytest.approx(theirs.logprobs[index], abs=1e-3)
        assert_cache_holds(ours.caches[index], stock[0], prompt + ours.token_ids[index])
    later = [[65, 66]] * len(prompts)
    again = mlx_mtp.batch_generate(*loaded, later, ours.caches, 5).texts
    assert again == mlx_lm.batch_generate(*stock, later, theirs.caches, 5).texts
    assert again == mlx_mtp.batch_generate(*loaded, later, ours.caches, 5).texts


def test_batch_generate_takes_texts_and_a_seed_for_each(llama):
    ours = mlx_mtp.batch_generate(*llama, ["abc", "abc"], max_tokens=9, temp=2.0, seed=[1, 2])
    alone = [mlx_mtp.generate(*llama, "abc", max_tokens=9, temp=2.0, seed=n) for n in (1, 2)]
    assert ours.texts == alone and alone[0] != alone[1]
    with pytest.raises(mlx_mtp.MTPError, match="1 entries for 2 prompts"):
        mlx_mtp.batch_generate(*llama, ["a", "b"], [make_prompt_cache(llama[0])])


def test_batch_generate_names_the_prompt_that_was_bad(llama):
    def overflow(tokens, logits):
        return logits * (float("nan") if tokens[0] == ord("b") else 1)

    for prompts, given, message in [
        (["a", "", "c"], {}, r"^prompts\[1\]: the prompt is empty"),
        (["a", "c", "b"], {"logits_processors": [overflow]}, r"^prompts\[2\]: the logits"),
        (["a"], {"temp": -1}, "^temp is -1"),
    ]:
        with pytest.raises(mlx_mtp.MTPError, match=message):
            mlx_mtp.batch_generate(*llama, prompts, **given)


def test_one_prompt_cache_may_serve_every_prompt_of_a_batch(loaded, stock):
    run(loaded, 1, SYSTEM, prompt_cache=(cache := make_prompt_cache(loaded[0])))
    prompts = [text(seed, 4 + seed) for seed in range(3)]
    ours = mlx_mtp.batch_generate(*loaded, prompts, [cache] * 3, 9, depth=2)
    assert ours.texts == mlx_lm.batch_generate(*stock, prompts, [cache] * 3, 9).texts


def test_a_long_list_of_prompts_is_checked_first_and_then_held_a_few_at_a_time(
    llama, passes, monkeypatch
):
    alive, counts, init = weakref.WeakSet(), [], Request.__init__

    def counted(request, *arguments):
        init(request, *arguments)
        alive.add(request)
        counts.append(len(alive))

    monkeypatch.setattr(Request, "__init__", counted)
    prompts = [text(seed, 3) for seed in range(30)]
    options = {"max_tokens": 2, "completion_batch_size": 2, "prefill_batch_size": 2}
    with pytest.raises(mlx_mtp.MTPError, match=r"^prompts\[30\]: .*leaves no room"):
        mlx_mtp.batch_generate(*llama, [*prompts, text(0, llama[0].mtp.context_size)], **options)
    assert not passes
    alive.clear()
    counts.clear()
    texts = mlx_mtp.batch_generate(*llama, prompts, **options).texts
    assert max(counts) <= 8
    assert texts[::7] == [run(llama, 2, prompt).text for prompt in prompts[::7]]


def test_ctrl_c_does_not_wait_for_a_batchs_prefill(llama, monkeypatch):
    went_on = []
    monkeypatch.setattr(
        Caches, "reached", lambda *_, **__: went_on.append(signal.raise_signal(signal.SIGINT))
    )
    with pytest.raises(KeyboardInterrupt):
        mlx_mtp.batch_generate(*llama, [SYSTEM])
    assert not went_on
