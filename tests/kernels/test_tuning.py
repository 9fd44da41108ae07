"""The first-use check. Where a result depends on time, the clock is scripted."""

import itertools
import json
import logging
import math
import os
import signal
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from types import SimpleNamespace

import mlx.core as mx
import pytest
import tiny

import mlx_mtp
from mlx_mtp.background import in_background
from mlx_mtp.chat import Engine
from mlx_mtp.kernels import Kernels, check, examples, select_kernels
from mlx_mtp.kernels.backend import PRODUCTS, Backend, Op
from mlx_mtp.kernels.cases import Case, token_bucket, tokens_of
from mlx_mtp.kernels.cpu import CpuKernels
from mlx_mtp.kernels.profile import Profile
from mlx_mtp.loading import load as loading
from mlx_mtp.loading import passes as timing
from mlx_mtp.loading import tuning
from mlx_mtp.loading.passes import Passes
from mlx_mtp.models import Target
from mlx_mtp.presets import Preset
from mlx_mtp.server import ModelPool, ModelSource, worker


def _matmul(backend, case, launch, x, weight):
    backend.ran.append(launch)
    return backend.fault(Kernels().matmul(x, weight))


def _gated_delta(backend, case, launch, state, past, accepted, queries, *rest):
    backend.ran.append("gated_delta")
    out, state = Kernels().gated_delta(state, past, accepted, queries, *rest)
    # An example always has a past, so only a whole pass shows this fault.
    return out, state * (-9 if backend.miswired and past is None else 1)


class Fake(Backend):
    """Its `matmul` takes 2-4 tokens, has two launch settings, and does what `fault` says."""

    name, version = "fake", "1"
    ops = (
        Op(
            Kernels.matmul,
            examples.activations,
            lambda x, weight: Case("matmul", weight.matrix.shape, tokens_of(x)),
            lambda _, case: [(1,), (2,)] if 2 <= case.tokens <= 4 else [],
            _matmul,
            PRODUCTS,
            examples.product_agrees,
        ),
        Op(
            Kernels.gated_delta,
            examples.gated_delta,
            lambda *call: Case("gated_delta", (), token_bucket(call[3].shape[1])),
            lambda _, case: [(1,)],
            _gated_delta,
        ),
    )

    def __init__(self, fault=lambda y: y, miswired=False):
        super().__init__()
        self.fault, self.miswired, self.ran = fault, miswired, []


@pytest.fixture(autouse=True)
def profiles(tmp_path, monkeypatch):
    select_kernels()  # compiled in the usual cache folder, before that moves
    monkeypatch.setenv("MLX_MTP_CACHE", str(tmp_path))
    monkeypatch.delenv("MLX_MTP_CHECK")
    return tmp_path / "profiles"


@pytest.fixture(autouse=True)
def clock(monkeypatch):
    """What each kernel does to a pass's time, and under "timed" the tokens of each timing."""
    factors = {
        ("matmul", (1,)): 0.9,
        ("matmul", (2,)): 0.8,
        ("gated_delta", (1,)): 0.9,
        "timed": [],
    }
    real = Passes.time

    def time(passes, tokens, count=1):
        timed, chosen = real(passes, tokens), passes._target.kernels.chosen
        factors["timed"].append(tokens)
        on = {(case.op, launch) for case, launch in chosen.items() if launch}
        return timed._replace(seconds=math.prod(factors.get(each, 1) for each in on))

    monkeypatch.setattr(Passes, "time", time)
    return factors


@pytest.fixture
def load_on(llama_folder, monkeypatch):
    def load(backend, folder=llama_folder):
        with monkeypatch.context() as patch:
            patch.setattr(loading, "select_kernels", lambda _: backend)
            return mlx_mtp.load(folder)

    return load


def launches_used(loaded):
    """By a generation after the first, which is when the check is made."""
    text = mlx_mtp.generate(*loaded, tiny.PROMPT, max_tokens=8, depth=2)
    assert text == mlx_mtp.generate(*loaded, tiny.PROMPT, max_tokens=8, depth=0)
    (ran := loaded[0].mtp.kernels.ran).clear()
    assert text == mlx_mtp.generate(*loaded, tiny.PROMPT, max_tokens=8, depth=2)
    return set(ran)


def warnings(caplog):
    return [record.getMessage() for record in caplog.records if record.levelno >= logging.WARNING]


