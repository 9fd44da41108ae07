"""Two real processes, over the ring backend on loopback, say what one process says."""

import json
import os
import socket
import subprocess
import sys
from contextlib import ExitStack, suppress
from pathlib import Path
from types import SimpleNamespace

import mlx_lm
import numpy as np
import pytest
import ranks
import split_models
from command import mlx_mtp as command
from scripted import run, run_mlx_lm
from tiny import END

import mlx_mtp
from mlx_mtp.cli import cli, launch
from mlx_mtp.loading.memory import weight_bytes
from mlx_mtp.sharding import watchdog

ROOT = Path(__file__).parents[2]
ENVIRONMENT = os.environ | {
    "PYTHONPATH": os.pathsep.join([str(ROOT), str(ROOT / "tests/support")]),
    "MLX_MTP_THREADS": "1",
    "TRANSFORMERS_VERBOSITY": "error",
}
each_family = pytest.mark.parametrize("name", split_models.SPLITTABLE)


def python(module):
    """`python -m`, less the seconds that transformers spends importing PyTorch."""
    start = f"runpy.run_module({module!r}, run_name='__main__')"
    return [sys.executable, "-c", f"import runpy, sys; sys.modules['torch'] = None; {start}"]


def free_ports():
    """The first of two in a row, as mlx.launch takes them."""
    while True:
        with socket.create_server(("127.0.0.1", 0)) as first, socket.socket() as second:
            port = first.getsockname()[1]
            with suppress(OSError, OverflowError):
                second.bind(("127.0.0.1", port + 1))
                return port


def two_ranks(function, root):
    """Started as mlx.launch starts them, but with no launcher to end a rank that hangs."""
    port = free_ports()
    (root / "hosts").write_text(json.dumps([[f"127.0.0.1:{port + rank}"] for rank in (0, 1)]))
    processes = [
        subprocess.Popen(
            [*python("ranks"), function.__name__, root],
            env=ENVIRONMENT | {"MLX_HOSTFILE": str(root / "hosts"), "MLX_RANK": str(rank)},
            stderr=subprocess.PIPE,
            text=True,
        )
        for rank in (0, 1)
    ]
    try:
        errors = [process.communicate(timeout=240)[1] for process in processes]
    finally:
        for process in processes:
            process.kill()
    return errors, [process.returncode for process in processes]


@pytest.fixture(scope="module")
def job(tmp_path_factory):
    root = tmp_path_factory.mktemp("ranks")
    folders = split_models.write(root)
    (root / "folders.json").write_text(json.dumps([folders, split_models.SPLITTABLE]))
    errors, statuses = two_ranks(ranks.everything, root)
    files = [root / f"{rank}.json" for rank in (0, 1)]
    assert all(file.exists() for file in files), "\n".join(errors)
    return SimpleNamespace(
        folders=folders,
        results=[json.loads(file.read_text()) for file in files],
        errors=errors,
        statuses=statuses,
    )


def both(job, key):
    return [results[key] for results in job.results]


def agreed(job, key):
    first, second = both(job, key)
    assert first == second
    return first


@each_family
def test_the_tokens_are_one_processs(job, name):
    first, second = both(job, name)
    assert first["runs"] == second["runs"]
    alone = ranks.generations(mlx_mtp.load(job.folders[name]))
    for kind, generation in alone.items():
        assert first["runs"][kind]["tokens"] == generation.tokens
    expected = next(iter(alone.values())).logprobs[-1]
    np.testing.assert_allclose([first["logprobs"], second["logprobs"]], [expected] * 2, atol=2e-3)
    if name in split_models.WITH_MTP:
        assert first["runs"]["sampled"] == ranks.told(alone["sampled"])  # the drafts too
        assert first["runs"]["sampled"]["mixed"]
        assert any(accepted for *_, accepted in first["runs"]["greedy"]["cycles"])
    else:
        assert any(drafts for _, drafts, _ in first["runs"]["copied"]["cycles"])


@each_family
def test_a_rank_holds_at_most_60_percent_of_the_layers(job, name):
    model, _ = mlx_lm.load(job.folders[name], lazy=True)
    first, second = both(job, name)
    assert max(first["layers"], second["layers"]) <= 0.6 * sum(map(weight_bytes, model.layers))


