"""The fused gate, up and SiLU kernel against the reference."""

import mlx.core as mx
import pytest
from emulator import metal_backend
from emulator.calls import Call, assert_close, check, linear, normal

from mlx_mtp.kernels import Norm

F16, BF16, F32 = mx.float16, mx.bfloat16, mx.float32


@pytest.mark.parametrize(
    ("dtype", "bits", "group", "tokens", "outputs", "inputs"),
    [
        (BF16, 4, 64, 4, 64, 5120),  # Qwen3.6-27B
        (F16, 8, 64, 3, 64, 5376),  # Gemma 4 31B
        (F16, 0, 0, 11, 21, 80),
        (F16, 4, 32, 3, 7, 32),  # seven scales: the constant address space
    ],
    ids=str,
)
def test_swiglu(dtype, bits, group, tokens, outputs, inputs):
    check(linear("swiglu", dtype, bits, group, tokens, outputs, inputs))


def test_a_norm_that_drives_the_gate_past_the_range_of_exp():
    call = linear("swiglu", F32, 4, 64, 3, 40, 128)
    check(Call("swiglu", (*call.args, Norm(normal(3, (128,), F32, 200.0), 1e-6))))


@pytest.mark.parametrize("difference", ["bias", "format"])
def test_unlike_matrices_run_apart(difference):
    x, gate, up = linear("swiglu", F32, 4, 64, 4, 33, 64).args
    if difference == "bias":
        up = up._replace(bias=normal(3, (33,), F32))
    else:
        up = linear("matmul", F32, 0, 0, 4, 33, 64).args[1]
    call = Call("swiglu", (x, gate, up))
    with metal_backend() as kernels:
        assert_close(call.on(kernels), call.expected())
        assert kernels.log.kernels == ["matmul", "matmul"]
