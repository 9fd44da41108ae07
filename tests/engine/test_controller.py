"""The real controller on a simulated clock."""

import random
from statistics import mean

import pytest
from curves import (
    CURVES,
    PUBLISHED_LOSS,
    Guesser,
    Request,
    best_possible,
    controller_with,
    simulate,
)

from mlx_mtp.bench.forecast import Curve
from mlx_mtp.engine import PLAIN, Choice
from mlx_mtp.estimates import History

M1_ULTRA = CURVES["M1 Ultra, 27B, with rollback"]
FLAT, HOT = CURVES["M5 Max, 27B, cold"], CURVES["M5 Max, 27B, hot"]
LONG_CONTEXT = Curve({1: 26.19, 2: 34.92, 3: 46.98, 4: 57.0, 5: 68.62})  # attention dominates
SWITCHES = [(0.2, 0.2), (0.2, 0.9), (0.9, 0.2), (0.35, 0.65), (0.65, 0.5), (0.8, 0.35), (0.5, 0.8)]


def test_the_published_loss_at_a_fixed_depth_is_reproduced_and_removed():
    fixed = mean(simulate([PUBLISHED_LOSS], seed, fixed=2)[0] for seed in range(8))
    assert fixed == pytest.approx(0.70, abs=0.02)
    assert (
        min(simulate([PUBLISHED_LOSS], seed, profile=M1_ULTRA.ms)[0] for seed in range(8)) >= 0.98
    )


@pytest.mark.parametrize("name", CURVES)
def test_never_slower_and_near_the_best(name):
    shares = []
    for seed, pair in enumerate(SWITCHES):
        regimes = [(CURVES[name], acceptance) for acceptance in pair]
        speed, _ = simulate(regimes, seed, profile=CURVES[name].ms)
        assert speed >= 0.975, pair
        shares.append(speed / best_possible(regimes))
    assert mean(shares) >= 0.95


@pytest.mark.parametrize("curve", [M1_ULTRA, LONG_CONTEXT], ids=["M1 Ultra", "long context"])
def test_depth_falls_to_zero_where_drafting_loses(curve):
    speed, depths = simulate([(curve, 0.4 if curve is M1_ULTRA else 0.2)], seed=1)
    assert speed >= 0.98
    assert depths[100:].count(0) > 0.9 * len(depths[100:])


def test_depth_rises_again_when_drafting_pays():
    speed, depths = simulate([(LONG_CONTEXT, 0.2), (LONG_CONTEXT, 0.8)], seed=1, tokens=1000)
    assert mean(depths[100:400]) < 0.3 < 1 < mean(depths[-100:])
    assert speed > 1.05


@pytest.mark.parametrize("later", [HOT, LONG_CONTEXT], ids=["heat", "context"])
def test_depth_follows_a_change_of_costs(later):
    regimes = [(FLAT, 0.7), (later, 0.7)]
    runs = [simulate(regimes, seed, tokens=2000) for seed in range(3)]
    assert mean(mean(d[-150:]) for _, d in runs) < mean(mean(d[100:250]) for _, d in runs) - 0.7
    assert mean(speed for speed, _ in runs) > 0.93 * best_possible(regimes)


def simulate_batch(batch, seconds, steps=300):
    """Returns the speed and the choices."""
    controller, draw, spent, chosen = controller_with(), random.Random(0), 0.0, []
    for _ in range(steps):
        chosen.append(choices := controller.choose(batch))
        outcomes = [*map(Request.verify, batch, choices)]
        spent += (cost := seconds(choices))
        controller.observe(choices, outcomes, cost * draw.gauss(1, 0.05), 0)
    tokens = sum(len(request.tokens) for request in batch)
    return tokens / spent / (len(batch) / seconds([PLAIN] * len(batch))), chosen


def pass_seconds(per_token):
    return lambda choices: 0.03 + per_token * sum(1 + choice.depth for choice in choices)


def test_a_batchs_tokens_go_to_the_requests_that_accept_them():
    batch = [Request(seed=seed, mtp=rate) for seed, rate in enumerate((0.9, 0.1, 0.6, 0.1))]
    speed, chosen = simulate_batch(batch, pass_seconds(0.002))
    best, worst, middling, _ = (mean(step[i].depth for step in chosen[100:]) for i in range(4))
    assert best > middling + 1 > worst + 1.5 and speed > 1.4
    assert max(sum(1 + choice.depth for choice in step) for step in chosen) <= 32


@pytest.mark.parametrize("size", [2, 4, 8, 16])
def test_a_batch_stops_drafting_where_plain_batching_is_faster(size):
    speed, chosen = simulate_batch(
        [Request(seed=n, mtp=0.6) for n in range(size)], pass_seconds(0.1)
    )
    assert speed >= 0.98 and chosen.count([PLAIN] * size) > 0.85 * len(chosen)


@pytest.mark.parametrize("faster", ["block", "mtp"])
def test_each_drafter_has_its_own_measured_cost(faster):
    def seconds(choices):
        [(name, depth, _)] = choices
        return 0.03 + 0.002 * depth + (0 if name in (None, faster) else 0.025)

    request = Request(Guesser(), Guesser("block", (0.15, 0), False), mtp=0.75, block=0.75)
    _, chosen = simulate_batch([request], seconds, 400)
    assert [choice.drafter for [choice] in chosen[200:]].count(faster) > 170


