"""One suite for every backend: each operation, at each launch setting, against the reference."""

import itertools
import platform
import sys
from contextlib import nullcontext

import mlx.core as mx
import mlx.nn as nn
import pytest
from emulator import calls, gpu_backend
from emulator.calls import normal, weight
from emulator.log import Log, Record
from mlx_lm.models.cache import KVCache, QuantizedKVCache
from mlx_lm.models.rope_utils import initialize_rope

from mlx_mtp.kernels import DecoderLayer, DecoderLayers, Kernels, Norm, SamplingParams, TailCache
from mlx_mtp.kernels.cpu import CpuKernels
from mlx_mtp.kernels.examples import renewed, widened
from mlx_mtp.kernels.tree import Tree, TreeRope

F32, F16, BF16 = mx.float32, mx.float16, mx.bfloat16
# Of the largest value. A backend may round between the steps of a fused operation, as stock does.
TOLERANCE = {mx.uint32: 0, F32: 3e-5, F16: 3e-3, BF16: 2.5e-2}
FORMATS = [(BF16, 0, 0), (F16, 0, 0), (F32, 0, 0), (BF16, 4, 64), (F16, 8, 32), (F32, 4, 128)]


class LoggedCpu(CpuKernels):
    """Keeps a `log` of its launches, as the GPU backends for tests do."""

    def __init__(self, *target):
        super().__init__(*target)
        self.log = Log()

    def call(self, kernel, *args):
        self.log.append(Record(kernel, None, {}, {}))
        return super().call(kernel, *args)


BACKENDS = {"metal": lambda: gpu_backend("metal", checked=False)}
if sys.platform == "linux":
    BACKENDS["cuda"] = lambda: gpu_backend("cuda", checked=False)
    BACKENDS["cpu"] = lambda: nullcontext(LoggedCpu())
if sys.platform == "linux" and platform.machine() == "x86_64":  # the same code in NEON's width
    BACKENDS["cpu-128-bit"] = lambda: nullcontext(LoggedCpu("-march=x86-64-v2"))


@pytest.fixture(params=BACKENDS)
def backend(request):
    with BACKENDS[request.param]() as kernels:
        yield kernels


def only(*devices):
    """Limit a test to the backends with such a kernel. The others run the reference itself."""
    names = [name for name in BACKENDS if name.partition("-")[0] in devices]
    if not names:
        return lambda test: None
    return pytest.mark.parametrize("backend", names, indirect=True)


def launched(backend, op, *args):
    """The result of a call, which must not have fallen back on stock MLX."""
    backend.log.clear()
    mx.eval(result := getattr(backend, op)(*args))
    assert backend.log, f"no kernel ran for {op}"
    return result


def listed(result):
    return [result] if isinstance(result, mx.array) else list(result)


def results(backend, op, args):
    """The outputs at each launch setting."""
    backend.forget_choices()
    yield listed(launched(backend, op, *renewed(args)))
    for case in [case for case, launch in backend.chosen.items() if launch]:
        for launch in backend.launches(case)[1:]:
            backend.chosen[case] = launch
            yield listed(launched(backend, op, *renewed(args)))


def assert_close(outputs, op, args):
    expected = listed(getattr(Kernels(), op)(*widened(renewed(args))))
    for ours, theirs in zip(outputs, expected, strict=True):
        assert ours.shape == theirs.shape
        assert mx.abs(ours - theirs).max() <= TOLERANCE[ours.dtype] * mx.abs(theirs).max()


def conform(backend, op, *args):
    for outputs in results(backend, op, args):
        assert_close(outputs, op, args)


def norm(size, dtype):
    return Norm(1 + normal(9, (size,), dtype, 0.2), 1e-5)


def cache_of(tokens, heads, size, dtype, cache=None):
    """Rejected drafts have left NaN behind its end."""
    cache = cache or KVCache()
    cache.update_and_fetch(*(normal(seed, (1, heads, tokens, size), dtype) for seed in (3, 4)))
    cache.update_and_fetch(*[mx.full((1, heads, 1, size), mx.nan, dtype)] * 2)
    cache.trim(1)
    return cache


