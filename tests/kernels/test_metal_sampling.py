"""The sampling kernels against the reference, which sorts."""

import random

import mlx.core as mx
import pytest
from emulator import metal_backend
from emulator.calls import check, normal, sample

from mlx_mtp.kernels import Kernels, SamplingParams

F16, BF16, F32 = mx.float16, mx.bfloat16, mx.float32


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
