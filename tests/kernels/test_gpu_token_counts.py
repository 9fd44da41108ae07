"""A batch can hold any number of tokens: a GPU kernel takes the call, or stock MLX does."""

import sys

import mlx.core as mx
import pytest
from emulator import calls, gpu_backend

COUNTS = [*range(1, 19), 33, 70]
CALLS = {
    "matmul": lambda count: calls.linear("matmul", mx.float16, 4, 64, count, 24, 128),
    "swiglu": lambda count: calls.linear("swiglu", mx.float32, 4, 64, count, 24, 128),
    "gated_delta": lambda count: calls.gated_delta(mx.float32, count, (1, 2, 32, 8), 2, False),
    "attend": lambda count: calls.attend(mx.float32, 0, 0, count, (2, 1, 64), 80),
}
TAKEN = {
    ("metal", "matmul"): range(2, 9),
    ("metal", "attend"): range(2, 17),
}
if sys.platform == "linux":
    TAKEN |= {
        ("cuda", "matmul"): range(1, 17),
        ("cuda", "swiglu"): range(1, 17),
        ("cuda", "gated_delta"): range(1, 17),
        ("cuda", "attend"): (),
    }


@pytest.mark.parametrize(("backend", "op"), TAKEN)
def test_every_token_count_is_right(backend, op):
    with gpu_backend(backend, checked=False) as kernels:
        for count in COUNTS:
            call, taken = CALLS[op](count), count in TAKEN[backend, op]
            kernels.log.clear()
            calls.assert_close(call.on(kernels), call.expected(), stock=not taken)
            assert (op in kernels.log.kernels) == taken, count