@pytest.mark.parametrize(("dtype", "bits", "group"), FORMATS, ids=str)
def test_linear(backend, dtype, bits, group):
    first, second = (weight(n, n, 256, dtype, bits, group) for n in (37, 70))
    second = second._replace(bias=normal(5, (70,), dtype))
    for tokens in (1, 3, 7, 70) if backend.name == "cpu" else (3,):
        x = normal(tokens, (1, tokens, 256), dtype)
        conform(backend, "matmul", x, second)
        conform(backend, "linear", x, (first, second), norm(256, dtype))
        conform(backend, "linear", x, (first,), None, normal(6, (1, tokens, 37), dtype))
        conform(
            backend, "swiglu", x, first, weight(7, 37, 256, dtype, bits, group), norm(256, dtype)
        )


def test_inputs_may_be_strided_or_broadcast(backend):
    matrix = weight(1, 80, 128, F32, 0, 0)
    every_other = matrix._replace(matrix=matrix.matrix[::2])
    conform(backend, "matmul", normal(0, (128, 3), F32).T, every_other)
    conform(backend, "matmul", mx.broadcast_to(normal(0, (128,), F32), (3, 128)), matrix)


def test_what_no_kernel_takes_goes_to_stock(backend):
    x = normal(0, (3, 128), F32)
    for args in (x, weight(1, 40, 128, F32, 2, 64)), (x[:, :20], weight(1, 40, 20, F32, 0, 0)):
        assert_close([backend.matmul(*args)], "matmul", args)
    assert not backend.log
    with pytest.raises(ValueError, match="matmul"):
        backend.matmul(x, weight(1, 40, 64, F32, 0, 0))


def test_weights_of_one_call_may_differ_in_format(backend):
    formats = (4, 64), (4, 128), (0, 0), (8, 32)
    mixed = [weight(seed, 40, 128, F32, *packing) for seed, packing in enumerate(formats)]
    conform(backend, "linear", normal(0, (3, 128), F32), mixed, norm(128, F32))


@only("cpu")
@pytest.mark.parametrize("dtype", [F32, F16, BF16], ids=str)
def test_rms_norm(backend, dtype):
    conform(backend, "rms_norm", normal(0, (2, 3, 96), dtype), norm(96, dtype))


LLAMA3 = {"rope_type": "llama3", "factor": 8.0, "original_max_position_embeddings": 64}


@only("cpu", "metal")
@pytest.mark.parametrize(
    ("dtype", "tokens", "held", "rope"),
    [
        (F32, 1, 40, nn.RoPE(64, base=1e5)),
        (F32, 3, 254, nn.RoPE(16, base=1e7, scale=0.5)),  # the buffers have to grow
        (BF16, 5, 70, initialize_rope(64, 5e5, False, LLAMA3, 512)),
        (F16, 2, 0, nn.RoPE(64)),
    ],
    ids=str,
)
def test_attention(backend, dtype, tokens, held, rope):
    def arguments():
        cache = cache_of(held, 2, 64, dtype) if held else KVCache()
        inputs = (normal(n, (1, tokens, heads * 64), dtype) for n, heads in enumerate((6, 2, 2)))
        return *inputs, cache, 64, rope, 0.125, "causal" if tokens > 1 else None

    conform(backend, "attention", *arguments())
    ours, theirs = arguments(), arguments()
    backend.attention(*ours), Kernels().attention(*theirs)
    for a, b in zip(ours[3].keys_and_values(), theirs[3].keys_and_values(), strict=True):
        assert a.shape == (1, 2, held + tokens, 64)
        assert mx.abs(a - b).max() <= 4 * TOLERANCE[dtype]