def test_a_rank_never_holds_the_whole_model_while_it_loads(job):
    whole = weight_bytes(mlx_lm.load(job.folders["wide"], lazy=True)[0])
    for memory in both(job, "memory"):
        assert memory["held"] <= 1.04 * memory["weights"] and memory["peak"] <= 0.65 * whole


@each_family
def test_split_layers_run_on_the_kernels(job, name):
    reached = job.results[1][name]["on_kernels"]
    assert reached and all(reached)


def test_a_bias_is_added_once(job):
    assert np.max(both(job, "biased sums")) < 1e-5


def test_caches_stops_and_callables_work_as_in_one_process(job):
    assert agreed(job, "uses") == ranks.uses(mlx_mtp.load(job.folders["qwen3_5"]))


def test_all_ranks_see_the_end_of_the_text_at_once(job):
    assert agreed(job, "endings") == [[5, 6, 7, 8, END], [5, END]]


def test_rank_0s_clock_chooses_the_depths(job):
    generation = agreed(job, "auto")
    assert generation["tokens"] == run_mlx_lm(mlx_lm.load(job.folders["llama"]), 60).tokens
    assert generation["mixed"] and len({len(drafts) for _, drafts, _ in generation["cycles"]}) > 2


def test_a_plain_pass_is_queued_before_the_last_one_is_waited_for(job):
    generation = agreed(job, "overlap")
    assert generation["tokens"] == run_mlx_lm(mlx_lm.load(job.folders["llama"]), 36).tokens
    drafted = [at for at, (_, drafts, _) in enumerate(generation["cycles"]) if drafts]
    assert drafted == [12, 13, 14]  # wanted from the tenth on
    assert [at for at, waited in enumerate(generation["waited"]) if waited] == [0, *drafted, 15]


def test_mtp_spares_all_reduces(job):
    plain, drafting = agreed(job, "counts")
    # Three layers of two sums each, and the split output head.
    assert plain == {"tokens": 40, "cycles": 40, "sums": 240, "gathers": 40, "messages": 40}
    cycles = drafting["cycles"]
    assert cycles < 30 and drafting["tokens"] == 40
    assert (drafting["sums"], drafting["gathers"]) == (6 * cycles, cycles)
    assert drafting["messages"] <= 3 * cycles


def test_a_script_may_keep_its_model_whole_or_split_it_itself(job):
    expected = run(mlx_mtp.load(job.folders["llama"]), 8).tokens
    assert agreed(job, "other loaders") == {"tokens": [expected] * 3, "messages": 0}


def test_a_rank_checks_its_kernels_without_the_other(job):
    expected = run(mlx_mtp.load(job.folders["llama"]), 8).tokens
    assert both(job, "checking") == [{"tokens": expected, "timed": {}}] * 2


@pytest.mark.parametrize(
    ("case", "cause", "cure"),
    [
        ("family", "cannot split qwen3_next", "without mlx.launch"),
        ("heads", "among 2 ranks (its n_kv_heads is 1)", "a number that divides"),
        ("groups", "among 2 ranks", "a number that divides"),
        ("adapter", "adapters cannot be split", "mlx_lm.fuse"),
        ("one adapter", "on rank 1, adapters cannot be split", "mlx_lm.fuse"),
        ("head", "qwen3 model is split among ranks", "leave out --head"),
        ("missing", "on rank 1, ", "absent"),
        ("models", "different models", "the same files"),
        ("prompts", "requests differ", "the same prompt"),
        ("limits", "requests differ", "limits"),
        ("spaces", "requests differ", "stops"),
        ("one prompt", "on rank 1, the prompt is empty", "at least one token"),
        ("one option", "depth is 99", "use 'auto'"),
        ("no head", "cannot draft with MTP", "--head"),
        ("prefix", "prefix_cache", "use prompt_cache"),
    ],
)
def test_all_ranks_refuse_together(job, case, cause, cure):
    (line,) = agreed(job, "refusals")[case].splitlines()
    assert cure in line.partition(cause)[2]


def test_only_rank_0_prints(job):
    first, second = both(job, "printed")
    assert "Generation: 4 tokens" in first and not second and not job.errors[1]


