"""The real controller on a simulated clock."""

import random
from statistics import mean

import pytest
from curves import CURVES, PUBLISHED_LOSS, best_possible, simulate

from mlx_mtp.bench.forecast import Curve
from mlx_mtp.drafters import DraftCost, MtpDrafter
from mlx_mtp.engine.controller import PLAIN, Acceptance, Candidates, Choice, Controller, History

M1_ULTRA = CURVES["M1 Ultra, 27B, with rollback"]
FLAT, HOT = CURVES["M5 Max, 27B, cold"], CURVES["M5 Max, 27B, hot"]
LONG_CONTEXT = Curve({1: 26.19, 2: 34.92, 3: 46.98, 4: 57.0, 5: 68.62})  # attention dominates
SWITCHES = [(0.2, 0.2), (0.2, 0.9), (0.9, 0.2), (0.35, 0.65), (0.65, 0.5), (0.8, 0.35), (0.5, 0.8)]


def controller_with(history=None, max_tokens=16, **costs):
    controller = Controller(history or History(), max_tokens)
    for name, cost in (costs or {"mtp": MtpDrafter.cost}).items():
        controller.add_drafter(name, cost)
    return controller


def candidates(most=15, fixed=None, **acceptance):
    return Candidates(acceptance, dict.fromkeys(acceptance, most), fixed_depth=fixed)


def only(values):
    [value] = values.values()
    return value


def test_the_published_loss_at_a_fixed_depth_is_reproduced_and_removed():
    fixed = mean(simulate([PUBLISHED_LOSS], seed, fixed=2)[0] for seed in range(8))
    assert fixed == pytest.approx(0.70, abs=0.02)
    assert min(simulate([PUBLISHED_LOSS], seed)[0] for seed in range(8)) >= 0.98


@pytest.mark.parametrize("name", CURVES)
def test_never_slower_and_near_the_best(name):
    shares = []
    for seed, pair in enumerate(SWITCHES * 2):
        regimes = [(CURVES[name], acceptance) for acceptance in pair]
        speed, _ = simulate(regimes, seed)
        assert speed >= 0.98, pair
        shares.append(speed / best_possible(regimes))
    assert mean(shares) >= 0.94  # so few runs are noisy; scripts/simulate.py makes 180 of each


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


def test_costs_are_remembered_between_requests():
    history = History()
    first = simulate([(M1_ULTRA, 0.5)], seed=0, tokens=60, history=history)[1]
    second = simulate([(M1_ULTRA, 0.5)], seed=0, tokens=60, history=history)[1]
    assert sum(first) >= 2 > sum(second)
    simulate([(FLAT, 0.8)], seed=0, tokens=100, history=(history := History()))
    assert simulate([(FLAT, 0.8)], seed=0, tokens=20, history=history)[1][0] >= 2


@pytest.mark.parametrize("stalled", [{0}, {1}, {4}, {4, 5}, {60}, "first of each"], ids=str)
def test_compilation_and_sleep_do_not_poison_the_timings(stalled):
    history, seen, depths = History(), set(), []
    controller, batch = controller_with(history), [candidates(mtp=Acceptance())]
    for cycle in range(120):
        [choice] = controller.choose(batch)
        stall = choice not in seen if isinstance(stalled, str) else cycle in stalled
        seen.add(choice)
        depths.append(choice.depth)
        accepted = min(choice.depth, (5, 0, 9, 2, 4)[cycle % 5])
        controller.observe(batch, [choice], [accepted], 0.03 * FLAT.cost(choice.depth) + 20 * stall)
    assert mean(depths[20:]) >= 3
    costs = only(history.costs)
    learnt = costs.relative[costs.index("mtp", 4)]
    assert learnt == pytest.approx(FLAT.cost(4), rel=0.15)


def test_the_likelier_drafter_is_chosen_and_the_limit_is_kept():
    batch = [
        candidates(fixed=4, mtp=Acceptance(), ngram=[0.95] * 15),
        candidates(2, fixed=4, mtp=Acceptance(), ngram=[0.2] * 15),
        candidates(0, fixed=4, mtp=Acceptance()),
        candidates(fixed=4),
    ]
    assert controller_with().choose(batch) == [Choice("ngram", 4), Choice("mtp", 2), PLAIN, PLAIN]


def test_a_resting_controller_chooses_when_it_is_woken():
    controller, batch = controller_with(), [candidates(mtp=Acceptance())]
    for _ in range(18):
        controller.observe(batch, [PLAIN], [0], 0.03)
    assert controller.choose(batch) == [PLAIN]
    controller.wake()
    assert controller.choose(batch)[0].drafter == "mtp"


def simulate_batch(controller, rates, seconds, steps=400):
    """`rates` has each request's true acceptance by drafter. Returns the speed and the choices."""
    draw, tokens, spent, chosen = random.Random(0), 0, 0.0, []
    batch = [candidates(**{name: Acceptance() for name in own}) for own in rates]
    for _ in range(steps):
        chosen.append(choices := controller.choose(batch))
        accepted = [
            next((n for n in range(depth) if draw.random() > own[name]), depth)
            for own, (name, depth) in zip(rates, choices, strict=True)
        ]
        controller.observe(batch, choices, accepted, seconds(choices) * draw.gauss(1, 0.05))
        tokens, spent = tokens + len(batch) + sum(accepted), spent + seconds(choices)
    return tokens / spent / (len(batch) / seconds([PLAIN] * len(batch))), chosen