def test_a_right_and_faster_kernel_is_used_and_checked_only_once(load_on, clock, monkeypatch):
    assert launches_used(load_on(Fake())) == {(1,)}
    clock["timed"].clear()
    monkeypatch.setattr(check.Checker, "_try", lambda *_: pytest.fail("checked again"))
    second = Fake()
    assert launches_used(load_on(second)) == {(1,)}
    assert not clock["timed"]
    assert second.pass_seconds == {1: 1, 2: 0.9, 3: 0.9}


def test_times_that_decoding_outruns_are_forgotten_but_not_their_plans(load_on, clock):
    """The scripted clock gives a pass about a second, as a very busy machine might."""
    loaded = load_on(Fake())
    mlx_mtp.generate(*loaded, tiny.PROMPT, max_tokens=200, drafter=lambda ids, count: [1])
    assert clock["timed"] and not loaded[0].mtp.kernels.pass_seconds
    clock["timed"].clear()
    second = Fake()
    assert launches_used(load_on(second)) == {(1,)}
    assert not clock["timed"] and not second.pass_seconds


@pytest.mark.parametrize("tokens", [1, 4])
def test_a_host_that_is_held_up_makes_no_pass_seem_short(llama_folder, monkeypatch, tokens):
    """On this clock a pass takes 1 s, and `async_eval` returns late every other time."""
    monkeypatch.undo()
    passes, late = Passes(Target(mlx_mtp.load(llama_folder)[0])), itertools.cycle([False, True])
    device, queued = SimpleNamespace(now=0.0, free=0.0), {}

    def queue(array):
        device.free = max(device.free, device.now) + 1
        queued[id(array)] = device.free, array
        device.now = device.free if next(late) else device.now

    def wait(array):
        device.now = max(device.now, queued.get(id(array), [0])[0])

    monkeypatch.setattr(timing, "mx", SimpleNamespace(async_eval=queue, eval=wait))
    monkeypatch.setattr(timing, "time", SimpleNamespace(perf_counter=lambda: device.now))
    once, thrice = passes.time(tokens), passes.time(tokens, 3)
    assert once.seconds == thrice.seconds == 1
    assert mx.array_equal(once.logits, thrice.logits)


def test_a_cpus_times_lose_the_bumps_that_other_programs_put_there():
    kernels = CpuKernels()
    for tokens, seconds in {1: 50, 2: 96, 3: 60, 4: 68, 8: 157, 16: 234, 32: 390}.items():
        kernels.follow(tokens, "", kernels.default_plan, seconds)
    assert kernels.pass_seconds == {1: 50, 2: 55, 3: 60, 4: 68, 8: 114, 16: 206, 32: 390}
    kernels.follow(1, "", kernels.default_plan, 81)
    assert kernels.pass_seconds[1] == 55


def test_new_sources_are_checked_again(load_on):
    launches_used(load_on(Fake()))
    newer = Fake(lambda y: -y)
    newer.version = "2"
    assert not launches_used(load_on(newer))


def test_only_what_a_call_can_use_is_timed(load_on, clock):
    loaded = load_on(Fake())
    assert not clock["timed"]
    for depth, sizes in (0, {1}), (1, {2}), (6, {3, 4, 8}), ("auto", {16}), (2, set()):
        clock["timed"].clear()
        mlx_mtp.generate(*loaded, tiny.PROMPT, max_tokens=2, depth=depth)
        assert set(clock["timed"]) == sizes


def test_a_slower_pass_turns_off_only_the_kernels_that_slowed_it(
    load_on, clock, qwen_folder, caplog
):
    clock["matmul", (1,)] = 1.01
    assert launches_used(load_on(Fake(), qwen_folder)) == {"gated_delta"}
    assert not warnings(caplog)


def test_a_timed_pass_pays_for_the_rollback_of_the_last(load_on, qwen_folder, monkeypatch):
    model, _ = load_on(Fake(), qwen_folder)
    replayed, gated_delta, passes = [], Kernels.gated_delta, Passes(Target(model))

    def noting(self, state, past, accepted, *rest):
        replayed.append(accepted)
        return gated_delta(self, state, past, accepted, *rest)

    monkeypatch.setattr(Kernels, "gated_delta", noting)
    passes.time(4)
    assert replayed[-1] == 2