def test_a_rank_that_dies_ends_the_other_with_an_error(job):
    assert job.statuses == [1, 0]
    assert job.errors[0].splitlines()[-1].startswith("error: rank 0 has lost a neighbour")


def test_a_rank_that_stops_alone_and_calls_again_ends_the_job(tmp_path):
    errors, statuses = two_ranks(ranks.out_of_step, split_models.write_llama(tmp_path / "llama"))
    assert statuses == [1, 1]
    assert errors[1].startswith("error: rank 1 is out of step")


@pytest.fixture
def watched(tmp_path, monkeypatch):
    """The watchdog's sockets in a ring on `host`, at the port of a connection on loopback."""
    with ExitStack() as stack:
        server = stack.enter_context(socket.create_server(("127.0.0.1", 0)))
        stack.enter_context(socket.create_connection(server.getsockname()))

        def sockets(host):
            (tmp_path / "hosts").write_text(json.dumps([[f"{host}:{server.getsockname()[1]}"]]))
            monkeypatch.setenv("MLX_HOSTFILE", str(tmp_path / "hosts"))
            return list(map(stack.enter_context, watchdog._ring_sockets()))

        yield sockets


def test_a_connection_to_another_host_at_a_port_of_the_ring_is_not_watched(watched):
    assert watched("127.0.0.1") and watched("localhost")
    assert not watched("127.0.0.2")


def test_a_scripts_socket_timeout_does_not_make_a_quiet_neighbour_seem_lost(watched):
    socket.setdefaulttimeout(0.01)
    try:
        connection, *_ = watched("127.0.0.1")
    finally:
        socket.setdefaulttimeout(None)
    assert not watchdog._is_closed(connection)


def test_the_command_under_mlx_launch_speaks_once(tmp_path):
    folder = split_models.write_llama(tmp_path / "llama")
    flags = ["generate", "--model", str(folder), "-m", "12", "--temp", "1", "--seed", "3"]
    flags += ["--depth", "2", "--json"]
    script = 'exec "$@" --trace trace-$MLX_RANK'
    launcher = [Path(sys.executable).with_name("mlx.launch"), "--backend", "ring", "-n", "2"]
    launcher += ["-p", str(free_ports()), "--", "bash", "-c", script, "-"]
    done = subprocess.run(
        [*launcher, *python("mlx_mtp"), *flags],
        cwd=tmp_path,
        env=ENVIRONMENT,
        input="",
        capture_output=True,
        text=True,
        timeout=240,
    )
    ours, alone = json.loads(done.stdout), json.loads(command(*flags).out)
    assert ours["tokens"] == alone["tokens"] and ours["accepted"] > 0
    assert done.stderr.count("Generation:") == 1 and "WARN" not in done.stderr
    assert [file.name for file in tmp_path.glob("trace-*")] == ["trace-0"]


@pytest.fixture
def as_rank(monkeypatch):
    """The environment of a launch. What is refused in it is refused before any connection."""
    monkeypatch.setattr(launch, "DEFERENCE_SECONDS", 0)
    return lambda rank: monkeypatch.setenv("MLX_RANK", str(rank))


@pytest.mark.parametrize("name", sorted(cli.commands.keys() - {"generate"}))
def test_every_other_command_is_refused(as_rank, name):
    as_rank(0)
    command(name).assert_refused(f"{name} cannot run distributed", "without mlx.launch")


@pytest.mark.parametrize("rank", [0, 1])
def test_flags_that_cannot_work_are_refused(as_rank, rank):
    as_rank(rank)
    command("generate", "--prompt", "-").assert_refused("standard input", "$(cat FILE)")
    command("generate", "--prompt-cache-file", "x").assert_refused("cannot be split", "leave out")


def test_a_launch_of_one_process_runs_alone(as_rank, llama_folder, tmp_path, monkeypatch):
    as_rank(0)
    (tmp_path / "hosts").write_text("\n")  # as mlx.launch writes it, and MLX cannot read it
    monkeypatch.setenv("MLX_HOSTFILE", str(tmp_path / "hosts"))
    assert command("generate", "--model", llama_folder, "-m", 2).status == 0