@only("cpu")
@pytest.mark.parametrize("dtype", [F32, F16, BF16], ids=str)
def test_attend(backend, dtype):
    heads = 6, 2, 64
    for call in (
        *(calls.attend(dtype, 0, 0, 7, heads, 50, mask) for mask in (None, "causal")),
        calls.windowed(dtype, 7, heads, 50, 20),
        calls.with_tail(dtype, heads, 50, 2),
    ):
        conform(backend, call.op, *call.args)


@only("cpu")
def test_attention_over_a_batch(backend):
    ours, theirs = KVCache(), KVCache()
    for tokens in (5, 1):
        inputs = [
            normal(n + tokens, (3, tokens, heads * 64), F32) for n, heads in enumerate((6, 2, 2))
        ]
        settings = 64, nn.RoPE(64), 0.125, "causal" if tokens > 1 else None
        expected = Kernels().attention(*inputs, theirs, *settings)
        found = launched(backend, "attention", *inputs, ours, *settings)
        assert mx.allclose(found, expected, atol=1e-4)


def operations_by_step(backend, bits, steps):
    """How many operations of joined layers each step has, on caches with room for two tokens."""
    shapes, gain = [(128, 128), (64, 128), (64, 128), *[(128, 128)] * 4], norm(128, F32)
    weights = ([weight(0, *shape, F32, own, 64) for shape in shapes] for own in bits)
    layers = DecoderLayers(DecoderLayer((gain, gain), w, 64, nn.RoPE(64), 0.1) for w in weights)
    caches = [cache_of(254, 1, 64, F32) for _ in layers]
    for _ in range(steps):
        backend.log.clear()
        backend.decoder_layers(normal(0, (1, 1, 128), F32), layers, caches, None)
        yield backend.log.kernels.count("decoder_layers")


@only("cpu")
def test_layers_stay_apart_while_their_caches_grow(backend):
    """Joined, all their buffers would be in memory twice."""
    assert [*operations_by_step(backend, (4, 8, 4), 4)][1:] == [1, 3, 1]


@only("cpu")
def test_a_layer_without_kernels_leaves_the_others_theirs(backend):
    assert [*operations_by_step(backend, (4, 2, 4), 2)][1] == 2


@only("cpu")
@pytest.mark.parametrize("dtype", [F32, F16, BF16], ids=str)
@pytest.mark.parametrize(("bits", "group"), [(3, 32), (4, 64), (5, 128), (6, 64), (8, 32)])
def test_embed_has_the_bits_of_mlx(backend, dtype, bits, group):
    matrix = weight(1, 37, 384, dtype, bits, group)
    stock = nn.QuantizedEmbedding(37, 384, group, bits)
    stock.update({"weight": matrix.matrix, "scales": matrix.scales, "biases": matrix.biases})
    for tokens in (mx.array([[36, 0, 7], [7, 20, 1]], mx.uint32), mx.array([5, -1])):
        found = launched(backend, "embed", tokens, matrix)
        assert found.dtype == dtype
        assert mx.array_equal(found, stock(tokens))


@pytest.mark.parametrize(("dtype", "bits", "group"), FORMATS[::3], ids=str)
def test_decoder_layers(backend, dtype, bits, group):
    """A backend may join its parts once it has chosen each, so the calls are repeated."""
    shapes = (256, 128), (64, 128), (64, 128), (128, 256), (192, 128), (192, 128), (128, 192)
    weights = [weight(n, *shape, dtype, bits, group) for n, shape in enumerate(shapes)]
    ours, theirs, gain = cache_of(253, 1, 64, dtype), cache_of(253, 1, 64, dtype), norm(128, dtype)
    layers = DecoderLayers([DecoderLayer((gain, gain), weights, 64, nn.RoPE(64), 0.125)])
    for step in range(3):  # past the end of the cache's buffer
        x = normal(step, (1, 2, 128), dtype)
        found, expected = (
            kernels.decoder_layers(x, layers, [cache], "causal")
            for kernels, cache in ((backend, ours), (Kernels(), theirs))
        )
        assert mx.abs(found - expected).max() <= 2 * TOLERANCE[dtype] * mx.abs(expected).max()
    assert ("decoder_layers" if backend.name == "cpu" else "matmul") in backend.log.kernels
    half = x, gain, *weights[4:]
    assert_close([launched(backend, "add_feed_forward", *half)], "add_feed_forward", half)
    for a, b in zip(ours.keys_and_values(), theirs.keys_and_values(), strict=True):
        assert mx.abs(a - b).max() <= 2 * TOLERANCE[dtype] * mx.abs(b).max()


