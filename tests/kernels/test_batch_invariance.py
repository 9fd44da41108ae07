"""On the CPU kernels a token has the same bits at any token count, whatever its neighbours."""

import itertools
import sys

import mlx.core as mx
import mlx.nn as nn
import pytest
from emulator import calls
from emulator.calls import normal, weight
from mlx_lm.models.cache import KVCache

from mlx_mtp.kernels import (
    DecoderLayer,
    DecoderLayers,
    DeltaInputs,
    Norm,
    PackedCache,
    SamplingParams,
    TailCache,
    WindowMask,
)
from mlx_mtp.kernels.cpu import CpuKernels

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="the CPU backend is Linux's")

F32, F16, BF16 = mx.float32, mx.float16, mx.bfloat16
FORMATS = [
    *((dtype, 0, 0) for dtype in (F32, F16, BF16)),
    *((dtype, bits, 64) for dtype in (F32, F16, BF16) for bits in (4, 8)),
    (BF16, 5, 64),
    (F16, 6, 64),
    (BF16, 4, 32),
    (BF16, 4, 128),
]
# Every size of tile, both sides of each limit in the kernels, and a long prefill chunk.
CHUNKS = [*range(1, 18), 31, 33, 63, 65, 130, 1100]
TOKENS = sum(CHUNKS)
ATTENTION = 64, nn.RoPE(64), 0.125, "causal"


def chunks(sizes=CHUNKS):
    ends = itertools.accumulate(sizes, initial=0)
    return [slice(*pair) for pair in itertools.pairwise(ends)]


def assert_chunks_match_whole(run, x):
    parts = [run(x[:, chunk]) for chunk in chunks()]
    assert mx.array_equal(mx.concatenate(parts, axis=1), run(x))


@pytest.mark.parametrize(("dtype", "bits", "group"), FORMATS, ids=str)
def test_linear_layers(dtype, bits, group):
    kernels, x = CpuKernels(), normal(0, (1, TOKENS, 384), dtype)
    gate, up = (weight(seed, 75, 384, dtype, bits, group) for seed in (1, 2))
    biased, norm = up._replace(bias=normal(3, (75,), dtype)), Norm(normal(4, (384,), dtype), 1e-5)
    assert_chunks_match_whole(lambda x: kernels.linear(x, [biased], norm, x[..., :75])[0], x)
    assert_chunks_match_whole(lambda x: kernels.swiglu(x, gate, up, norm), x)
    assert_chunks_match_whole(lambda x: kernels.rms_norm(x, norm), x)


@pytest.mark.parametrize(("dtype", "bits", "group"), FORMATS, ids=str)
def test_threads_and_a_broken_neighbour_change_nothing(dtype, bits, group, monkeypatch):
    x, matrix = normal(0, (7, 128), dtype), weight(1, 203, 128, dtype, bits, group)
    expected = CpuKernels().matmul(x, matrix)[::2]
    x[1], x[3], x[5] = mx.nan, mx.inf, 60000
    for threads in "1", "3":
        monkeypatch.setenv("MLX_MTP_THREADS", threads)
        assert mx.array_equal(CpuKernels().matmul(x, matrix)[::2], expected)


@pytest.mark.parametrize("dtype", [F32, F16, BF16], ids=str)
def test_attention(dtype):
    kernels, x = CpuKernels(), normal(0, (1, TOKENS, 320), dtype)

    def attend(x, cache):
        return kernels.attention(*mx.split(x, [192, 256], axis=2), cache, *ATTENTION)

    cache, whole = KVCache(), attend(x, KVCache())
    parts = [attend(x[:, chunk], cache) for chunk in chunks()]
    assert mx.array_equal(mx.concatenate(parts, axis=1), whole)
    cache.trim(5)
    tail = TailCache(cache)
    for token in range(TOKENS - 5, TOKENS):
        assert mx.array_equal(attend(x[:, token, None], tail), whole[:, token, None])


