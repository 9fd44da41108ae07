"""Packed-row attention against the reference, and the stock calls that stand in for it."""

from unittest.mock import patch

import mlx.core as mx
import pytest
from emulator import metal_backend
from emulator.calls import Call, assert_close, attend, check, in_tree, normal, windowed, with_tail
from mlx_lm.models.cache import KVCache

from mlx_mtp.kernels import Kernels
from mlx_mtp.kernels.metal import stock_attention

F16, BF16, F32 = mx.float16, mx.bfloat16, mx.float32
QWEN, GEMMA_SLIDING, GEMMA_FULL = (24, 4, 256), (32, 16, 256), (32, 4, 512)


@pytest.mark.parametrize(
    ("dtype", "bits", "group", "length", "heads", "tokens", "mask"),
    [
        (BF16, 0, 0, 4, QWEN, 139, "causal"),
        (F16, 4, 64, 4, QWEN, 130, "causal"),  # two queries see nothing of the last span
        (BF16, 8, 64, 13, (6, 1, 256), 77, "causal"),
        (F16, 0, 0, 3, GEMMA_SLIDING, 70, "causal"),
        (BF16, 0, 0, 4, GEMMA_FULL, 67, "causal"),
        (F16, 8, 128, 5, (8, 1, 512), 21, None),
        (F32, 0, 0, 16, (9, 3, 64), 16, "causal"),
        (F32, 4, 32, 1, (1, 1, 64), 1, None),
        (F16, 0, 0, 2, (3, 1, 192), 1031, "causal"),
        (BF16, 4, 128, 2, (2, 1, 128), 8200, "causal"),
    ],
    ids=str,
)
def test_attend(dtype, bits, group, length, heads, tokens, mask):
    check(attend(dtype, bits, group, length, heads, tokens, mask))


@pytest.mark.parametrize(("tokens", "window"), [(70, 67), (200, 9), (5, 512)])
def test_a_sliding_window(tokens, window):
    check(windowed(F32, 4, (4, 2, 64), tokens, window))


@pytest.mark.parametrize(("tokens", "drafts"), [(1, 1), (64, 3), (130, 70)])
def test_a_draft_step_reads_its_tail_and_the_cache_before_it(tokens, drafts):
    check(with_tail(F32, (4, 2, 64), tokens, drafts))


@pytest.mark.parametrize(
    ("bits", "length", "rows", "tokens", "window"),
    [(0, 16, 16, 70, None), (8, 4, 32, 140, None), (0, 7, 7, 70, 12)],
)
def test_a_tree(bits, length, rows, tokens, window):
    check(in_tree(attend(F32, bits, 64, length, (4, 2, 64), tokens), rows, window))


@pytest.mark.parametrize(
    "call",
    [
        lambda: attend(BF16, 8, 64, 4, (6, 1, 256), 70),
        lambda: attend(F16, 4, 32, 3, (8, 1, 512), 35),
        lambda: with_tail(F32, (6, 2, 128), 70, 3),
        lambda: in_tree(attend(F32, 0, 0, 7, (4, 2, 64), 70), 9, 12),
    ],
)
def test_the_form_without_matrices(call):
    check(call(), m5=True)


def test_slices_and_transposed_arrays_are_read_in_place():
    """As Gemma's layers without a cache get them."""
    queries = normal(0, (1, 4, 5, 64), F32)[:, :, 1:].swapaxes(1, 2)
    keys, values = normal(1, (1, 2, 90, 64), F32)[:, :, 7:77], normal(2, (1, 70, 2, 64), F32)
    check(Call("attend", (queries, keys, values.swapaxes(1, 2), None, 0.2, "causal")))


def test_scores_past_the_range_of_exp():
    queries, *rest = attend(F32, 0, 0, 4, (4, 2, 64), 200).args
    check(Call("attend", (queries * 20, *rest)))


