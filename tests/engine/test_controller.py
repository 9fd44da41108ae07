"""The real controller on a simulated clock."""

from statistics import mean

import pytest

from mlx_mtp.bench.forecast import Curve
from mlx_mtp.engine.controller import PLAIN, Choice, Controller, Memory
from scripts.simulate import CURVES, PUBLISHED_LOSS, best_possible, simulate

M1_ULTRA = CURVES["M1 Ultra, 27B, with rollback"]
FLAT, HOT = CURVES["M5 Max, 27B, cold"], CURVES["M5 Max, 27B, hot"]
LONG_CONTEXT = CURVES["M5 Ultra, 27B, 100k"]
SWITCHES = [(0.2, 0.2), (0.2, 0.9), (0.9, 0.2), (0.35, 0.65), (0.65, 0.5), (0.8, 0.35), (0.5, 0.8)]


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
    memory = Memory()
    first = simulate([(M1_ULTRA, 0.5)], seed=0, tokens=60, memory=memory)[1]
    second = simulate([(M1_ULTRA, 0.5)], seed=0, tokens=60, memory=memory)[1]
    assert sum(first) >= 2 > sum(second)
    simulate([(FLAT, 0.8)], seed=0, tokens=100, memory=(memory := Memory()))
    assert simulate([(FLAT, 0.8)], seed=0, tokens=20, memory=memory)[1][0] >= 2


@pytest.mark.parametrize("stalled", [{0}, {1}, {4}, {4, 5}, {60}, "first of each"], ids=str)
def test_compilation_and_sleep_do_not_poison_the_timings(stalled):
    memory, seen, depths = Memory(), set(), []
    controller = Controller(memory, context=0)
    for cycle in range(120):
        choice = controller.choose({"mtp": None}, 15)
        stall = choice not in seen if isinstance(stalled, str) else cycle in stalled
        seen.add(choice)
        depths.append(choice.depth)
        accepted = min(choice.depth, (5, 0, 9, 2, 4)[cycle % 5])
        controller.observe(choice, accepted, 0.03 * FLAT.cost(choice.depth) + 20 * stall)
    assert mean(depths[20:]) >= 3
    learnt = memory.costs.relative[memory.costs.index(Choice("mtp", 4), True)]
    assert learnt == pytest.approx(FLAT.cost(4), rel=0.15)


def test_the_likelier_drafter_is_chosen_and_the_limit_is_kept():
    controller = Controller(Memory(), context=0, fixed=4)
    assert controller.choose({"mtp": None, "ngram": [0.95] * 15}, 15) == Choice("ngram", 4)
    assert controller.choose({"mtp": None, "ngram": [0.2] * 15}, 2) == Choice("mtp", 2)
    assert controller.choose({"ngram": []}, 15) == controller.choose({"mtp": None}, 0) == PLAIN


def test_a_resting_controller_chooses_when_it_is_woken():
    controller = Controller(Memory(), context=0)
    for _ in range(18):
        controller.observe(PLAIN, 0, 0.03)
    assert controller.choose({"mtp": None}, 15) == PLAIN
    controller.wake()
    assert controller.choose({"mtp": None}, 15).drafter == "mtp"


def test_the_forecast_against_sums_done_apart():
    curve = Curve({1: 10.0, 2: 12.0, 4: 20.0}, draft_step=0.05)
    assert [curve.cost(depth) for depth in (0, 2, 4)] == pytest.approx([1, 1.7, 2.6])
    assert curve.best(0.5) == (1, pytest.approx(1.5 / 1.25))
    assert curve.break_even() == pytest.approx(0.25, abs=0.011)
    assert Curve({1: 10.0, 2: 21.0}).break_even() is None


def test_a_loss_in_one_request_does_not_keep_the_next_from_drafting():
    memory = Memory()
    simulate([(LONG_CONTEXT, 0.9), (LONG_CONTEXT, 0.2)], seed=0, tokens=120, memory=memory)
    while memory.budget.balance > -3:
        memory.budget.enter(memory.costs.index(Choice("mtp", 8), True), 1, returning=False)
    assert simulate([(LONG_CONTEXT, 0.9)], seed=0, tokens=200, memory=memory)[0] > 1.15


def test_a_useless_head_is_probed_ever_less_but_not_given_up():
    memory, curve = Memory(), Curve({1: 16.0, 2: 19.0, 4: 23.0})
    speeds = [simulate([(curve, 0)], seed, tokens=128, memory=memory)[0] for seed in range(12)]
    assert speeds[0] >= 0.98
    assert mean(speeds[6:]) >= 0.995
    assert simulate([(curve, 0.8)], seed=0, tokens=1000, memory=memory)[0] > 1.4
