"""The prefix cache on disk. A new `PrefixCache` and a new load stand for a restart."""

import errno
import fcntl
import math
import shutil
import stat
import threading

import families
import numpy as np
import pytest
import tiny
from batches import Batch
from command import mlx_mtp as command
from mlx_lm.tuner.utils import linear_to_lora_layers
from scripted import run, text

from mlx_mtp import MTPError, PrefixCache, load
from mlx_mtp.cache import disk
from mlx_mtp.models import Target

PROMPT = text(0, 90)


def visit(loaded, path, prompt=PROMPT, cache=None, **options):
    """One generation in a process of its own, which says what a cold one says."""
    cache = cache or PrefixCache(path=path)
    warm = run(loaded, 6, prompt, prefix_cache=cache, **options)
    cache.flush()
    cold = run(loaded, 6, prompt, prefix_cache=PrefixCache(0), **options)
    assert (warm.tokens, warm.drafts) == (cold.tokens, cold.drafts)
    return warm


def cached(*arguments, **options):
    return visit(*arguments, **options).last.cached_tokens


def files(path, suffix="*"):
    return sorted(path.glob(f"*/*.{suffix}"))


@pytest.mark.parametrize("name", ["qwen3_next", "gemma4", "deepseek_v3"])
def test_every_kind_of_cache_survives_a_restart_with_the_drafters(name, tmp_path, monkeypatch):
    monkeypatch.setattr(disk, "SPAN", 32)
    reply = visit(families.loaded(name), tmp_path, prefix_marks=[40]).tokens
    later = families.load(name)
    assert cached(later, tmp_path, PROMPT + reply + text(1, 9)) >= 94
    assert cached(later, tmp_path, PROMPT[:40] + text(2, 20)) >= 39


def test_a_quantised_cache_and_a_draft_models(qwen, qwen_folder, tmp_path):
    options = {"kv_bits": 8, "quantized_kv_start": 20, "drafter": "model", "draft_model": qwen[0]}
    reply = visit(qwen, tmp_path, **options).tokens
    assert cached(load(qwen_folder), tmp_path, PROMPT + reply + [65] * 5, **options) >= 94


def test_an_entry_belongs_to_its_weights_adapter_config_and_kv_settings(
    llama, llama_folder, tmp_path
):
    path = tmp_path / "cache"
    visit(llama, path)
    adapted = load(llama_folder)
    linear_to_lora_layers(adapted[0], 1, {"rank": 2, "scale": 5.0, "dropout": 0.0})
    adapted[0].eval()
    one_row = load(llama_folder)
    one_row[0].model.embed_tokens.weight[70, 1] += 1
    other_base = load(llama_folder, model_config={"rope_theta": 500.0})
    for other in (load(tiny.write_llama(tmp_path / "other", seed=1)), adapted, one_row, other_base):
        assert cached(other, path) == 0
    assert cached(llama, path, kv_bits=8, quantized_kv_start=0) == 0
    assert cached(load(llama_folder, kernels="stock"), path) == len(PROMPT) - 1


def test_another_heads_cache_is_left_out(llama, llama_folder, tmp_path):
    visit(llama, tmp_path / "cache")
    other = load(llama_folder, head=tiny.write_llama(tmp_path / "other", seed=1))
    cache = PrefixCache(path=tmp_path / "cache")
    assert run(other, 6, PROMPT, prefix_cache=cache).last.cached_tokens == len(PROMPT) - 1
    assert cache._prefixes[0].drafters["mtp"].kv[0].offset < 10


