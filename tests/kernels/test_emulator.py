"""The emulator refuses what Metal refuses, catches faults, and counts what is read."""

import mlx.core as mx
import pytest
from emulator import CompileError, EmulatedKernel, KernelFault, Log, metal_backend, require_emulator
from emulator.calls import linear


@pytest.fixture(autouse=True)
def _needs_emulator():
    require_emulator()


def snippet(source, header="", threads=1, **options):
    """Inputs: `x` is 0..15, `small` is 0..3, and `s` is the scalar 2. `out` has one float."""
    spec = {"input_names": ["x", "small", "s"], "output_names": ["out"], "header": header}
    kernel = EmulatedKernel(name="snippet", source=source, log=(log := Log()), **spec, **options)
    (out,) = kernel(
        inputs=[mx.arange(16.0), mx.arange(4.0), 2.0],
        output_shapes=[(1,)],
        output_dtypes=[mx.float32],
        grid=(threads, 1, 1),
        threadgroup=(threads, 1, 1),
    )
    return out.item(), log[0].bytes_read


@pytest.mark.parametrize(
    ("message", "source", "header"),
    [
        ("explicit address space", "float a[2]; float* p = a;", ""),
        ("explicit address space", "", "template <class T> void f(const T* p) {}"),
        ("address space|cannot initialize", "const device float* p = small;", ""),
        ("read-only", "x[0] = 1;", ""),
        ("constant address space", "", "constexpr int N = 4;"),
        ("non-kernel function", "", "void f() { threadgroup float a[4]; }"),
        ("double", "double d = x[0];", ""),
        ("long long", "long long n = 0;", ""),
        ("no implicit conversion", "bfloat b = x[0];", ""),
        ("cannot initialize", "float4 v = half4(1);", ""),
        ("ambiguous", "out[0] = max(1, thread_position_in_grid.x);", ""),
        ("lambdas", "auto f = [](int a) { return a; };", ""),
        ("goto", "goto end; end: out[0] = 1;", ""),
        ("derived", "", "struct A {}; struct B : A {};"),
        ("copy bits", "float4 v = (float4)int4(1);", ""),
        ("vector comparison", "auto v = float4(1) > float4(s);", ""),
        ("comma", "float4 v = (float4)(1, 2, 3, 4);", ""),
        ("ASCII", "// \u00e9", ""),
        ("redefinition", "", "template <class T> struct Limits {};"),
        ("error", "int fragment = 1;", ""),
    ],
)
def test_rejects_what_metal_rejects(message, source, header):
    with pytest.raises(CompileError, match=message):
        snippet(source, header)


def test_accepts_the_legal_forms():
    source = """
        float a[2] = {1, s};
        thread float* p = a;
        auto q = small;
        bfloat b = bfloat(1.5);
        out[0] = float4(half4(p[1])).x + q[3] + float(b) + TABLE[int(x[1])];"""
    assert snippet(source, "constant float TABLE[2] = {5, 6};\n")[0] == 12.5


@pytest.mark.parametrize(
    ("message", "source", "threads"),
    [
        ("misaligned", "float4 v = *(const device float4*)(x + 1); out[0] = v.x;", 1),
        ("array index", "float a[2] = {s, s}; out[0] = a[int(s)];", 1),
        ("out-of-bounds read .* of x .*snippet.metal:1", "out[0] = x[8 * int(s)];", 1),
        ("signed overflow", "out[0] = int(s) * 2000000000;", 1),
        ("32768", "threadgroup float a[8448]; a[int(s)] = 1; out[0] = a[2];", 1),
        ("1024", "out[0] = 1;", 1025),
        ("data race", "out[0] = thread_position_in_grid.x;", 33),
    ],
)
def test_catches_faults(message, source, threads):
    with pytest.raises(KernelFault, match=message):
        snippet(source, threads=threads)


def test_a_read_far_outside_a_buffer_is_not_taken_for_a_read_of_another():
    size, names = 2**14, list("abcdefg")
    spec = {"input_names": [*names, "at"], "output_names": ["out"]}
    kernel = EmulatedKernel(name="stray", source="out[0] = d[at];", **spec)
    call = {"output_shapes": [(1,)], "output_dtypes": [mx.float32]}
    for at in (size * half // 2 for half in (*range(-16, 0), *range(2, 18))):
        inputs = [*(mx.zeros(size) for _ in names), at]
        with pytest.raises(KernelFault, match=f"out-of-bounds read .* at byte {4 * at} of d "):
            mx.eval(kernel(inputs=inputs, grid=(1, 1, 1), threadgroup=(1, 1, 1), **call))


def test_a_barrier_of_one_launch_does_not_hide_a_race_in_the_next():
    source = """
        threadgroup float shared[2];
        const uint simd = simdgroup_index_in_threadgroup;
        shared[simd] = s + simd;
        threadgroup_barrier(mem_flags::FENCE);
        if (simd == 0) out[0] = shared[1];"""
    assert snippet(source.replace("FENCE", "mem_threadgroup"), threads=64)[0] == 3
    with pytest.raises(KernelFault, match="data race"):
        snippet(source.replace("FENCE", "mem_none"), threads=64)


def test_skewed_reverses_the_threads():
    source = "out[0] = thread_index_in_simdgroup;"
    assert [snippet(source, threads=32, skewed=s)[0] for s in (False, True)] == [31, 0]


def test_counts_bytes_over_all_threads():
    total, read = snippet("out[0] = simd_sum(x[thread_index_in_simdgroup % 16]);", threads=32)
    assert (total, read) == (240, {"x": 128, "small": 0, "s": 0})


def test_logs_copies_and_compilations():
    x, weight = linear("matmul", mx.float16, 0, 0, 2, 8, 64).args
    with metal_backend() as kernels:
        mx.eval(kernels.matmul(x, weight))
        assert not kernels.log.copies
        mx.eval(kernels.matmul(x[..., :32], weight._replace(matrix=weight.matrix[:, :32])))
        assert kernels.log.copies == {("matmul", n) for n in ("x", "matrix", "scales", "biases")}
        assert ("matmul", "matrix") in kernels.log.large_copies
        assert kernels.log.compilations == 1
        mx.eval(kernels.matmul(mx.concatenate([x, x], axis=1), weight))
        assert kernels.log.compilations == 2


def test_a_launch_is_lazy_and_can_be_traced():
    x, weight = linear("matmul", mx.float16, 0, 0, 2, 8, 64).args
    with metal_backend() as kernels:
        replay = mx.compile(lambda x: kernels.matmul(x, weight))
        results = [replay(x), replay(2 * x)]
        assert not kernels.log
        assert mx.allclose(2 * results[0], results[1], atol=1e-3) and results[0].any()
        assert kernels.log.kernels == ["matmul"] * 2
