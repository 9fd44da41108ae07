"""The few-row linear kernels against the reference."""

import mlx.core as mx
import pytest
from emulator import instructions, metal_backend, require_emulator
from emulator.calls import Call, assert_close, check, linear, normal

from mlx_mtp.kernels import Kernels
from scripts.simulate import prices

F16, BF16, F32 = mx.float16, mx.bfloat16, mx.float32


@pytest.mark.parametrize("inputs", [5120, 6144, 17408, 5376, 8192, 21504])
@pytest.mark.parametrize(("dtype", "tokens"), [(BF16, 4), (F16, 8)], ids=str)
def test_matmul_at_the_widths_of_qwen_27b_and_gemma_31b(dtype, tokens, inputs):
    check(linear("matmul", dtype, 4, 64, tokens, 48, inputs))


@pytest.mark.parametrize(
    ("dtype", "bits", "group", "tokens", "outputs", "inputs"),
    [
        (F16, 4, 32, 2, 37, 1312),
        (BF16, 4, 128, 3, 5, 384),
        (F32, 4, 64, 4, 33, 64),
        (BF16, 4, 32, 7, 19, 384),
        (F16, 4, 64, 5, 8201, 128),  # the wide threadgroups
        (F16, 8, 32, 4, 17, 96),
        (BF16, 8, 64, 3, 35, 5120),
        (BF16, 8, 128, 6, 3, 640),
        (F16, 0, 0, 2, 2, 16),
        (F16, 0, 0, 13, 23, 320),
        (BF16, 0, 0, 4, 41, 5120),
        (F32, 0, 0, 4, 9, 80),
        (F16, 4, 64, 4, 3, 128),  # six scales: the constant address space
    ],
    ids=str,
)
def test_matmul_at_ragged_shapes(dtype, bits, group, tokens, outputs, inputs):
    check(linear("matmul", dtype, bits, group, tokens, outputs, inputs))


def test_matmul_takes_a_batch_and_a_bias():
    x, weight = linear("matmul", F32, 4, 64, 4, 33, 64).args
    check(Call("matmul", (x.reshape(2, 2, -1), weight._replace(bias=normal(3, (33,), F32)))))


def test_activations_beyond_the_range_of_float16():
    x, weight = linear("matmul", BF16, 4, 64, 4, 48, 128).args
    check(Call("matmul", (x * 1e6, weight)))


def test_activations_far_from_zero_do_not_drown_the_codes():
    x, weight = linear("matmul", F16, 4, 64, 8, 48, 1024).args
    check(Call("matmul", (mx.abs(x) + 10, weight)))


def test_fewer_instructions_than_mlx_and_as_many_as_the_simulator_assumes():
    require_emulator()
    stock, ours = (instructions.counted(s, 4, 64, width) for s, width in ((True, 32), (False, 64)))
    assert ours.instructions < 0.6 * stock.instructions
    assert ours.cycles / stock.cycles == pytest.approx(prices.OUR_UNPACK[64, 64], abs=0.03)


@pytest.mark.parametrize(("dtype", "counts"), [(F32, (2, 3, 4)), (F16, (4, 5, 8))], ids=str)
def test_a_row_has_the_same_bits_at_any_row_count_of_a_form(dtype, counts):
    x, weight = linear("matmul", dtype, 4, 64, 8, 20, 1408).args
    with metal_backend(checked=False) as kernels:
        first, *others = (kernels.matmul(x[:, :tokens], weight)[:, :2] for tokens in counts)
        assert all(mx.array_equal(first, other) for other in others)
        assert len(kernels.log) == len(counts)


def test_sizes_and_the_rows_of_a_band_share_a_compilation():
    with metal_backend() as kernels:
        for tokens, outputs, inputs in [(5, 16, 128), (7, 40, 256), (8, 99, 384)]:
            call = linear("matmul", F16, 4, 64, tokens, outputs, inputs)
            assert_close(call.on(kernels), call.expected())
        assert (len(kernels.log), kernels.log.compilations) == (3, 1)


@pytest.mark.parametrize(
    ("bits", "tokens", "inputs", "x_dtype"),
    [(4, 1, 64, F16), (4, 9, 128, F16), (6, 4, 64, F16), (0, 4, 24, F16), (4, 4, 64, F32)],
    ids=["one token", "9 tokens", "6 bits", "odd width", "mixed types"],
)
def test_other_calls_go_to_stock(bits, tokens, inputs, x_dtype):
    x, weight = linear("matmul", F16, bits, 64, tokens, 8, inputs).args
    x = x.astype(x_dtype)
    with metal_backend() as kernels:
        assert mx.array_equal(kernels.matmul(x, weight), Kernels().matmul(x, weight))
        assert not kernels.log


@pytest.mark.parametrize("bits", [0, 4])
def test_mismatched_sizes_raise(bits):
    _, weight = linear("matmul", F16, bits, 64, 4, 8, 64).args
    with metal_backend() as kernels, pytest.raises(ValueError, match="matmul"):
        kernels.matmul(mx.zeros((4, 128), F16), weight)
