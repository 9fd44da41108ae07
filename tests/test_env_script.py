"""The choices of scripts/env.sh, on machines made of stub commands."""

import shutil
import subprocess
from pathlib import Path

import pytest

TOOLS = ("dirname", "sed", "cut", "cksum", "cat", "rm", "touch", "mkdir", "cp")
# Logs its calls, passes the version check, and makes environments that hold a copy of itself.
PYTHON = """echo "${0##*/} $*" >>"$LOG"
for last; do :; done
case "$*" in *"venv "*) mkdir -p "$last/bin" && cp "$0" "$last/bin/python" ;; esac"""
OLD_PYTHON = '[ "$1" != -c ] || exit 1\n' + PYTHON
LINUX = {"uname": "echo Linux", "python3": PYTHON}


def mac(processor="arm64", rosetta=0, version="15.1"):
    uname = f'if [ "$1" = -s ]; then echo Darwin; else echo {processor}; fi'
    stubs = {"uname": uname, "sysctl": f"echo {rosetta}", "sw_vers": f"echo {version}"}
    return stubs | {"python3": PYTHON}


def nvidia(version):
    return LINUX | {"nvidia-smi": f"echo '| Driver Version: 570.1   CUDA Version: {version} |'"}


@pytest.fixture
def set_up(tmp_path):
    root, stubs, log = tmp_path / "a checkout", tmp_path / "bin", tmp_path / "log"
    (root / "scripts").mkdir(parents=True)
    (root / "pyproject.toml").touch()
    script = shutil.copy(Path(__file__).parents[1] / "scripts/env.sh", root / "scripts")
    stubs.mkdir()
    for tool in TOOLS:
        (stubs / tool).symlink_to(shutil.which(tool))

    def run(commands):
        """The exit status, the messages, and the calls of Python and uv other than checks."""
        for name, body in commands.items():
            (stubs / name).write_text(f"#!/bin/sh\n{body}\n")
            (stubs / name).chmod(0o755)
        log.write_text("")
        done = subprocess.run(
            ["/bin/bash", "-euc", '. "$1"; use_environment .venv', "bash", script],
            env={"PATH": str(stubs), "LOG": str(log)},
            capture_output=True,
            text=True,
        )
        calls = [line for line in log.read_text().splitlines() if "venv " in line or "pip " in line]
        return done.returncode, done.stderr, calls

    return run


@pytest.mark.parametrize(
    "machine, extra",
    [
        (LINUX, "[cpu]"),
        (nvidia("11.8"), "[cpu]"),
        (nvidia("12.8"), "[cuda12]"),
        (nvidia("13.0"), "[cuda13]"),
        (LINUX | {"nvidia-smi": "echo 'no driver'; exit 9"}, "[cpu]"),
        (mac(), ""),
    ],
)
def test_the_extra_suits_the_machine_and_is_installed_once(set_up, machine, extra):
    status, _, calls = set_up(machine)
    assert status == 0 and calls[-1].endswith(f"a checkout{extra}")
    assert set_up(machine) == (0, "", [])


@pytest.mark.parametrize(
    "machine, cause",
    [
        (mac("x86_64", rosetta=1), "Rosetta"),
        (mac("x86_64"), "Intel"),
        (mac(version="13.6"), "macOS 14"),
        ({"uname": "echo MINGW64_NT"}, "WSL"),
        (mac() | {"python3": "exit 1"}, "no Python 3.11-3.14"),
    ],
)
def test_an_unfit_machine_gets_one_line(set_up, machine, cause):
    status, said, calls = set_up(machine)
    assert (status, said.count("\n"), calls) == (1, 1, []) and cause in said


def test_an_old_python_gives_way_to_a_newer_one(set_up):
    status, _, calls = set_up(mac() | {"python3": OLD_PYTHON, "python3.12": PYTHON})
    assert status == 0 and calls[0].startswith("python3.12 -m venv")


def test_with_only_an_old_python_uv_fetches_one(set_up):
    status, _, calls = set_up(mac() | {"python3": OLD_PYTHON, "uv": PYTHON})
    assert status == 0 and calls[0].startswith("uv venv") and "--python 3.12" in calls[0]


def test_another_backend_gets_a_fresh_environment(set_up):
    set_up(LINUX)
    _, _, calls = set_up(nvidia("12.8"))
    assert "-m venv" in calls[0] and calls[1].endswith("[cuda12]")


def test_a_failed_installation_is_tried_again(set_up):
    failing = LINUX | {"python3": PYTHON + '\n[ "$2" != pip ]'}
    for _ in range(2):
        status, said, _ = set_up(failing)
        assert status == 1 and "the installation failed" in said
