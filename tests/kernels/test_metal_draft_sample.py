"""The fused draft pick against the reference."""

import mlx.core as mx
import pytest
from emulator import metal_backend
from emulator.calls import check, draft_sample

from mlx_mtp.kernels import Kernels, SamplingParams, Weight

F16, BF16, F32 = mx.float16, mx.bfloat16, mx.float32


@pytest.mark.parametrize(
    ("dtype", "bits", "outputs", "inputs", "temp", "trimmed"),
    [
        (BF16, 4, 256, 5120, 0.7, True),  # Qwen3.6-27B
        (F16, 8, 256, 1024, 0.0, False),  # Gemma 4 31B's assistant
        (BF16, 0, 4999, 48, 1.0, False),  # more candidates than the merge has threads
        (F16, 4, 5, 64, 1.0, True),  # ids and scales in the constant address space
    ],
    ids=str,
)
def test_draft_sample(dtype, bits, outputs, inputs, temp, trimmed):
    check(draft_sample(dtype, bits, outputs, inputs, temp, trimmed))


@pytest.mark.parametrize("trimmed", [False, True])
def test_the_noise_is_the_references(trimmed):
    calls = [draft_sample(F32, 4, 333, 64, 0.8, trimmed, key) for key in range(40)]
    with metal_backend() as kernels:
        picks = [call.on(kernels)[0].item() for call in calls]
        assert (len(kernels.log), kernels.log.compilations) == (80, 2)
    assert picks == [call.expected()[0].item() for call in calls]


def test_ties_go_to_the_lowest_column():
    matrix = mx.zeros((4999, 16), BF16)
    matrix[mx.array([4900, 4133, 38, 37, 700])] = 1
    with metal_backend() as kernels:
        pick = kernels.draft_sample(
            mx.ones((1, 16), BF16), Weight(matrix), SamplingParams(), 0, None
        )
        assert (pick.item(), len(kernels.log)) == (37, 2)


@pytest.mark.parametrize("value", [mx.nan, mx.inf])
@pytest.mark.parametrize("temp", [0.0, 1.0])
def test_broken_logits_give_a_valid_id(value, temp):
    x, *rest, ids = draft_sample(F32, 4, 333, 64, temp, True).args
    with metal_backend() as kernels:
        assert kernels.draft_sample(x * value, *rest, ids).item() in ids.tolist()
        assert len(kernels.log) == 2


def test_filters_go_to_stock():
    x, weight, _, key, ids = draft_sample(F32, 4, 333, 64, 1.0, True).args
    args = x, weight, SamplingParams(temp=5.0, top_k=2), key, ids
    with metal_backend() as kernels:
        assert kernels.draft_sample(*args).item() == Kernels().draft_sample(*args).item()
        assert not kernels.log