def test_a_wiring_fault_that_the_kernels_own_check_passes_is_caught(load_on, qwen_folder, caplog):
    for _ in range(2):
        backend = Fake(miswired=True)
        assert launches_used(load_on(backend, qwen_folder)) == {(1,)}
    assert "gated_delta" not in Profile(backend).barred
    [warning] = warnings(caplog)
    assert "logits change with kernels (gated_delta)" in warning


def test_a_change_of_type_is_timed_anew(load_on, clock):
    launches_used(loaded := load_on(Fake()))
    clock["matmul", (1,)] = 1.2
    for module in (loaded[0], loaded[0].mtp.head):
        module.set_dtype(mx.float16)
    assert not launches_used(loaded)


def test_a_timing_beside_another_threads_work_is_dropped(load_on, clock, monkeypatch):
    loaded, time = load_on(Fake()), Passes.time

    def disturbed(*args):
        in_background(lambda: None, computes=True).result()
        return time(*args)

    with monkeypatch.context() as patch:
        patch.setattr(Passes, "time", disturbed)
        mlx_mtp.generate(*loaded, tiny.PROMPT, max_tokens=2)
    assert clock["timed"] and not (Profile(Fake()).timings or loaded[0].mtp.kernels.pass_seconds)
    assert launches_used(loaded) == {(1,)}


def test_a_small_models_fusions_are_judged_one_by_one(load_on, qwen_folder, monkeypatch):
    def time(passes, tokens, count=1):
        plan = passes._target.kernels.plan_for(tokens)
        seconds = 1e-3 * (1 - 0.2 * ("gated_delta" in plan) + 0.5 * ("costly" in plan))
        return timed(passes, tokens)._replace(seconds=seconds)

    timed = Passes.time
    monkeypatch.setattr(Passes, "time", time)
    monkeypatch.setattr(Fake, "switches", ("costly",))
    assert launches_used(load_on(Fake(), qwen_folder)) == {"gated_delta"}


def test_tuning_finds_the_fastest_setting_and_keeps_it(load_on):
    tuning.tune_kernels(load_on(Fake())[0])
    assert launches_used(load_on(Fake())) == {(2,)}


def test_an_idle_server_tunes(load_on, monkeypatch):
    monkeypatch.setattr(worker, "IDLE_SECONDS", 0)
    loaded = load_on(Fake())
    source = ModelSource("model", [Preset()], None, lambda _: (Engine(*loaded, 0), [Preset()]))
    thread = worker._ModelThread(ModelPool([source], 2**40, 0, 1, 1, -1), None)

    def then_stop(*args):
        try:
            tuning.resume_check(*args)
        finally:
            thread.stop()

    monkeypatch.setattr(worker, "resume_check", then_stop)
    thread.start()
    thread.join()
    assert launches_used(loaded) == {(2,)}


def test_tuning_gives_way_and_leaves_the_plans_in_order(load_on):
    loaded = load_on(Fake())
    assert launches_used(loaded) == {(1,)}
    for steps in range(1, 6):
        tuning.resume_check(loaded[0], iter([False] * steps + [True]).__next__)
        assert launches_used(loaded)
    tuning.resume_check(loaded[0], lambda: False)
    tuning.resume_check(loaded[0], lambda: pytest.fail("nothing is left"))


def raising(message):
    def fault(_):
        raise RuntimeError(message)

    return fault


@pytest.mark.parametrize(
    ("fault", "cause"),
    [
        (lambda y: y.at[..., -1].add(1.0), "wrong answer"),
        (lambda y: y * mx.nan, "wrong answer"),
        (raising("Unable to build metal library\nmatmul.metal:3:9: error: no type"), "no type"),
        (raising("Failed to compile kernel: matmul.cu(3): error: no type"), "no type"),
    ],
)
def test_a_faulty_kernel_means_stock_and_one_warning(load_on, caplog, fault, cause):
    assert not launches_used(load_on(Fake(fault)))
    [warning] = warnings(caplog)
    assert cause in warning
    mlx_mtp.generate(*load_on(again := Fake(fault)), tiny.PROMPT, max_tokens=8, depth=3)
    assert not again.ran


