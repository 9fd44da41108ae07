"""The sampling kernels against the reference, which sorts."""

import random

import mlx.core as mx
import pytest
from emulator import metal_backend
from emulator.calls import check, draft_sample, normal, sample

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
        sampled = [call.on(kernels)[0].item() for call in calls]
        assert (len(kernels.log), kernels.log.compilations) == (80, 2)
    assert sampled == [call.expected()[0].item() for call in calls]


def test_ties_go_to_the_lowest_column():
    matrix = mx.zeros((4999, 16), BF16)
    matrix[mx.array([4900, 4133, 38, 37, 700])] = 1
    with metal_backend() as kernels:
        token = kernels.draft_sample(
            mx.ones((1, 16), BF16), Weight(matrix), SamplingParams(), 0, None
        )
        assert (token.item(), len(kernels.log)) == (37, 2)


@pytest.mark.parametrize("value", [mx.nan, mx.inf])
@pytest.mark.parametrize("temp", [0.0, 1.0])
def test_broken_logits_give_a_valid_id(value, temp):
    x, *rest, ids = draft_sample(F32, 4, 333, 64, temp, True).args
    with metal_backend() as kernels:
        assert kernels.draft_sample(x * value, *rest, ids).item() in ids.tolist()
        assert len(kernels.log) == 2


def test_a_filtered_draft_takes_two_launches_after_its_product():
    x, weight, _, key, ids = draft_sample(F32, 4, 333, 64, 1.0, True).args
    args = x, weight, SamplingParams(temp=5.0, top_p=0.95, top_k=20), key, ids
    with metal_backend() as kernels:
        assert kernels.draft_sample(*args).item() == Kernels().draft_sample(*args).item()
        assert kernels.log.kernels == ["sample_chunks", "sample"]


@pytest.mark.parametrize(
    ("dtype", "tokens", "size", "params", "trimmed"),
    [
        (BF16, 2, 70001, SamplingParams(1.0, top_p=0.95, top_k=20), False),  # chunks > threads
        (F32, 1, 5, SamplingParams(3.0, top_k=2), True),  # all in the constant address space
    ],
    ids=str,
)
def test_sample(dtype, tokens, size, params, trimmed):
    check(sample(dtype, tokens, size, params, trimmed))


def test_any_filters_give_the_references_tokens():
    """Rounded logits tie often, at the filters' edges too. Half are barred, as by a grammar."""
    draw = random.Random(0)
    with metal_backend(checked=False) as kernels:
        for seed in range(40):
            params = SamplingParams(
                temp=draw.choice([0.05, 0.7, 1.0, 9.0]),
                top_p=draw.choice([0, 0.01, 0.5, 0.95, 1]),
                min_p=draw.choice([0, 0, 0.05, 1]),
                min_tokens_to_keep=draw.choice([1, 7]),
                top_k=draw.choice([0, 1, 20, 300, 5000]),
            )
            logits = normal(seed, (16, 1100), F32, draw.choice([0.5, 3, 20]))
            logits = mx.round(2 * logits) / 2 if seed % 2 else logits
            if seed % 3 == 0:
                logits[:, :550] = -mx.inf
            args = logits, params, [draw.getrandbits(64) for _ in logits]
            assert kernels.sample(*args)[0].tolist() == Kernels().sample(*args)[0].tolist(), params
        assert (len(kernels.log), kernels.log.compilations) == (80, 2)


@pytest.mark.parametrize("value", [mx.nan, mx.inf, -mx.inf])
def test_sampling_from_broken_logits_ends_with_a_valid_id(value):
    logits, params = normal(0, (16, 1100), F32), SamplingParams(1.0, top_p=0.5, top_k=3)
    logits[:8], logits[8:, ::3] = value, value
    with metal_backend(checked=False) as kernels:
        assert kernels.sample(logits, params, range(16))[0].max() < 1100
        assert len(kernels.log) == 2