def test_a_growing_context_neither_recompiles_nor_copies():
    cache = KVCache()
    with metal_backend() as kernels:
        for seed, added in enumerate((4, 4, 248, 4, 900)):
            new = normal(seed, (1, 2, added, 64), F32)
            stored = cache.update_and_fetch(new, -new)
            call = Call("attend", (normal(9, (1, 4, 4, 64), F32), *stored, cache, 0.1, "causal"))
            assert_close(call.on(kernels), call.expected())
        assert kernels.log.kernels == ["attend", "attend_merge"] * 5
        assert (kernels.log.compilations, kernels.log.copies) == (2, set())


def test_a_row_has_the_same_bits_whatever_follows_it():
    queries, _, _, cache, scale, mask = attend(F32, 0, 0, 4, (4, 2, 64), 130).args
    with metal_backend() as kernels:
        four = kernels.attend(queries, *cache.keys_and_values(), cache, scale, mask)
        cache.trim(3)
        one = kernels.attend(queries[:, :, :1], *cache.keys_and_values(), None, scale, None)
        assert mx.array_equal(four[:, :, :1], one)
        assert len(kernels.log) == 4


@pytest.mark.parametrize("kind", ["array mask", "head size", "prefill"])
def test_other_calls_go_to_stock(kind):
    length = 17 if kind == "prefill" else 12
    heads = (12, 2, 96 if kind == "head size" else 64)
    queries, keys, values, cache, scale, mask = attend(F32, 0, 0, length, heads, 40).args
    if kind == "array mask":
        mask = normal(3, (length, 40), F32) > -1
    call = Call("attend", (queries, keys, values, cache, scale, mask))
    with metal_backend() as kernels:
        assert_close(call.on(kernels), call.expected(), stock=True)
        assert not kernels.log


@pytest.mark.parametrize(
    ("heads", "length", "kind", "expected"),
    [
        (QWEN, 8, "chain", [8]),
        (QWEN, 16, "chain", [8, 8]),
        (QWEN, 17, "chain", [17]),
        ((32, 4, 128), 6, "chain", [6]),
        ((12, 1, 64), 4, "chain", [2, 2]),  # MLX packs nothing for one KV head
        (QWEN, 5, "tree", [5]),
        (QWEN, 6, "tree", []),  # these go as products
        (GEMMA_FULL, 8, "chain", []),
        (QWEN, 4, "quantised", []),
        ((12, 2, 64), 6, "long tree", []),
        ((4, 2, 64), 1, "long quantised", []),
    ],
)
def test_stock_calls_are_those_that_mlx_runs_best(heads, length, kind, expected):
    call = attend(F32, 8 * ("quantised" in kind), 64, length, heads, 4200 if "long" in kind else 20)
    call = in_tree(call, length) if "tree" in kind else call
    with metal_backend() as kernels:
        kernels.default_plan = {}
        with patch.object(Kernels, "attend", autospec=True, side_effect=Kernels.attend) as stock:
            found = call.on(kernels)
    assert [each.args[1].shape[2] for each in stock.call_args_list] == expected
    assert_close(found, call.expected(), stock=True)


@pytest.mark.parametrize(
    ("size", "kind", "expected"),
    [
        (256, "causal", [(18, 48), (18, 66), (1, 67)]),
        (256, "window", [(18, 26), (18, 26), (1, 9)]),
        (64, "window", [(36, 44), (1, 9)]),
        (64, "quantised", [(18, 48), (18, 66), (1, 67)]),
        (64, "causal", [(37, 67)]),  # which MLX fuses
    ],
)
def test_a_prompt_goes_in_blocks_that_read_only_the_keys_they_see(size, kind, expected):
    call = attend(F32, 8 * (kind == "quantised"), 64, 37, (4, 2, size), 67)
    call = windowed(F32, 37, (4, 2, size), 67, 9) if kind == "window" else call
    with (
        metal_backend() as kernels,
        patch.object(stock_attention, "_BLOCK", 18),
        patch.object(Kernels, "attend", autospec=True, side_effect=Kernels.attend) as stock,
    ):
        found = call.on(kernels)
    calls = [each.args for each in stock.call_args_list]
    assert [(args[1].shape[2], args[2][0].shape[-2]) for args in calls] == expected
    assert_close(found, call.expected(), stock=True)
