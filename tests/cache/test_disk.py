"""The prefix cache on disk. A new `PrefixCache` and a new load stand for a restart."""

import errno
import stat
import threading

import families
import numpy as np
import pytest
import tiny
from command import mlx_mtp as command
from mlx_lm.tuner.utils import linear_to_lora_layers
from scripted import run, text

from mlx_mtp import MTPError, PrefixCache, load
from mlx_mtp.cache import disk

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
@pytest.mark.parametrize("damage", ["cut", "flipped", "emptied", "deleted"])
def test_a_damaged_entry_is_passed_over_and_replaced(qwen, tmp_path, suffix, damage):
    visit(qwen, tmp_path)
    for file in files(tmp_path, suffix):
        data = bytearray(file.read_bytes())
        data[300] ^= 1
        file.write_bytes({"cut": data[: len(data) // 2], "flipped": data}.get(damage, b""))
        if damage == "deleted":
            file.unlink()
    assert [cached(qwen, tmp_path) for _ in range(2)] == [0, len(PROMPT) - 1]
    assert len(files(tmp_path, "entry")) == 1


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
