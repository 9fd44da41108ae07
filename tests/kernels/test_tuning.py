"""The first-use check. Where a result depends on time, the clock is scripted."""

import json
import logging
import math
import os
import signal
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import mlx.core as mx
import pytest
import tiny

import mlx_mtp
from mlx_mtp.chat import Engine
from mlx_mtp.kernels import Kernels, Weight, select_kernels
from mlx_mtp.kernels.backend import Backend, Case, token_bucket
from mlx_mtp.kernels.gpu import GpuKernels
from mlx_mtp.kernels.metal import MetalKernels
from mlx_mtp.kernels.tuning import Profile, Tuner, TuneResult, Use, tuner
from mlx_mtp.kernels.tuning.faults import blaming
from mlx_mtp.kernels.tuning.priority import by_expected_gain
from mlx_mtp.kernels.tuning.trial import Trial
from mlx_mtp.loading import load as loading
from mlx_mtp.loading import passes, tuning
from mlx_mtp.models import Target
from mlx_mtp.presets import Preset
from mlx_mtp.server import ModelPool, ModelSource, worker


class Fake(Backend):
    """Has a `matmul` for 2-4 tokens, with two launch settings, that does what `fault` says."""

    name, version = "fake", "1"

    def __init__(self, fault=lambda y: y):
        super().__init__()
        self.fault, self.ran = fault, []

    def launches(self, case):
        return [(1,), (2,)] if 2 <= case.tokens <= 4 else []

    def matmul(self, x, weight):
        case = Case("matmul", weight.matrix.shape, token_bucket(x.size // x.shape[-1]))
        launch, y = self.choose(case), super().matmul(x, weight)
        if launch is None:
            return y
        self.ran.append(launch)
        return self.fault(y)


class Recurrent(Fake):
    """Has a `gated_delta` too. Miswired, it commits a pass that follows one without drafts."""

    def __init__(self, miswired=False):
        super().__init__()
        self.miswired = miswired

    def gated_delta(self, state, past, accepted, queries, writes, commit):
        if self.choose(Case("gated_delta", (), token_bucket(queries.shape[1]))):
            self.ran.append("gated_delta")
            commit = commit or (self.miswired and past is None)
        return super().gated_delta(state, past, accepted, queries, writes, commit)


@pytest.fixture(autouse=True)
def profiles(tmp_path, monkeypatch):
    select_kernels()  # compiled in the usual cache folder, before that moves
    monkeypatch.setenv("MLX_MTP_CACHE", str(tmp_path))
    monkeypatch.delenv("MLX_MTP_CHECK")
    return tmp_path / "profiles"


@pytest.fixture
def clock(monkeypatch):
    """Seconds per call, by launch; and by operation, what its kernel does to a pass's time."""
    seconds = {None: 2e-3, (1,): 1e-3, (2,): 0.5e-3, "matmul": 0.9, "gated_delta": 0.9}
    real_timer = passes.pass_timer

    def pass_timer(target, kv):
        run = real_timer(target, kv=kv)

        def timed(tokens):
            is_cold = not target.kernels.plan
            run(tokens)
            on = {case.op for case, launch in target.kernels.plan.items() if launch}
            tracing = 9 if is_cold and on else 0
            return tracing + math.prod(seconds[op] for op in on)

        return timed

    monkeypatch.setattr(Trial, "seconds", lambda _, launch, length: seconds[launch])
    monkeypatch.setattr(passes, "pass_timer", pass_timer)
    return seconds


@pytest.fixture
def load_on(llama_folder, monkeypatch):
    def load(backend, folder=llama_folder):
        with monkeypatch.context() as patch:
            patch.setattr(loading, "select_kernels", lambda _: backend)
            return mlx_mtp.load(folder)

    return load


def launches_used(backend, loaded):
    backend.ran.clear()
    text = mlx_mtp.generate(*loaded, tiny.PROMPT, max_tokens=12, depth=2)
    assert text == mlx_mtp.generate(*loaded, tiny.PROMPT, max_tokens=12, depth=0)
    return set(backend.ran)


def warnings(caplog):
    return [record.getMessage() for record in caplog.records if record.levelno >= logging.WARNING]


def test_a_right_and_faster_kernel_is_used_and_checked_only_once(load_on, clock):
    first, second = Fake(), Fake()
    loaded = load_on(first)
    assert first.ran
    assert launches_used(first, loaded) == {(1,)}
    loaded = load_on(second)
    assert not second.ran
    assert launches_used(second, loaded) == {(1,)}


def test_new_sources_are_checked_again(load_on, clock):
    load_on(Fake())
    newer = Fake()
    newer.version = "2"
    load_on(newer)
    assert newer.ran


@pytest.mark.parametrize(
    ("times", "used"),
    [({(1,): 3e-3}, {(2,)}), ({(1,): 3e-3, (2,): 2e-3}, set())],
)
def test_a_kernel_is_used_only_where_it_is_faster(load_on, clock, caplog, times, used):
    clock.update(times)
    backend = Fake()
    assert launches_used(backend, load_on(backend)) == used
    assert not warnings(caplog)


def test_a_slower_pass_turns_off_only_the_kernel_that_slowed_it(load_on, clock, qwen_folder):
    clock["gated_delta"] = 1.01
    backend = Recurrent()
    assert launches_used(backend, load_on(backend, qwen_folder)) == {(1,)}


def test_a_slower_pass_says_nothing_of_cases_that_it_did_not_run(load_on, clock, monkeypatch):
    clock["matmul"] = 1.2
    monkeypatch.setenv("MLX_MTP_CHECK", "0")
    target, elsewhere = Target(load_on(Fake())[0]), linear_uses([(4, (7, 32))])
    checker, uses = Tuner(target.kernels), tuning.uses_of(target) | elsewhere
    checker.check(uses, tuning.whole_model(target))
    assert list(filter(checker.launch, uses)) == list(elsewhere)


def test_a_timed_pass_pays_for_the_rollback_of_the_last(qwen_folder, monkeypatch):
    model, _ = mlx_mtp.load(qwen_folder, kernels="stock")
    replayed, gated_delta = [], Kernels.gated_delta

    def noting(self, state, past, accepted, *rest):
        replayed.append(accepted)
        return gated_delta(self, state, past, accepted, *rest)

    seconds = passes.pass_timer(Target(model))
    seconds(4)
    monkeypatch.setattr(Kernels, "gated_delta", noting)
    seconds(4)
    assert set(replayed) == {2}


def test_a_wiring_fault_that_the_kernels_own_check_passes_is_caught(
    load_on, clock, qwen_folder, caplog
):
    backend = Recurrent(miswired=True)
    loaded = load_on(backend, qwen_folder)
    alone = Profile(backend)
    assert alone.launch(Case("gated_delta", (), 4)) and not alone.failures
    assert launches_used(backend, loaded) == {(1,)}
    [warning] = warnings(caplog)
    assert "gated_delta kernel, as the whole model gave a wrong answer" in warning
    again = Recurrent(miswired=True)
    assert launches_used(again, load_on(again, qwen_folder)) == {(1,)}


def test_a_kernel_that_passed_in_one_model_is_checked_in_the_next(load_on, clock, qwen_folder):
    backend = Recurrent()
    loaded = load_on(backend, qwen_folder)
    assert launches_used(backend, loaded) == {(1,), "gated_delta"}
    backend.miswired = True
    loaded[0].set_dtype(mx.float16)
    tuning.check_kernels(loaded[0])
    assert tuning.tuner_of(Target(loaded[0])).failures.keys() == {"gated_delta"}


class Eager(Fake):
    """Submits a pass in pieces, as the GPU backends do."""

    submit_every = GpuKernels.submit_every


@pytest.mark.parametrize("ratio", [0.9, 1.1])
def test_a_pass_goes_in_pieces_only_if_that_was_timed_as_faster(load_on, clock, ratio):
    clock["submit_every"] = ratio
    backend = Eager()
    model, _ = load_on(backend)
    assert backend.submit_every(4) == (ratio < 1)
    Tuner(backend).check(tuning.uses_of(Target(model)), None)
    assert not backend.submit_every(4), "without a whole model, no pass was timed"


def test_an_idle_server_finishes_the_check(load_on, clock, monkeypatch):
    monkeypatch.setattr(tuner, "FIRST_USE_SECONDS", 0)
    monkeypatch.setattr(worker, "IDLE_SECONDS", 0)
    backend = Fake()
    loaded = load_on(backend)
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
    assert launches_used(backend, loaded) == {(1,)}


def linear_uses(sizes):
    """Cases of `Fake`, by their tokens, outputs and inputs."""
    return {
        Case("matmul", shape, tokens): Use(
            "matmul", [(mx.zeros((tokens, shape[1])), Weight(mx.ones(shape)))], {None}
        )
        for tokens, shape in sizes
    }


def test_the_cases_that_promise_most_come_first():
    sizes = [(2, (64, 64)), (16, (4096, 4096)), (4, (64, 64)), (4, (4096, 4096))]
    order = by_expected_gain(Fake(), linear_uses(sizes))
    assert [(case.tokens, case.shape) for case in order] == [sizes[i] for i in (3, 2, 1, 0)]


def test_attention_over_a_long_context_comes_before_products(load_on, qwen_folder, monkeypatch):
    monkeypatch.setenv("MLX_MTP_CHECK", "0")
    kernels = MetalKernels()
    uses = tuning.uses_of(Target(load_on(kernels, qwen_folder)[0]))
    order = [(case.op, case.tokens, case.context) for case in by_expected_gain(kernels, uses)]
    assert order.index(("attend", 4, 16384)) < order.index(("matmul", 4, 0))


def test_like_shapes_share_a_timing_but_each_is_checked(clock):
    uses = linear_uses([(4, (2048, 32)), (4, (1024, 32)), (4, (64, 32))])
    checker = Tuner(Fake())
    checker.check(uses, None)
    assert [checker.profile.result(case).timed for case in uses] == [True, False, True]
    assert all(map(checker.launch, uses))
    faulty = Fake(lambda y: y + (y.shape[-1] == 1024) * 99)
    faulty.version = "2"
    checker = Tuner(faulty)
    checker.check(uses, None)
    assert not any(map(checker.launch, uses))


def test_tuning_finds_the_fastest_setting_and_keeps_it(load_on, clock):
    tuning.tune_kernels(load_on(Fake())[0])
    backend = Fake()
    assert launches_used(backend, load_on(backend)) == {(2,)}


def refuse(_):
    raise RuntimeError("Unable to build metal library\nmatmul.metal:3: error: no such type")


@pytest.mark.parametrize(
    ("fault", "cause"),
    [
        (lambda y: y.at[..., -1].add(1.0), "wrong answer"),
        (lambda y: y * mx.nan, "wrong answer"),
        (refuse, "error: no such type"),
    ],
)
def test_a_faulty_kernel_means_stock_and_one_warning(load_on, clock, caplog, fault, cause):
    backend = Fake(fault)
    assert not launches_used(backend, load_on(backend))
    [warning] = warnings(caplog)
    assert cause in warning
    again = Fake(fault)
    load_on(again)
    assert not again.ran


def test_what_is_not_checked_in_time_is_named_and_waits(load_on, clock, monkeypatch, caplog):
    with monkeypatch.context() as patch:
        patch.setattr(tuner, "FIRST_USE_SECONDS", 0)
        hurried = Fake()
        assert not launches_used(hurried, load_on(hurried))
    [warning] = warnings(caplog)
    assert "kernel cases (matmul) are still unchecked" in warning
    backend = Fake()
    assert launches_used(backend, load_on(backend))


def test_the_check_resumes_a_step_at_a_time(load_on, clock, monkeypatch):
    monkeypatch.setattr(tuner, "FIRST_USE_SECONDS", 0)
    backend = Fake()
    loaded = load_on(backend)
    for _ in range(12):
        tuning.resume_check(loaded[0], iter([False, True]).__next__)
    assert backend.ran
    assert not launches_used(backend, loaded), "the whole model has not been checked yet"
    tuning.resume_check(loaded[0], lambda: False)
    assert launches_used(backend, loaded) == {(1,)}
    tuning.resume_check(loaded[0], lambda: pytest.fail("nothing is left"))


def test_running_out_of_memory_is_no_result(load_on, clock):
    def exhaust(_):
        raise RuntimeError("[METAL] Command buffer execution failed: Insufficient Memory")

    short = Fake(exhaust)
    assert not launches_used(short, load_on(short))
    backend = Fake()
    assert launches_used(backend, load_on(backend))


def test_ctrl_c_is_no_result(load_on, clock, caplog):
    with pytest.raises(KeyboardInterrupt):
        load_on(Fake(lambda y: signal.raise_signal(signal.SIGINT)))
    backend = Fake()
    assert launches_used(backend, load_on(backend))
    assert not warnings(caplog)


DYING_CHECK = """
import os, resource, signal, sys, time, types
sys.modules["torch"] = None  # or transformers would spend seconds on importing it
from mlx_mtp.kernels.tuning import faults, profile

resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
signal.signal(signal.SIGHUP, signal.SIG_DFL)
stored = profile.Profile(types.SimpleNamespace(name="fake", version="1"))
for name in sys.argv[1:]:
    if not os.fork():
        faults.HANG_SECONDS = 0 if name == "hung" else 60
        with faults.blaming(stored.path, [name]):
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
        assert Profile(Fake()).failures.keys() == set(faults)
    assert not list(profiles.glob("*.running"))


def test_a_check_under_way_elsewhere_is_left_alone(profiles):
    with blaming(Profile(Fake()).path, ["matmul"]):
        assert not Profile(Fake()).failures
        assert list(profiles.glob("*.running"))


@pytest.mark.parametrize(
    "damage",
    [
        lambda text: text[: len(text) // 2],
        lambda text: "[]",
        lambda text: text.replace('"speedup"', '"other"'),
        lambda text: text.replace("[\n    1\n   ]", "[99]"),
    ],
)
def test_a_damaged_profile_is_rebuilt(load_on, clock, damage):
    load_on(Fake())
    path = Profile(Fake()).path
    whole = path.read_text()
    assert damage(whole) != whole
    path.write_text(damage(whole))
    load_on(Fake())
    assert json.loads(path.read_text()) == json.loads(whole)


def test_a_profile_in_format_2_is_read():
    path = Profile(Fake()).path
    path.parent.mkdir()
    result = {"launch": [2], "speedup": 1.5, "timed": True}
    results = {"matmul (bfloat16, 64) tokens=3 context=0": result}
    path.write_text(json.dumps({"format": 2, "failures": {"attend": "why"}, "results": results}))
    profile = Profile(Fake())
    assert profile.launch(Case("matmul", (mx.bfloat16, 64), 3)) == (2,)
    assert profile.failures == {"attend": "why"}


def test_writers_at_once_lose_nothing():
    cases = [Case("matmul", (n,), 2) for n in range(24)]
    profiles = [Profile(Fake()) for _ in cases]
    for profile, case in zip(profiles, cases, strict=True):
        profile.set(case, TuneResult((1,), 2.0))
    with ThreadPoolExecutor(8) as pool:
        list(pool.map(Profile.save, profiles))
    assert all(map(Profile(Fake()).launch, cases))


def test_an_unwritable_cache_folder_costs_only_the_memory_of_it(load_on, clock, profiles):
    profiles.write_text("a file in the folder's place")
    backend = Fake()
    assert launches_used(backend, load_on(backend))


@pytest.mark.skipif(mx.metal.is_available(), reason="test_gpu_generation.py covers a Mac")
def test_this_machines_own_backend_passes_and_nothing_runs_unchecked(folder, clock, caplog):
    clock.update(dict.fromkeys([(n,) for n in range(65)], 0.0001))
    loaded = mlx_mtp.load(folder)
    kernels = loaded[0].mtp.kernels
    for dtype in (mx.float32, mx.float16):  # a change of type after loading is noticed
        loaded[0].set_dtype(dtype)
        loaded[0].mtp.head.set_dtype(dtype)
        for depth in (0, 2, 9):
            mlx_mtp.generate(*loaded, tiny.PROMPT, max_tokens=20, depth=depth, temp=1.0)
        assert not [
            case for case, used in kernels.plan.items() if kernels.launches(case) and not used
        ]
    assert not warnings(caplog)