def pass_seconds(per_token):
    return lambda choices: 0.03 + per_token * sum(1 + choice.depth for choice in choices)


def test_a_batchs_tokens_go_to_the_requests_that_accept_them():
    rates = [{"mtp": rate} for rate in (0.9, 0.1, 0.6, 0.1)]
    speed, chosen = simulate_batch(controller_with(), rates, pass_seconds(0.002))
    best, worst, middling, _ = (mean(step[i].depth for step in chosen[100:]) for i in range(4))
    assert best > middling + 1 > worst + 1.5 and speed > 1.4
    assert max(sum(1 + choice.depth for choice in step) for step in chosen) <= 16


@pytest.mark.parametrize("size", [2, 4, 8, 16])
def test_a_batch_stops_drafting_where_plain_batching_is_faster(size):
    speed, chosen = simulate_batch(controller_with(), [{"mtp": 0.6}] * size, pass_seconds(0.1))
    assert speed >= 0.98 and chosen.count([PLAIN] * size) > 0.85 * len(chosen)


@pytest.mark.parametrize("faster", ["block", "mtp"])
def test_each_drafter_has_its_own_measured_cost(faster):
    def seconds(choices):
        [(name, depth)] = choices
        return 0.03 + 0.002 * depth + (0 if name in (None, faster) else 0.025)

    controller = controller_with(mtp=MtpDrafter.cost, block=DraftCost(per_step=0.15))
    _, chosen = simulate_batch(controller, [{"mtp": 0.75, "block": 0.75}], seconds)
    assert [choice.drafter for [choice] in chosen[200:]].count(faster) > 180


def test_a_second_batch_leaves_the_first_ones_budget_alone():
    history = History()
    simulate_batch(controller_with(history), [{"mtp": 0.9}], pass_seconds(0.001), 50)
    first = only(history.budgets)
    saved = first.balance
    simulate_batch(controller_with(history), [{"mtp": 0.0}], pass_seconds(0.001), 5)
    assert first.balance > 0.9 * saved > 2 * only(history.budgets).balance


def test_the_forecast_against_sums_done_apart():
    curve = Curve({1: 10.0, 2: 12.0, 4: 20.0}, draft_step=0.05)
    assert [curve.cost(depth) for depth in (0, 2, 4)] == pytest.approx([1, 1.7, 2.6])
    assert curve.best(0.5) == (1, pytest.approx(1.5 / 1.25))
    assert curve.break_even() == pytest.approx(0.25, abs=0.011)
    assert Curve({1: 10.0, 2: 21.0}).break_even() is None


def test_a_loss_in_one_request_does_not_keep_the_next_from_drafting():
    history = History()
    simulate([(LONG_CONTEXT, 0.9), (LONG_CONTEXT, 0.2)], seed=0, tokens=120, history=history)
    while (budget := only(history.budgets)).balance > -3:
        budget.enter(only(history.costs).index("mtp", 8), 1, returning=False)
    assert simulate([(LONG_CONTEXT, 0.9)], seed=0, tokens=200, history=history)[0] > 1.15


def test_a_useless_head_is_probed_ever_less_but_not_given_up():
    history, curve = History(), Curve({1: 16.0, 2: 19.0, 4: 23.0})
    speeds = [simulate([(curve, 0)], seed, tokens=128, history=history)[0] for seed in range(12)]
    assert speeds[0] >= 0.98
    assert mean(speeds[6:]) >= 0.995
    assert simulate([(curve, 0.8)], seed=0, tokens=1000, history=history)[0] > 1.4


def test_a_batch_that_keeps_its_timings_to_itself_still_tells_which_drafter_wins():
    controller = Controller(history := History())
    controller.add_drafter("model", DraftCost(per_token=0.1))
    controller.detach()
    for _ in range(400):
        controller.observe([Candidates({"model": Acceptance()}, {"model": 4})], [PLAIN], [0], 1.0)
    assert history.shares["model"] < 0.04 and not history.costs


@pytest.mark.parametrize("at_first", [1.6, 2, 3])
@pytest.mark.parametrize("seed", range(3))
def test_a_slow_start_does_not_make_useless_drafts_seem_free(seed, at_first):
    """A fresh process's first passes are slow, and those are the ones that time plain decoding."""
    draw, curve, spent = random.Random(seed), Curve({1: 14.0, 2: 15.5, 4: 18.0}), 0.0
    controller, batch = controller_with(), [candidates(mtp=Acceptance())]
    for cycle in range(128):
        [choice] = controller.choose(batch)
        spent += (cost := curve.cost(choice.depth))
        slowness = 1 + (at_first - 1) * min(1, max(0, (7 - cycle) / 4))
        controller.observe(batch, [choice], [0], 0.014 * cost * slowness * draw.gauss(1, 0.05))
    assert 128 / spent >= 0.98
