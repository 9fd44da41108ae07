"""The first-use check. Where a verdict depends on time, the clock is scripted."""

import json
import logging
import os
import signal
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import mlx.core as mx
import pytest
import tiny

import mlx_mtp
from mlx_mtp.kernels import select_kernels
from mlx_mtp.kernels.backend import Backend, Case, token_bucket
from mlx_mtp.kernels.tuning import Profile, Verdict, tuner
from mlx_mtp.kernels.tuning.trial import Trial
from mlx_mtp.loading import load as loading
from mlx_mtp.loading import tuning


class Fake(Backend):
    """Has a `matmul` for 2-4 rows, with two launch settings, that does what `fault` says."""

    name, version = "fake", "1"

    def __init__(self, fault=lambda y: y):
        super().__init__()
        self.fault, self.ran = fault, []

    def launches(self, case):
        return [(1,), (2,)] if 2 <= case.tokens <= 4 else []

    def matmul(self, x, weight):
        launch = self.choose(
            Case("matmul", weight.matrix.shape, token_bucket(x.size // x.shape[-1]))
        )
        y = super().matmul(x, weight)
        if launch is None:
            return y
        self.ran.append(launch)
        return self.fault(y)


@pytest.fixture(autouse=True)
def profiles(tmp_path, monkeypatch):
    select_kernels()  # compiled in the usual cache folder, before that moves
    monkeypatch.setenv("MLX_MTP_CACHE", str(tmp_path))
    monkeypatch.delenv("MLX_MTP_CHECK")
    return tmp_path / "profiles"


@pytest.fixture
def clock(monkeypatch):
    """Seconds per call, by launch; and under "pass", per whole pass that uses a kernel."""
    seconds = {None: 2e-3, (1,): 1e-3, (2,): 0.5e-3, "pass": 0.9}

    def pass_timer(target):
        return lambda rows: 1.0 if target.kernels.plan else seconds["pass"]

    monkeypatch.setattr(Trial, "seconds", lambda _, launch, length: seconds[launch])
    monkeypatch.setattr(tuning, "pass_timer", pass_timer)
    return seconds


@pytest.fixture
def load_on(llama_folder, monkeypatch):
    def load(backend):
        with monkeypatch.context() as patch:
            patch.setattr(loading, "select_kernels", lambda _: backend)
            return mlx_mtp.load(llama_folder)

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
    [({(1,): 3e-3}, {(2,)}), ({(1,): 3e-3, (2,): 2e-3}, set()), ({"pass": 1.2}, set())],
)
def test_a_kernel_is_used_only_where_it_is_faster(load_on, clock, caplog, times, used):
    clock.update(times)
    backend = Fake()
    assert launches_used(backend, load_on(backend)) == used
    assert not warnings(caplog)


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


def test_what_is_not_checked_in_time_waits_for_the_next_start(load_on, clock, monkeypatch):
    with monkeypatch.context() as patch:
        patch.setattr(tuner, "FIRST_USE_SECONDS", 0)
        hurried = Fake()
        assert not launches_used(hurried, load_on(hurried))
    backend = Fake()
    assert launches_used(backend, load_on(backend))


def test_running_out_of_memory_is_no_verdict(load_on, clock):
    def exhaust(_):
        raise RuntimeError("[METAL] Command buffer execution failed: Insufficient Memory")

    short = Fake(exhaust)
    assert not launches_used(short, load_on(short))
    backend = Fake()
    assert launches_used(backend, load_on(backend))


def test_ctrl_c_is_no_verdict(load_on, clock, caplog):
    with pytest.raises(KeyboardInterrupt):
        load_on(Fake(lambda y: signal.raise_signal(signal.SIGINT)))
    backend = Fake()
    assert launches_used(backend, load_on(backend))
    assert not warnings(caplog)


DYING_CHECK = """
import os, resource, signal, sys, time, types
from mlx_mtp.kernels.tuning import profile

resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
signal.signal(signal.SIGHUP, signal.SIG_DFL)
stored = profile.Profile(types.SimpleNamespace(name="fake", version="1"))
for name in sys.argv[1:]:
    if not os.fork():
        profile.HANG_SECONDS = 0 if name == "hung" else 60
        with stored.risking(name):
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
    with Profile(Fake()).risking("matmul"):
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
def test_a_damaged_profile_is_rebuilt(load_on, clock, profiles, damage):
    load_on(Fake())
    [path] = profiles.glob("*.json")
    whole = path.read_text()
    assert damage(whole) != whole
    path.write_text(damage(whole))
    load_on(Fake())
    assert json.loads(path.read_text()) == json.loads(whole)


def test_a_profile_in_format_1_is_read():
    path = Profile(Fake()).path
    path.parent.mkdir()
    verdict = {"launch": [2], "speedup": 1.5, "timed": True}
    verdicts = {"matmul (bfloat16, 64) rows=3 context=0": verdict}
    path.write_text(json.dumps({"format": 1, "failures": {"attend": "why"}, "verdicts": verdicts}))
    profile = Profile(Fake())
    assert profile.launch(Case("matmul", (mx.bfloat16, 64), 3)) == (2,)
    assert profile.failures == {"attend": "why"}


def test_writers_at_once_lose_nothing():
    cases = [Case("matmul", (n,), 2) for n in range(24)]
    profiles = [Profile(Fake()) for _ in cases]
    for profile, case in zip(profiles, cases, strict=True):
        profile.set(case, Verdict((1,), 2.0))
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