def test_the_forecast_against_sums_done_apart():
    curve = Curve({1: 10.0, 2: 12.0, 4: 20.0}, draft_step=0.05)
    assert [curve.cost(depth) for depth in (0, 2, 4)] == pytest.approx([1, 1.7, 2.6])
    assert curve.best(0.5) == (1, pytest.approx(1.5 / 1.25))
    assert curve.break_even() == pytest.approx(0.25, abs=0.011)
    assert Curve({1: 10.0, 2: 21.0}).break_even() is None


def test_a_useless_head_is_probed_ever_less_but_not_given_up():
    history, curve = History(), Curve({1: 16.0, 2: 19.0, 4: 23.0})
    speeds = [simulate([(curve, 0)], seed, tokens=128, history=history)[0] for seed in range(12)]
    assert speeds[0] >= 0.99
    assert mean(speeds[6:]) >= 0.995
    assert simulate([(curve, 0.8)], seed=0, tokens=1000, history=history)[0] > 1.3


@pytest.mark.parametrize("drafter", [Guesser(), Guesser("model", (0, 0.1))], ids=["head", "model"])
def test_no_fresh_server_gives_up_after_a_short_reply_of_prose(drafter):
    curve = Curve({1: 40, 2: 46, 4: 66, 8: 115, 16: 215}, drafter.cost.per_token)
    replies = [(0.3, 32), (0.85, 128), (0.5, 128), (0.85, 128)]
    best = min(sum(n / curve.speedup(depth, p) for p, n in replies) for depth in range(9))
    for server in range(10):
        options = {"history": History(), "drafter": drafter}
        speeds = [simulate([(curve, p)], 9 * server + n, n, **options)[0] for p, n in replies]
        assert best / sum(n / speed for (_, n), speed in zip(replies, speeds, strict=True)) > 0.93


def test_a_profile_shows_that_more_tokens_may_cost_less():
    curve = Curve({1: 20, 2: 26, 3: 34, 4: 33, 8: 27, 16: 60}, 0.02)
    _, depths = simulate([(curve, 0.7)], seed=0, tokens=200, profile=curve.ms)
    assert depths[4] == 7 and depths.count(7) > 0.8 * len(depths[4:])


@pytest.mark.parametrize("can_score", [True, False])
@pytest.mark.parametrize("slowed", [(2, 4, 8, 16), (1, 2, 4, 8, 16)], ids=["wide", "all"])
def test_a_profile_from_a_busy_machine_does_not_end_drafting(can_score, slowed):
    curve = Curve({1: 10, 2: 11, 4: 13, 8: 19, 16: 33}, 0.06)
    profile = {tokens: ms * (3 if tokens in slowed else 1) for tokens, ms in curve.ms.items()}
    for seed in range(5):
        drafter = Guesser(can_score=can_score)
        speed, _ = simulate([(curve, 0.75)], seed, drafter=drafter, profile=profile)
        assert speed > 0.7 * best_possible([(curve, 0.75)])


def test_without_a_profile_passes_widen_step_by_step():
    _, depths = simulate([(Curve({1: 20, 32: 24}, 0.001), 1.0)], seed=0)
    assert depths[4:6] == [2, 5] and max(depths) == 31


@pytest.mark.parametrize("stalled", [{0}, {1}, {4}, {4, 5}, {60}, "first of each"], ids=str)
def test_compilation_and_sleep_do_not_poison_the_timings(stalled):
    seen, cycles = set(), iter(range(999))

    def seconds(choices):
        stall = choices[0] not in seen if isinstance(stalled, str) else next(cycles) in stalled
        seen.add(choices[0])
        return 0.03 * FLAT.cost(choices[0].depth) + 20 * stall

    _, chosen = simulate_batch([Request(mtp=0.8)], seconds, 120)
    assert mean(choice.depth for [choice] in chosen[20:]) >= 3


def test_at_a_fixed_depth_the_likelier_drafter_is_chosen():
    def request(chance, most=31):
        copier = Guesser("ngram", (0, 0), False)
        copier.chances = lambda _: [chance] * 15
        (made := Request(Guesser(), copier, depth=4)).max_depth = most
        return made

    choices = controller_with().choose([request(0.95), request(0.2, 2), request(0.95, 0)])
    assert choices == [Choice("ngram", 4), Choice("mtp", 2), PLAIN]


@pytest.mark.parametrize("at_first", [1.6, 2])
def test_a_slow_start_does_not_make_useless_drafts_seem_free(at_first):
    """A fresh process's first passes are slow, and those are the ones that time plain decoding."""
    curve, cycles = Curve({1: 14.0, 2: 15.5, 4: 18.0}), iter(range(999))

    def seconds(choices):
        slowness = 1 + (at_first - 1) * min(1, max(0, (7 - next(cycles)) / 4))
        return 0.014 * curve.cost(choices[0].depth) * slowness

    _, chosen = simulate_batch([Request(Guesser(can_score=False), mtp=0)], seconds, 128)
    assert 128 / sum(curve.cost(choice.depth) for [choice] in chosen) >= 0.98
