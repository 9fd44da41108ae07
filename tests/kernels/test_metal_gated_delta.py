"""The gated-delta kernel against the reference."""

import mlx.core as mx
import pytest
from emulator import metal_backend
from emulator.calls import assert_close, check, gated_delta

F16, BF16, F32 = mx.float16, mx.bfloat16, mx.float32
TINY = (2, 4, 32, 16)


@pytest.mark.parametrize(
    ("dtype", "tokens", "heads", "accepted", "commit"),
    [
        (BF16, 4, (16, 48, 128, 128), 2, False),  # Qwen3.6-27B
        (F16, 16, (1, 3, 128, 128), 4, True),
        (F16, 1, (1, 1, 64, 5), 3, False),  # values, decay and beta in the constant address space
        (F32, 3, (2, 6, 24, 37), None, True),
        (F32, 2, TINY, None, False),
    ],
    ids=str,
)
def test_gated_delta(dtype, tokens, heads, accepted, commit):
    check(gated_delta(dtype, tokens, heads, accepted, commit))


def test_every_count_is_one_launch_of_one_compilation():
    with metal_backend() as kernels:
        for accepted in range(5):
            call = gated_delta(F32, 2 + accepted, TINY, accepted, commit=accepted == 3)
            assert_close(call.on(kernels), call.expected())
        assert (len(kernels.log), kernels.log.compilations) == (5, 1)


def test_a_deferred_commit_gives_the_bits_of_an_immediate_one():
    state, past, accepted, queries, writes, _ = gated_delta(F32, 3, TINY, 2, False).args
    with metal_backend() as kernels:
        out, deferred = kernels.gated_delta(state, past, accepted, queries, writes, False)
        _, immediate = kernels.gated_delta(state, None, 0, queries[:, :2], past.first(2), True)
        again, _ = kernels.gated_delta(immediate, None, 0, queries, writes, False)
        assert len(kernels.log) == 3
        assert mx.array_equal(deferred, immediate)
        assert mx.array_equal(out, again)


@pytest.mark.parametrize(("tokens", "key_size"), [(17, 32), (4, 12)])
def test_other_calls_go_to_stock(tokens, key_size):
    call = gated_delta(F32, tokens, (2, 4, key_size, 16), 1, True)
    with metal_backend() as kernels:
        assert_close(call.on(kernels), call.expected(), stock=True)
        assert not kernels.log
