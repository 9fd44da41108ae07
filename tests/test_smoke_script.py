"""The script by which the macOS workflow judges a real model."""

import pytest
from click.testing import CliRunner
from command import mlx_mtp

from mlx_mtp.bench import doctor
from mlx_mtp.kernels import select_kernels
from scripts import smoke_test

RIGHT, WRONG = "  route  right, and used in passes of 1 tokens", "  route  not used: it did not run"


@pytest.mark.parametrize(
    ("report", "backend", "accepted", "drafted", "fault"),
    [
        (RIGHT, "metal", 5, 10, None),
        (RIGHT, "metal", 4, 10, "4 of 10 first drafts were accepted"),
        (RIGHT, "metal", 0, 0, "0 of 0 first drafts were accepted"),
        (WRONG, "metal", 9, 10, "route not used: it did not run"),
        ("", "stock", 9, 10, "there are no kernels here"),
    ],
)
def test_what_counts_as_a_fault(report, backend, accepted, drafted, fault):
    drafting = {"backend": backend, "accepted": accepted, "drafted": drafted}
    assert smoke_test.faults(report, drafting) == ([fault] if fault else [])


def test_it_runs_the_commands_and_reports_before_it_fails(llama_folder, tmp_path, monkeypatch):
    select_kernels()  # compiled in the usual cache folder, before that moves
    monkeypatch.setenv("MLX_MTP_CACHE", str(tmp_path))
    monkeypatch.delenv("MLX_MTP_CHECK")
    monkeypatch.setattr(doctor, "BANDWIDTH_MATRIX", (256, 256))
    monkeypatch.setattr(smoke_test, "command", lambda *arguments: mlx_mtp(*arguments).out)
    monkeypatch.setattr(smoke_test, "LEAST_ACCEPTANCE", 1.1)
    result = CliRunner().invoke(smoke_test.main, [str(llama_folder)])
    assert result.exit_code == 1 and "first drafts were accepted" in result.stderr
    for part in ("The settings are in", "right, and used in", "| depth 1 |", "identical in all"):
        assert part in result.stdout
