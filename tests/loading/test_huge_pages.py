"""Which memory is advised into huge pages. Whether Linux grants them depends on the machine."""

import os
import sys
import threading

import mlx.core as mx
import mlx.nn as nn
import pytest

from mlx_mtp.loading import huge_pages

MB = 1 << 20


def test_only_pages_that_weights_fill_are_advised():
    close = [(5 * MB + 1000, 2 * MB), (3 * MB, 2 * MB), (4 * MB, 10)]
    far_apart = [(20 * MB, MB // 2), (21 * MB, MB)]
    exact = [(30 * MB, 4 * MB)]
    assert list(huge_pages.whole_pages(exact + close + far_apart)) == [4 * MB, 30 * MB, 32 * MB]


@pytest.mark.skipif(sys.platform != "linux", reason="huge pages are Linux's")
@pytest.mark.parametrize("setting", ["always [madvise] never", "always madvise [never]"])
def test_the_weights_and_the_callers_priority_stay_as_they_are(setting, tmp_path, monkeypatch):
    monkeypatch.setattr(huge_pages, "SETTING", tmp_path / "enabled")
    huge_pages.SETTING.write_text(setting)
    started = []
    monkeypatch.setattr(threading.Thread, "start", record(threading.Thread.start, started))
    model, priority = nn.Module(), os.nice(0)
    model.weight, model.strided = mx.arange(MB + 9), mx.ones((4, 4)).T
    with mx.stream(mx.cpu):
        huge_pages.use_huge_pages(model)
    for thread in started:
        thread.join()
    assert len(started) == ("[madvise]" in setting)
    assert mx.array_equal(model.weight, mx.arange(MB + 9)) and os.nice(0) == priority


def record(start, started):
    return lambda thread: (started.append(thread), start(thread))
