"""The controller inside the real loop, on a clock that the model's passes drive."""

import logging
from types import SimpleNamespace

import mlx.core as mx
import pytest
import tiny

import mlx_mtp
from mlx_mtp.api import make_request
from mlx_mtp.engine import Request, Scheduler, scheduler
from mlx_mtp.models import Target


@pytest.fixture
def clock(monkeypatch):
    """A pass takes 10 ms, and `per_draft` more for each draft."""
    clock = SimpleNamespace(now=0.0, per_draft=0.0005)
    clock.perf_counter = lambda: clock.now
    begin_pass = Request.begin_pass

    def timed(request, drafter, draft):
        clock.now += 0.01 + clock.per_draft * len(draft)
        return begin_pass(request, drafter, draft)

    monkeypatch.setattr(Request, "begin_pass", timed)
    monkeypatch.setattr(scheduler, "time", clock)
    return clock


def run(loaded, clock, consumer=lambda count: 0, **options):
    tokens, options = [], {"max_tokens": 200, "drafter": "mtp", **options}
    for response in mlx_mtp.stream_generate(*loaded, tiny.PROMPT, **options):
        tokens.append(response.token)
        clock.now += consumer(len(tokens))
    return tokens, response.stats


def test_cheap_drafts_are_used_and_dear_ones_are_not(folder, clock):
    cheap, stats = run(mlx_mtp.load(folder), clock)
    assert stats.cycles < 150
    clock.per_draft = 0.012
    dear, stats = run(mlx_mtp.load(folder), clock)
    assert stats.depths[0] > 0.9 * stats.cycles
    assert cheap == dear
    assert "Drafting did not pay" in stats.summary()


@pytest.mark.parametrize("per_draft", [0.0005, 0.012])
def test_a_consumer_that_stalls_now_and_then_does_not_mislead_it(llama_folder, clock, per_draft):
    clock.per_draft = per_draft
    _, calm = run(mlx_mtp.load(llama_folder), clock)
    _, slowed = run(mlx_mtp.load(llama_folder), clock, lambda count: 30 * (count % 20 == 0))
    assert slowed.cycles == pytest.approx(calm.cycles, rel=0.25)
    assert max(cycle.ms for cycle in slowed.trace) < 200


def test_a_slow_consumer_gets_plain_passes_which_hide_its_time(llama_folder, clock):
    loaded = mlx_mtp.load(llama_folder)
    assert not any(cycle.drafts for cycle in run(loaded, clock, lambda count: 0.5)[1].trace[10:])
    assert run(loaded, clock)[1].cycles < 150


def test_time_between_two_steps_belongs_to_the_cycle(llama, clock):
    """A server's thread is held up there now and then, while the device works on."""
    target = Target(llama[0])
    batch = Scheduler(target)
    batch.add(request := make_request(target, llama[1], tiny.PROMPT, {"depth": 0, "max_tokens": 9}))
    while batch.busy:
        list(batch.step())
        clock.now += 0.007
    assert [cycle.ms for cycle in request.stats.trace[1:]] == pytest.approx([17] * 7)


def test_a_head_that_is_never_right_gives_one_warning(llama_folder, clock, caplog):
    loaded = mlx_mtp.load(llama_folder)
    run(loaded, clock, depth=2)
    assert not caplog.records
    loaded = mlx_mtp.load(llama_folder)
    loaded[0].mtp.head.norm.weight *= -1
    for _ in range(2):
        run(loaded, clock, max_tokens=400)
    [record] = [record for record in caplog.records if record.levelno >= logging.WARNING]
    assert "may belong to another model" in record.getMessage()


def test_the_statistics_add_up(llama, clock):
    tokens, stats = run(llama, clock, depth=3, max_tokens=50)
    for cycle, after in zip(stats.trace, [*stats.trace[1:], None], strict=True):
        accepted = tokens[cycle.position : cycle.position + cycle.accepted]
        assert cycle.drafts[: cycle.accepted] == accepted
        assert cycle.position + cycle.accepted + 1 == (after.position if after else 50)
        assert cycle.ms == pytest.approx(10 + 0.5 * len(cycle.drafts))
    assert stats.acceptance[0] == pytest.approx(
        sum(cycle.accepted > 0 for cycle in stats.trace) / sum(bool(c.drafts) for c in stats.trace)
    )
    assert 0 < stats.accepted == 49 - stats.cycles < stats.drafted


def test_an_idle_head_does_not_hoard_log_probabilities(tmp_path, clock):
    clock.per_draft, vocab = 0.02, 20_000
    loaded, used = mlx_mtp.load(tiny.write_llama(tmp_path, vocab_size=vocab)), []
    for response in mlx_mtp.stream_generate(*loaded, tiny.PROMPT, max_tokens=150, drafter="mtp"):
        used.append(mx.get_active_memory())
        stats = response.stats
    assert stats.depths[0] > 130
    assert max(used[20:]) - used[20] < 10 * 4 * vocab


def test_a_drafter_is_scored_with_the_requests_biases_and_penalties(llama_folder, clock):
    """They decide this text, so even a head that is otherwise never right guesses it."""
    loaded = mlx_mtp.load(llama_folder)
    loaded[0].mtp.head.norm.weight *= -1
    steering = {"logit_bias": {65: 3000, 66: 2000}, "presence_penalty": 1500}
    _, stats = run(loaded, clock, presence_context_size=1, **steering)
    assert stats.accepted > 150