@only("cpu")
def test_attention_with_a_tail_equals_one_cache(backend):
    prefix, whole = cache_of(30, 2, 64, F32), cache_of(30, 2, 64, F32)
    tail, before = TailCache(prefix), prefix.keys_and_values()[0] * 1
    for step in range(18):  # past the tail's first buffer
        inputs = [
            normal(3 * step + n, (1, 1, heads * 64), F32) for n, heads in enumerate((6, 2, 2))
        ]
        settings = 64, nn.RoPE(64), 0.125, None
        expected = Kernels().attention(*inputs, whole, *settings)
        found = launched(backend, "attention", *inputs, tail, *settings)
        assert mx.allclose(found, expected, atol=1e-4)
    assert mx.array_equal(prefix.keys_and_values()[0], before)


@only("cpu", "metal")
def test_attention_leaves_a_shared_buffer_alone(backend):
    cache = cache_of(10, 1, 64, F32)
    cache.trim(2)
    held = cache.keys[:, :, :10]
    before = held * 1
    mx.eval(held, before)
    x = normal(0, (1, 2, 64), F32)
    mx.eval(launched(backend, "attention", x, x, x, cache, 64, nn.RoPE(64), 0.125, "causal"))
    assert mx.array_equal(held, before)
    assert not mx.array_equal(cache.keys[:, :, :10], before)


@only("cpu")
@pytest.mark.parametrize("bits", [2, 3, 4, 5, 6, 8])
@pytest.mark.parametrize(("dtype", "group"), [(F32, 32), (BF16, 64), (F16, 128)], ids=str)
def test_attend_reads_every_packing_and_a_token_keeps_its_bits(backend, dtype, group, bits):
    cache = cache_of(150, 2, 128, dtype).to_quantized(group, bits)
    queries = normal(0, (1, 6, 5, 128), dtype)
    args = queries, *cache.keys_and_values(), cache, 0.09, "causal"
    assert_close([together := launched(backend, "attend", *args)], "attend", args)
    cache.trim(2)
    alone = backend.attend(queries[:, :, 2:3], *cache.keys_and_values(), cache, 0.09, None)
    assert mx.array_equal(alone, together[:, :, 2:3])


@only("cpu", "metal")
def test_attention_over_a_quantised_cache(backend):
    inputs = [normal(n, (1, 3, heads * 64), F32) for n, heads in enumerate((6, 2, 2))]
    ours, theirs = (
        kernels.attention(
            *inputs, cache_of(50, 2, 64, F32, QuantizedKVCache()), 64, nn.RoPE(64), 0.125, "causal"
        )
        for kernels in (backend, Kernels())
    )
    assert mx.allclose(ours, theirs, atol=1e-4)
    assert "attend" in backend.log.kernels


@only("cuda")
@pytest.mark.parametrize("dtype", [F32, BF16], ids=str)
@pytest.mark.parametrize(("accepted", "commit"), [(None, True), (0, False), (2, False), (4, True)])
def test_gated_delta(backend, dtype, accepted, commit):
    conform(
        backend, "gated_delta", *calls.gated_delta(dtype, 3, (2, 4, 64, 40), accepted, commit).args
    )


@pytest.mark.parametrize("sizes", [(32, 32), (64, 38)], ids=str)
@pytest.mark.parametrize(("accepted", "commit"), [(None, True), (0, False), (2, False), (4, True)])
def test_gated_delta_layer(backend, sizes, accepted, commit):
    """CUDA has a kernel only for the delta rule, and Metal only for keys as long as values."""
    call = calls.gated_delta_layer(F32, 3, (2, 4, *sizes), accepted, commit)
    if backend.name == "metal" and sizes[0] != sizes[1]:
        assert_close(call.on(backend), call.op, call.args)
    else:
        conform(backend, call.op, *call.args)