@pytest.mark.parametrize("suffix", ["entry", "data"])
@pytest.mark.parametrize("damage", ["cut", "deleted"])
def test_a_damaged_entry_is_passed_over_and_replaced(qwen, tmp_path, suffix, damage):
    visit(qwen, tmp_path)
    for file in files(tmp_path, suffix):
        file.write_bytes(file.read_bytes()[: file.stat().st_size // 2])
        if damage == "deleted":
            file.unlink()
    assert [cached(qwen, tmp_path) for _ in range(2)] == [0, len(PROMPT) - 1]
    assert len(files(tmp_path, "entry")) == 1


def test_no_flipped_bit_gives_an_error_or_other_keys(llama, tmp_path):
    """In the archives' own structures, where a checksum does not reach."""
    visit(llama, tmp_path)
    kind = Target(llama[0]).weights_version, None, math.inf
    whole = {file: file.read_bytes() for file in files(tmp_path)}

    def keys():
        reading = disk.DiskCache(tmp_path, 2**30).read(kind, np.array(PROMPT), 1)
        return reading and reading.result() and [np.array(a) for a in reading.result().kv_arrays]

    expected, dropped = keys(), 0
    for file, data in whole.items():
        for at in {*range(0, 200, 5), *range(len(data) - 200, len(data), 9)}:
            file.write_bytes(data[:at] + bytes([data[at] ^ 1 << at % 8]) + data[at + 1 :])
            if found := keys():
                np.testing.assert_equal(found, expected)
            assert bool(found) == bool(files(tmp_path, "entry"))
            dropped += not found
            for own in (file, *[name for name in whole if name.suffix == ".entry"]):
                own.write_bytes(whole[own])
    assert dropped > 50


def test_an_entry_that_is_whole_but_fails_its_request_is_dropped(llama, tmp_path, monkeypatch):
    pack = disk.pack

    def spoilt(tree):
        layout, arrays = pack(tree)
        return layout, [np.full_like(array, 255) for array in arrays]  # NaN

    with monkeypatch.context() as patch:
        patch.setattr(disk, "pack", spoilt)
        visit(llama, tmp_path)
    with pytest.raises(MTPError, match="not finite"):
        visit(llama, tmp_path)
    assert [cached(llama, tmp_path) for _ in range(2)] == [0, len(PROMPT) - 1]


@pytest.mark.parametrize("change", ["deleted", "without data", "locked", "littered"])
def test_saving_and_eviction_go_on_when_the_folder_changes(llama, tmp_path, change):
    cache = PrefixCache(path=(path := tmp_path / "cache"), max_disk_bytes=400_000)
    visit(llama, path, cache=cache)
    with (cache.disk.folder / "lock").open("w") as lock:
        if change == "deleted":
            shutil.rmtree(path)
        elif change == "without data":
            [file.unlink() for file in files(path, "data")]
        elif change == "locked":  # as the last release does while it writes
            fcntl.flock(lock, fcntl.LOCK_EX)
        else:
            (cache.disk.folder / "a.entry").mkdir()
            (cache.disk.folder / "b.data").symlink_to("nowhere")
        visit(llama, path, PROMPT + text(1, 30), cache)
        assert cached(llama, path) == len(PROMPT) - 1
        for seed in (2, 3, 4):
            visit(llama, path, text(seed, 90), cache)
    assert sum(file.lstat().st_size for file in files(path)) <= 410_000
    assert stat.S_IMODE(cache.disk.folder.stat().st_mode) == 0o700


def test_a_batch_goes_on_while_an_entry_is_read(llama, tmp_path, monkeypatch):
    expected, slow, load_entry = visit(llama, tmp_path), threading.Event(), disk.DiskCache._load
    monkeypatch.setattr(disk.DiskCache, "_load", lambda *a: slow.wait() and load_entry(*a))
    batch, cache = Batch(llama), PrefixCache(path=tmp_path)
    warm, other = (batch.add(each, 6, prefix_cache=cache) for each in (PROMPT, text(1, 20)))
    while not other.finished:
        batch.step()
    slow.set()
    batch.finish()
    assert [response.token for response in batch.responses[warm]] == expected.tokens
    assert batch.responses[warm][-1].cached_tokens == len(PROMPT) - 1


def test_another_version_and_the_users_own_files_are_left_alone(llama, tmp_path, monkeypatch):
    (tmp_path / "notes.data").write_text("mine")
    visit(llama, tmp_path)
    before = files(tmp_path)
    monkeypatch.setattr(disk, "FORMAT_VERSION", 2)
    assert cached(llama, tmp_path) == 0
    assert all(file.exists() for file in [*before, tmp_path / "notes.data"])


def test_a_growing_conversation_writes_each_token_about_once(llama, tmp_path):
    cache, prompt = PrefixCache(path=tmp_path), PROMPT
    for turn in range(8):
        prompt = prompt + visit(llama, tmp_path, prompt, cache).tokens + text(turn, 60)
    token_bytes = 3 * 2 * tiny.HEAD_SIZE * 4  # two layers and the head
    assert 1 < cache.disk.written_bytes / (token_bytes * (len(prompt) - 62)) < 1.15
    assert (
        len(files(tmp_path, "entry")) == 1 and cached(llama, tmp_path, prompt) >= len(prompt) - 62
    )


def test_it_is_private_capped_and_written_by_another_thread(llama, tmp_path, monkeypatch):
    threads, savez = set(), np.savez
    monkeypatch.setattr(
        np, "savez", lambda *a, **k: (threads.add(threading.current_thread()), savez(*a, **k))
    )
    cache = PrefixCache(0, tmp_path, max_disk_bytes=400_000)
    for seed in (1, 2, 1, 3):
        visit(llama, tmp_path, text(seed, 90), cache)
    assert 200_000 < sum(file.stat().st_size for file in files(tmp_path)) <= 400_000
    assert [cached(llama, tmp_path, text(seed, 90)) for seed in (1, 2)] == [89, 0]
    assert {stat.S_IMODE(path.stat().st_mode) for path in tmp_path.rglob("*")} == {0o600, 0o700}
    assert threads and threading.current_thread() not in threads


def test_a_full_disk_loses_only_the_entry_being_written(llama, tmp_path, monkeypatch, caplog):
    visit(llama, tmp_path)
    before, savez, calls = files(tmp_path), np.savez, iter(range(99))

    def filling(*arguments, **keywords):
        savez(*arguments, **keywords)
        if next(calls):
            raise OSError(errno.ENOSPC, "No space left on device")

    with monkeypatch.context() as patch:
        patch.setattr(np, "savez", filling)
        visit(llama, tmp_path, PROMPT + text(1, 30))
    assert files(tmp_path) == before and "No space left" in caplog.text
    assert cached(llama, tmp_path) == len(PROMPT) - 1


def test_two_processes_share_a_folder(llama, tmp_path):
    first, second = PrefixCache(path=tmp_path), PrefixCache(path=tmp_path)
    for seed in range(4):
        run(llama, 2, text(seed, 50), prefix_cache=[first, second][seed % 2])
    first.flush(), second.flush()
    assert [cached(llama, tmp_path, text(n, 50), [second, first][n % 2]) for n in range(4)] == [
        49
    ] * 4


def test_the_flag(llama_folder, tmp_path):
    flags = "chat", "--model", llama_folder, "-m", 4, "--cache-dir"
    said = b"Sphinx of black quartz, judge my vow\n"
    runs = [command(*flags, tmp_path / "cache", stdin=said) for _ in range(2)]
    assert "(0 cached)" in runs[0].err and "(53 cached)" in runs[1].err
    (tmp_path / "file").touch()
    command(*flags, tmp_path / "file/cache").assert_refused("cannot keep a cache", "another folder")
    with pytest.raises(MTPError, match="max_disk_bytes"):
        PrefixCache(path=tmp_path, max_disk_bytes=-1)
