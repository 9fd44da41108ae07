"""What loading takes of the machine's memory."""

import gc

import families
import mlx.core as mx
import pytest
import tiny
from mlx.utils import tree_flatten

from mlx_mtp import load
from mlx_mtp.loading import memory
from mlx_mtp.loading.memory import weight_bytes


@pytest.fixture(scope="module")
def official(tmp_path_factory):
    """Deep enough that, as in a real model, the head is a small part of it."""
    return tiny.write_llama(tmp_path_factory.mktemp("deep"), num_hidden_layers=24)


@pytest.mark.parametrize("kind", ["official", "qwen", "quantised", "stacked experts"])
def test_loading_peaks_near_the_weights_and_the_head(official, qwen_folder, tmp_path, kind):
    folder = qwen_folder if kind == "qwen" else official
    if kind == "quantised":
        folder = tiny.convert(official, tmp_path / "4bit", bits=4)
    if kind == "stacked experts":
        folder, _ = families.folders("glm4_moe")
    gc.collect()
    mx.synchronize()
    mx.clear_cache()  # a reused buffer may be larger than its array
    before = mx.get_active_memory()
    mx.reset_peak_memory()
    model, _ = load(folder)
    peak, held = mx.get_peak_memory() - before, mx.get_active_memory() - before
    assert hasattr(model.mtp.head.fc, "bits") == (kind == "quantised")
    weights = weight_bytes(model) + weight_bytes(model.mtp.head)
    # Metal rounds each buffer of over a page up to whole pages, which shows in so small a model.
    rounding = 16384 * len(tree_flatten(model.parameters())) * mx.metal.is_available()
    assert weights <= held <= peak <= 1.1 * weights + rounding


def test_a_model_that_is_too_large_gets_one_warning_before_it_is_read(official, monkeypatch):
    gc.collect()
    before, warned = mx.get_active_memory(), []
    monkeypatch.setattr(memory.log, "warning", lambda *_: warned.append(mx.get_active_memory()))
    size = weight_bytes(load(official, lazy=True)[0])
    assert not warned
    gc.collect()
    monkeypatch.setattr(memory, "usable_bytes", lambda: size - 1)
    load(official)
    assert len(warned) == 1 and warned[0] - before < size / 2


def test_the_warning_comes_before_the_download(hub, monkeypatch):
    warned = []
    monkeypatch.setattr(memory, "usable_bytes", lambda: 1000)
    monkeypatch.setattr(memory.log, "warning", lambda _, text: warned.append((text, *hub.fetched)))
    load("some/llama")
    ((text, *fetched),) = warned
    assert "some/llama is too large" in text and fetched == ["config.json"]