@only("cpu", "metal")
@pytest.mark.parametrize(("dtype", "bits"), [(F32, 4), (BF16, 0), (F16, 8)], ids=str)
def test_router_and_experts(backend, dtype, bits):
    for tokens in (3, 40) if backend.name == "cpu" else (3,):
        conform(backend, "route", *calls.route(dtype, tokens, 70, 4, bits == 4).args)
        conform(backend, "experts", *calls.experts(dtype, bits, tokens, 4, 128, 64).args)


@only("cpu")
@pytest.mark.parametrize("tree", [None, Tree((-1, 0, 0, 2, 1))], ids=["chain", "tree"])
@pytest.mark.parametrize(("dtype", "size", "turned"), [(F32, 80, 80), (BF16, 256, 64)], ids=str)
def test_norm_rope(backend, dtype, size, turned, tree):
    queries, keys, norms, rope, position = calls.norm_rope(dtype, 3, size, turned).args
    rope = TreeRope(rope, tree) if tree else rope
    for args in (None, rope, position), (norms, rope, position, -keys):
        found = backend.norm_rope(queries, keys, *args)
        assert_close(found, "norm_rope", (queries, keys, *args))
    assert "append" in backend.log.kernels


@only("cpu", "metal")
def test_attention_with_norms(backend):
    queries, keys, norms, rope, _ = calls.norm_rope(F32, 3, 64, 16).args
    keys, cache = keys.flatten(2), cache_of(40, 1, 64, F32)
    conform(backend, "attention", queries, keys, -keys, cache, 64, rope, 0.125, "causal", norms)


SAMPLING = [
    SamplingParams(),
    SamplingParams(1.3),
    SamplingParams(0.7, top_k=5),
    SamplingParams(1.0, top_p=0.6),
    SamplingParams(3.0, top_p=0.97),  # a nucleus of hundreds
    SamplingParams(2.0, min_p=0.3, min_tokens_to_keep=4),
    SamplingParams(0.9, top_p=0.9, min_p=0.02, top_k=30),
]


@only("cpu")
@pytest.mark.parametrize("params", SAMPLING)
def test_sample(backend, params):
    keys = [row * 0x9E3779B97F4A7C15 % 2**64 for row in range(1, 61)]
    trimmed = mx.arange(1003, dtype=mx.uint32)[::-1] * 7
    for dtype, ids in itertools.product((F32, BF16), (None, trimmed)):
        logits = normal(0, (60, 1003), dtype, 2.5)
        logits[:, 5] = -mx.inf
        tokens, logprobs = Kernels().sample(logits, params, keys, ids)
        for ours in results(backend, "sample", (logits, params, keys, ids)):
            assert ours[0].tolist() == tokens.tolist()
            assert mx.allclose(ours[1], logprobs, atol=1e-5)


@only("cpu")
@pytest.mark.parametrize("transposes", list(itertools.product((False, True), repeat=2)), ids=str)
@pytest.mark.parametrize(
    ("stack", "rows", "depth", "cols"), [((), 1, 1, 1), ((), 391, 401, 35), ((1, 3), 13, 64, 50)]
)
def test_product(backend, transposes, stack, rows, depth, cols):
    shapes = [(rows, depth), (depth, cols)]
    a, b = (normal(n, (*stack, *shapes[n][:: -1 if transposes[n] else 1]), F32) for n in range(2))
    conform(backend, "product", a, b, *transposes)


@only("cpu")
@pytest.mark.parametrize("op", ["softmax", "sigmoid"])
def test_softmax_and_sigmoid(backend, op):
    x = normal(0, (2, 5, 77), F32, 30)
    conform(backend, op, mx.where(mx.arange(77) % 5 == 3, -mx.inf, x))
