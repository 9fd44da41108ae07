"""The CUDA kernels under the emulator's checks of bounds, alignment, races and thread order."""

import mlx.core as mx
import pytest
from emulator import KernelFault, calls, gpu_backend, require_emulator

from mlx_mtp.kernels import Kernels
from mlx_mtp.kernels.gpu.sources import CUDA

F32, F16, BF16 = mx.float32, mx.float16, mx.bfloat16
# Enough inputs for each warp to go round its loop, and a last step that only some lanes have.
CALLS = {
    "matmul": lambda: calls.linear("matmul", BF16, 4, 32, 3, 37, 2208),
    "swiglu": lambda: calls.linear("swiglu", BF16, 8, 32, 11, 21, 608),
    "plain": lambda: calls.linear("swiglu", F16, 0, 0, 8, 21, 272),
    "delta": lambda: calls.gated_delta(BF16, 3, (2, 6, 24, 37), 2, False),
    "tree": lambda: calls.in_tree(calls.gated_delta(BF16, 13, (1, 2, 24, 5), 2, False), 13),
}
# name: (call, file, old text, new text, the message of the check that catches it)
BUGS = {
    "no barrier": ("plain", "linear.cuh", "__syncthreads();", "", "race|uninitialised"),
    "swapped": ("plain", "tensor_form.cuh", "upper.at[i], lower", "lower.at[i], upper", "wrong"),
    "spare lanes": ("delta", "gated_delta.cu", "min(wanted, size - 1)", "wanted", "bounds read"),
}  # fmt: skip


@pytest.fixture(autouse=True)
def rounded_weights(monkeypatch):
    """The tensor cores take weights in the activations' type, as MLX's own kernels do."""
    monkeypatch.setattr(calls, "TOLERANCE", calls.TOLERANCE | {BF16: 8e-3, F16: 1e-3})


@pytest.mark.parametrize("name", CALLS)
def test_every_launch_is_right(name):
    calls.check(CALLS[name](), "cuda")


@pytest.mark.parametrize(
    ("name", "shifted"),
    [("matmul", "x"), ("swiglu", "up_matrix"), ("delta", "state queries keys past_keys")],
)
def test_a_slice_may_start_anywhere(name, shifted):
    call = CALLS[name]()
    with gpu_backend("cuda", shifted=shifted.split()) as kernels:
        calls.assert_close(call.on(kernels), call.expected())


def test_the_unpacked_weights_are_mlxs_to_the_bit():
    call = CALLS["swiglu"]()
    _, gate, _ = call.args
    levels = mx.arange(21 * 608).astype(mx.uint8).view(mx.uint32).reshape(21, -1)  # all 256
    weight = gate._replace(matrix=levels, scales=gate.scales * 0 + 1, biases=gate.biases * 0)
    with gpu_backend("cuda", checked=False) as kernels:
        ours = kernels.matmul(mx.eye(16, 608, dtype=BF16), weight)
    expected = mx.dequantize(weight.matrix, weight.scales, weight.biases, 32, 8)[:, :16].T
    assert mx.array_equal(ours, expected)


def test_a_row_has_the_same_bits_at_any_row_count_and_weights_are_read_once():
    _, weight = CALLS["matmul"]().args
    x = calls.normal(0, (8, 2208), BF16)
    with gpu_backend("cuda") as kernels:
        assert mx.array_equal(kernels.matmul(x[:1], weight), kernels.matmul(x, weight)[:1])
    one, eight = ({**record.bytes_read, "x": 0} for record in kernels.log)
    assert one == eight


@pytest.mark.parametrize(
    "mask",
    ["causal", None, mx.random.bernoulli(0.7, (4, 30), key=mx.random.key(0))],
    ids=["causal", "none", "array"],
)
@pytest.mark.parametrize(("size", "lengths"), [(128, [1] * 4), (256, [4])])
def test_attention_is_split_only_for_cudnn(mask, size, lengths, monkeypatch):
    call, seen = calls.attend(F16, 0, 0, 4, (4, 2, size), 30, mask), []
    expected, attention = call.on(Kernels()), mx.fast.scaled_dot_product_attention

    def counted(queries, *rest, **options):
        seen.append(queries.shape[2])
        return attention(queries, *rest, **options)

    monkeypatch.setattr(mx.fast, "scaled_dot_product_attention", counted)
    with gpu_backend("cuda") as kernels:
        assert mx.allclose(call.on(kernels)[0], expected[0], atol=1e-2)
    assert seen == lengths


@pytest.mark.parametrize("name", BUGS)
def test_a_planted_bug_is_caught(name, monkeypatch):
    require_emulator()
    call, file, old, new, message = BUGS[name]
    assert old in CUDA.texts[file]
    monkeypatch.setitem(CUDA.texts, file, CUDA.texts[file].replace(old, new))
    with pytest.raises((AssertionError, KernelFault), match=message):
        calls.check(CALLS[call](), "cuda")
