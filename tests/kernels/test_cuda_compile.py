"""nvcc compiles every kernel, as MLX would write it out, without spilling a register."""

import re
import shutil
import subprocess

import mlx.core as mx
import pytest
from emulator import calls, toolchain
from emulator.kernel import as_arrays

from mlx_mtp.files import atomic_path
from mlx_mtp.kernels.cuda import CudaKernels
from mlx_mtp.kernels.gpu.sources import CUDA
from scripts.check_cuda import signature

F32, F16, BF16 = mx.float32, mx.float16, mx.bfloat16

pytestmark = pytest.mark.skipif(not shutil.which("nvcc"), reason="nvcc is not installed")


class Written(CudaKernels):
    """Keeps the text of each variant instead of running it."""

    def __init__(self):
        self.headers, self.functions = {}, {}
        super().__init__()

    def build(self, **spec):
        self.headers |= dict.fromkeys(re.split(r"(?=\n#line)", spec["header"]))

        def kernel(inputs, output_shapes, output_dtypes, template, **_):
            function = signature.function(spec, as_arrays(inputs), output_dtypes, template)
            self.functions[function.name] = function.text
            return list(map(mx.zeros, output_shapes, output_dtypes))

        return kernel

    def program(self):
        return signature.PREAMBLE + "".join([*self.headers, "\n", *self.functions.values()])


@pytest.fixture(scope="module")
def program():
    """Each branch on a type or format, and the variants that need the most registers."""
    kernels = Written()
    for call in (
        calls.linear("matmul", BF16, 4, 64, 4, 32, 128),
        calls.linear("swiglu", BF16, 4, 32, 16, 32, 128),
        calls.linear("matmul", F32, 8, 128, 16, 32, 128),
        calls.linear("matmul", F16, 0, 0, 4, 32, 128),
        calls.draft_sample(BF16, 8, 32, 128, 1.0, True),
        calls.draft_sample(F16, 4, 32, 128, 1.0, True),
        calls.gated_delta(F32, 2, (1, 1, 256, 8), 1, False),
        calls.gated_delta(BF16, 2, (1, 1, 128, 8), 1, False),
    ):
        call.on(kernels)
    return kernels.program()


def report_of(program, architecture, *flags):
    """What ptxas says of the program. It is kept, as the emulator's builds are."""
    version = subprocess.check_output(["nvcc", "--version"])
    path = toolchain.CACHE / f"nvcc-{toolchain.digest(program, architecture, flags, version)}.txt"
    if not path.exists():
        path.parent.mkdir(parents=True, exist_ok=True)
        source = path.with_suffix(".cu")
        source.write_text(program)
        command = ["nvcc", "-std=c++17", "-cubin", f"-arch={architecture}", "-Xptxas=-v", *flags]
        done = subprocess.run([*command, source, "-o", "/dev/null"], capture_output=True, text=True)
        assert done.returncode == 0, done.stderr
        with atomic_path(path) as partial:
            partial.write_text(done.stderr)
    return path.read_text()


def local_bytes(report):
    """By kernel: spills, and arrays that did not stay in registers."""
    found = re.findall(r"properties for (\w+)\n(.*)", report)
    return {name: sum(map(int, re.findall(r"(\d+) bytes", line))) for name, line in found}


@pytest.mark.parametrize("architecture", ["sm_80", "sm_90", "sm_120"])
def test_every_kernel_compiles_into_registers(program, architecture):
    report = report_of(program, architecture)
    used = local_bytes(report)
    for body in (name.removesuffix(".cu") for name in CUDA.texts if name.endswith(".cu")):
        assert any(f"custom_kernel_{body}_" in name for name in used), body
    assert not any(used.values()), report
    assert "warning" not in report


def test_a_spill_would_be_seen():
    kernels = Written()
    calls.gated_delta(F32, 2, (1, 1, 128, 8), 1, False).on(kernels)
    (spilt,) = local_bytes(report_of(kernels.program(), "sm_90", "-maxrregcount=24")).values()
    assert spilt > 0
