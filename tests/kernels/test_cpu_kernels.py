"""What the CPU backend promises beyond the conformance suite."""

import platform
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import mlx.core as mx
import pytest
from emulator.calls import normal, weight

from mlx_mtp import MTPError
from mlx_mtp.kernels.cpu import BuildError, CpuKernels, build

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="the CPU backend is Linux's")


@pytest.mark.parametrize(("bits", "group"), [(4, 64), (4, 128), (8, 64), (8, 128)])
def test_rounding_the_inputs_to_integers_adds_little_to_the_results_own_rounding(bits, group):
    """Among the rows are one with an outlier, one of zeros, and one with a NaN."""
    x, matrix = normal(0, (5, 1152), mx.float16), weight(1, 50, 1152, mx.float16, bits, group)
    x[1, 7], x[2], x[4, 700] = 3000, 0, mx.nan
    ours, exact = (CpuKernels().matmul(rows, matrix) for rows in (x, x.astype(mx.float32)))
    assert (mx.abs(ours - exact).max(axis=1) <= 2**-10 * mx.abs(exact).max(axis=1))[:4].all()
    assert mx.isnan(ours[4]).all()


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
def test_the_sources_compile_for_avx512():
    command = ["c++", *build.COMMON_FLAGS, "-march=skylake-avx512", "-fsyntax-only"]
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
