"""The simulated Mac, as its command runs it. No time of this machine enters its figures here."""

import json
import subprocess
import sys
from pathlib import Path

import pytest


@pytest.mark.skipif(sys.platform != "linux", reason="the simulator builds on MLX's Linux wheel")
def test_it_is_calibrated_and_finds_us_no_slower_than_mlx_lm():
    choices = "--chip", "M4 Pro", "--model", "27B", "--drafter", "block", "--context", "short"
    command = [sys.executable, "-m", "scripts.simulate", *choices, "--no-host", "--json"]
    done = subprocess.run(command, cwd=Path(__file__).parents[1], capture_output=True, text=True)
    assert (done.returncode, done.stderr) == (0, "")
    report = json.loads(done.stdout)
    assert sum(not row["fitted"] for row in report["calibration"]) >= 8
    assert report["median_error"] <= 0.2
    assert [row["text"] for row in report["forecasts"]] == ["code", "prose"]
    for row in report["forecasts"]:
        assert row["decode"] > 1 and row["prefill"] >= 0.98 and row["launches"] <= 0.45
        assert row["check_seconds"][0] <= 6 and row["check_seconds"][1] <= 0.2
    assert [row["launches"] <= 0.45 for row in report["passes"]] == [True]
