"""What the CPU backend promises beyond the conformance suite."""

import platform
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import mlx.core as mx
import pytest
from emulator.calls import normal, weight

from mlx_mtp import MTPError
from mlx_mtp.kernels import Weight
from mlx_mtp.kernels.cpu import BuildError, CpuKernels, build

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="the CPU backend is Linux's")


BITS = [3, 4, 5, 6, 8]
TARGETS = [build.NATIVE, *(["-march=x86-64-v2"] if platform.machine() == "x86_64" else [])]


def our_product(x, matrix, target=build.NATIVE):
    kernels = CpuKernels(target)
    y = kernels.matmul(x, matrix)
    assert any(kernels.chosen.values()), "no kernel ran"
    return y


def exact_product(x, matrix):
    scales, biases = (part.astype(mx.float32) for part in (matrix.scales, matrix.biases))
    weights = mx.dequantize(matrix.matrix, scales, biases, matrix.group_size, matrix.bits)
    return x.astype(mx.float32) @ weights.T


@pytest.mark.parametrize("target", TARGETS)
@pytest.mark.parametrize("bits", BITS)
@pytest.mark.parametrize(
    ("dtype", "tolerance"), [(mx.float32, 2e-6), (mx.float16, 4e-4), (mx.bfloat16, 8e-3)], ids=str
)
def test_quantised_products_stay_near_the_results_own_rounding(target, bits, dtype, tolerance):
    """Among the tokens are one of zeros and one with a NaN."""
    for group in 32, 64, 128:
        x, matrix = normal(0, (5, 9 * group), dtype), weight(1, 50, 9 * group, dtype, bits, group)
        x[2], x[4, 70] = 0, mx.nan
        ours, exact = our_product(x, matrix, target), exact_product(x, matrix)
        assert mx.linalg.norm((ours - exact)[:4]) <= tolerance * mx.linalg.norm(exact[:4])
        assert not ours[2].any() and mx.isnan(ours[4]).all()


@pytest.mark.parametrize(("bits", "width"), [(4, 8192), (8, 4096), (6, 16384)])
@pytest.mark.parametrize("dtype", [mx.float16, mx.bfloat16], ids=str)
def test_rows_that_are_whole_pages_apart(bits, width, dtype):
    """AVX-512 copies such rows a piece at a time, if a piece holds whole blocks."""
    x, matrix = normal(0, (7, width), dtype), weight(1, 40, width, dtype, bits, 64)
    ours, exact = our_product(x, matrix), exact_product(x, matrix)
    assert mx.linalg.norm(ours - exact) <= 8e-3 * mx.linalg.norm(exact)
    assert mx.array_equal(our_product(x[6:], matrix), ours[6:])


@pytest.mark.parametrize("group", [32, 64])
def test_outliers_cost_their_neighbours_no_precision(group):
    """The outliers meet weights of zero, so that the result is their neighbours' alone."""
    x, dense = normal(0, (3, 256), mx.bfloat16), normal(1, (40, 256), mx.bfloat16)
    x[:, 5::32], dense[:, 5::32] = mx.array([[200], [-200], [90]]), 0
    packed, scales, biases = mx.quantize(dense, group, 4)
    matrix = Weight(packed, None, scales, biases, 4, group)
    ours, exact = our_product(x, matrix), exact_product(x, matrix)
    assert mx.linalg.norm(ours - exact) <= 0.012 * mx.linalg.norm(exact)


@pytest.mark.parametrize("bits", BITS)
@pytest.mark.parametrize("dtype", [mx.float16, mx.bfloat16], ids=str)
def test_the_largest_products_do_not_overflow(bits, dtype):
    ones = mx.ones((16, 1), dtype)
    matrix = Weight(mx.full((16, 2 * bits), 2**32 - 1, mx.uint32), None, ones, 0 * ones, bits, 64)
    x = mx.array([[1] * 64, [-1] * 64], dtype)
    assert mx.allclose(our_product(x, matrix), exact_product(x, matrix), rtol=4e-3)


def test_a_compiled_function_may_run_a_kernel_many_times():
    kernels, matrix = CpuKernels(), weight(1, 40, 64, mx.float32, 0, 0)
    compiled = mx.compile(lambda x: kernels.matmul(x, matrix))
    inputs = [normal(seed, (2, 64), mx.float32) for seed in range(5)]
    found = mx.stack([compiled(x) for x in inputs])
    assert mx.allclose(found, mx.stack(inputs) @ matrix.matrix.T, atol=1e-4)


def test_more_threads_than_cores_and_several_callers(monkeypatch):
    monkeypatch.setenv("MLX_MTP_THREADS", "9")
    kernels, matrix = CpuKernels(), weight(1, 700, 64, mx.float32, 0, 0)
    mx.eval(matrix)

    def right(seed):
        x = normal(seed, (2, 64), mx.float32)
        outputs = mx.stack([kernels.matmul(x, matrix) for _ in range(400)])
        return bool(mx.allclose(outputs, x @ matrix.matrix.T, atol=1e-4))

    with ThreadPoolExecutor(3) as pool:
        assert all(pool.map(right, range(6)))


@pytest.mark.skipif(platform.machine() != "x86_64", reason="needs an x86 compiler")
@pytest.mark.parametrize("chip", ["skylake-avx512", "cooperlake", "alderlake"])
def test_the_sources_compile_for_avx512_and_vnni(chip):
    command = ["c++", *build.COMMON_FLAGS, f"-march={chip}", "-fsyntax-only"]
    done = subprocess.run([*command, *build.KERNEL_SOURCES], capture_output=True, text=True)
    assert done.returncode == 0, done.stderr


@pytest.mark.parametrize(
    ("compiler", "cause"),
    [("no-such-compiler", "found no C.. compiler"), ("false", "false failed")],
)
def test_a_failed_build_names_its_cause_and_leaves_nothing(tmp_path, monkeypatch, compiler, cause):
    monkeypatch.setenv("MLX_MTP_CACHE", str(tmp_path))
    monkeypatch.setenv("CXX", compiler)
    with pytest.raises(BuildError, match=f"{cause}.*install g"):
        build.load_kernels("-DANOTHER_TARGET")
    assert not [path for path in tmp_path.rglob("*") if path.is_file()]


def test_a_bad_thread_count_is_refused(monkeypatch):
    monkeypatch.setenv("MLX_MTP_THREADS", "many")
    with pytest.raises(MTPError, match="from 1 to 64"):
        CpuKernels()


def test_a_library_that_is_cut_short_is_built_again(tmp_path, monkeypatch):
    monkeypatch.setenv("MLX_MTP_CACHE", str(tmp_path))
    (source := tmp_path / "one.cpp").write_text("int one() { return 1; }")
    library = build._built("one.so", [source], [], [])
    whole = library.read_bytes()
    for size in (0, len(whole) // 2, len(whole) - 1):
        library.write_bytes(whole[:size])
        assert len(build._built("one.so", [source], [], []).read_bytes()) == len(whole)
    source.unlink()
    assert build._built("one.so", [source], [], []) == library