@pytest.mark.parametrize("dtype", [F32, BF16], ids=str)
def test_attention_in_a_sliding_window(dtype):
    kernels, window = CpuKernels(), 45
    queries, keys, values = (normal(n, (1, h, TOKENS, 32), dtype) for n, h in enumerate((3, 1, 1)))

    def attend(chunk):
        seen = slice(max(0, chunk.start + 1 - window), chunk.stop)
        mask = WindowMask("unused", window) if chunk.stop - chunk.start > 1 else None
        inputs = queries[:, :, chunk], keys[:, :, seen], values[:, :, seen]
        return kernels.attend(*inputs, None, 0.2, mask)

    parts = [attend(chunk) for chunk in chunks(CHUNKS[::-1])]
    assert mx.array_equal(mx.concatenate(parts, axis=2), attend(slice(0, TOKENS)))


@pytest.mark.parametrize(("dtype", "bits", "group"), FORMATS, ids=str)
def test_fused_layers_match_their_parts(dtype, bits, group):
    kernels, x, layers = CpuKernels(), normal(0, (1, 90, 128), dtype), []
    for seed, width in enumerate((64, 128, 64)):  # the layers differ in all that they may
        shapes = (128, 128), *[(width, 128)] * 2, (128, 128), (256, 128), (256, 128), (128, 256)
        weights = [weight(n, *shape, dtype, bits, group) for n, shape in enumerate(shapes, seed)]
        norms = [Norm(normal(n, (128,), dtype), 10.0**-n) for n in (seed + 1, seed + 2)]
        if seed:  # those of the first stay lazy
            mx.eval(weights, norms)
        layers.append(DecoderLayer(norms, weights, 64, nn.RoPE(64, base=10.0 + seed), 0.1 * seed))
    layers = DecoderLayers(layers)

    def run(x, caches, mask="causal"):
        return kernels.decoder_layers(x, layers, caches, mask)

    def joined_counts():
        return {shape[1] for _, shape, kinds, _ in kernels.derived if len(kinds) > 1}

    # So many tokens run on the parts, as does the first call with each smaller count.
    caches, expected = [KVCache() for _ in layers], run(x, [KVCache() for _ in layers])
    found = [run(x[:, chunk], caches) for chunk in chunks([1, 4, 16, 24] * 2)]
    assert joined_counts() == {1, 4, 16, 24}
    assert mx.array_equal(mx.concatenate(found, axis=1), expected)

    lengths = [1, 4] * 4  # requests with the same text, so many that the layers take two operations
    packed = mx.concatenate([x[:, :length] for length in lengths], axis=1)
    caches = [PackedCache([KVCache() for _ in lengths], lengths) for _ in layers]
    found = run(packed, caches, ["causal"] * 8)
    assert joined_counts() == {1, 4, 16, 20, 24}
    assert mx.array_equal(found, mx.concatenate([expected[:, :n] for n in lengths], axis=1))


@pytest.mark.parametrize("dtype", [F32, BF16], ids=str)
@pytest.mark.parametrize("deferred", [False, True])
def test_gated_delta_layer(dtype, deferred):
    kernels, call = CpuKernels(), calls.gated_delta_layer(dtype, TOKENS, (1, 2, 64, 8), None, True)
    *held, past, accepted, inputs, weights, _ = call.args
    expected, *last = call.on(kernels)
    for chunk in chunks():
        part = DeltaInputs(*(x[:, chunk] for x in inputs))
        commit = not deferred or chunk.stop == TOKENS
        out, *held = kernels.gated_delta_layer(*held, past, accepted, part, weights, commit)
        assert mx.array_equal(out, expected[:, chunk])
        past, accepted = (None, 0) if commit else (part, chunk.stop - chunk.start)
    assert all(map(mx.array_equal, held, last))


@pytest.mark.parametrize(("dtype", "bits"), [(F32, 0), (BF16, 4)], ids=str)
def test_router_and_experts(dtype, bits):
    kernels, (x, _, _, *weights) = CpuKernels(), calls.experts(dtype, bits, TOKENS, 3, 64, 32).args
    assert_chunks_match_whole(
        lambda x: kernels.experts(x, *kernels.route(x[..., :6], 3, True), *weights), x
    )


@pytest.mark.parametrize("params", [SamplingParams(), SamplingParams(0.8, top_p=0.9, top_k=20)])
def test_sampling(params):
    kernels, logits = CpuKernels(), normal(0, (40, 1003), BF16, 3)
    whole = kernels.sample(logits, params, range(40))
    for chunk in chunks([1, 2, 4, 33]):
        part = kernels.sample(logits[chunk], params, range(40)[chunk])
        assert all(mx.array_equal(a, b[chunk]) for a, b in zip(part, whole, strict=True))