@pytest.mark.parametrize(
    "message",
    [
        "[METAL] Command buffer execution failed: Insufficient Memory",
        "[METAL] Command buffer execution failed: Impacting Interactivity (0000000e)",
        "[METAL] Command buffer execution failed: Caused GPU Timeout Error (00000002)",
        "Compilation failed due to an interrupted connection: XPC_ERROR_CONNECTION_INTERRUPTED",
    ],
)
def test_an_error_that_may_pass_bars_nothing(load_on, caplog, message):
    assert not launches_used(load_on(Fake(raising(message))))
    assert launches_used(load_on(Fake())) == {(1,)}
    assert not warnings(caplog)


def test_ctrl_c_is_no_result(load_on, caplog):
    with pytest.raises(KeyboardInterrupt):
        launches_used(load_on(Fake(lambda y: signal.raise_signal(signal.SIGINT))))
    assert launches_used(load_on(Fake()))
    assert not warnings(caplog)


DYING_CHECK = """
import os, resource, signal, sys, time, types
sys.modules["torch"] = None  # or transformers would spend seconds on importing it
from mlx_mtp.kernels import check, profile

resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
signal.signal(signal.SIGHUP, signal.SIG_DFL)
stored = profile.Profile(types.SimpleNamespace(name="fake", version="1"))
for name in sys.argv[1:]:
    if not os.fork():
        check.HANG_SECONDS = 0 if name == "hung" else 60
        with check._marked(stored.path, name):
            while name == "hung" and not any(
                path.read_text() == "hung\\nhung\\n" for path in stored.path.parent.iterdir()
            ):
                time.sleep(0.01)
            signal.raise_signal(getattr(signal, name, signal.SIGKILL))
    assert os.WIFSIGNALED(os.wait()[1])
"""


def test_only_a_crash_or_a_hang_counts_against_a_kernel(profiles):
    faults, kills = ["SIGSEGV", "SIGBUS", "SIGABRT", "hung"], ["SIGHUP", "SIGTERM", "SIGKILL"]
    environment = os.environ | {"PYTHONPATH": os.pathsep.join(sys.path)}
    command = [sys.executable, "-c", DYING_CHECK, *faults, *kills]
    subprocess.run(command, env=environment, check=True)
    for _ in range(2):
        assert check.Checker(Fake()).profile.barred.keys() == set(faults)
    assert not list(profiles.glob("*.running"))


def test_a_check_under_way_elsewhere_is_left_alone(profiles):
    with check._marked(Profile(Fake()).path, "matmul"):
        assert not check.Checker(Fake()).profile.barred
        assert list(profiles.glob("*.running"))


@pytest.mark.parametrize(
    "damage",
    [
        lambda text: text[: len(text) // 2],
        lambda text: "[]",
        lambda text: text.replace('"seconds"', '"other"'),
        lambda text: text.replace("0.9", "-1"),
    ],
)
def test_a_damaged_profile_is_rebuilt(load_on, damage):
    launches_used(load_on(Fake()))
    path = Profile(Fake()).path
    whole = path.read_text()
    assert damage(whole) != whole
    path.write_text(damage(whole))
    launches_used(load_on(Fake()))
    assert json.loads(path.read_text()) == json.loads(whole)


def test_writers_at_once_lose_nothing():
    cases = [Case("matmul", (n,), 2) for n in range(24)]
    profiles = [Profile(Fake()) for _ in cases]
    with ThreadPoolExecutor(8) as pool:
        list(pool.map(Profile.add_right, profiles, cases, [(1,)] * len(cases)))
    assert all(Profile(Fake()).is_right(case, (1,)) for case in cases)


def test_an_unwritable_cache_folder_costs_only_the_memory_of_it(load_on, profiles):
    profiles.write_text("a file in the folder's place")
    assert launches_used(load_on(Fake()))


@pytest.mark.skipif(mx.metal.is_available(), reason="test_gpu_generation.py covers a Mac")
def test_this_machines_own_kernels_all_pass(folder, caplog):
    loaded = mlx_mtp.load(folder)
    kernels = loaded[0].mtp.kernels
    for dtype in (mx.float32, mx.float16):
        loaded[0].set_dtype(dtype)
        loaded[0].mtp.head.set_dtype(dtype)
        for depth in (0, 2, 9):
            mlx_mtp.generate(*loaded, tiny.PROMPT, max_tokens=20, depth=depth, temp=1.0)
        taken = {case: used for case, used in kernels.chosen.items() if kernels.launches(case)}
        assert taken and all(Profile(kernels).is_right(*pair) for pair in taken.items())
    assert not warnings(caplog)
