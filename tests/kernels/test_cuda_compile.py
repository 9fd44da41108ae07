"""NVRTC compiles every kernel, in both of its signatures, without spilling a register."""

import re
import sys

import mlx.core as mx
import pytest
from emulator import calls, toolchain
from emulator.kernel import as_arrays

from mlx_mtp.files import atomic_path
from mlx_mtp.kernels.cuda import CudaKernels, signature
from mlx_mtp.kernels.cuda.compiled import Compiler
from mlx_mtp.kernels.gpu.sources import CUDA

F32, F16, BF16 = mx.float32, mx.float16, mx.bfloat16

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="CUDA needs Linux")


class Written(CudaKernels):
    """Keeps the text of each variant instead of running it."""

    def __init__(self):
        self.headers, self.functions = {}, {}
        super().__init__()

    def build(self, **spec):
        self.headers |= dict.fromkeys(re.split(r"(?=\n#line)", spec["header"]))

        def kernel(inputs, output_shapes, output_dtypes, template, **_):
            function = signature.function(spec, as_arrays(inputs), output_dtypes, template)
            self.functions[function.name] = function
            return list(map(mx.zeros, output_shapes, output_dtypes))

        return kernel

    def text(self, flat=True):
        preamble = signature.FLAT_PREAMBLE if flat else signature.PREAMBLE
        texts = (signature.flat(one) if flat else one.text for one in self.functions.values())
        return preamble + "".join([*self.headers, "\n", *texts])


@pytest.fixture(scope="module")
def written():
    """Each branch on a type or format, and the variants that need the most registers."""
    kernels = Written()
    for call in (
        calls.linear("matmul", BF16, 4, 64, 4, 32, 128),
        calls.linear("swiglu", BF16, 4, 32, 16, 32, 128),
        calls.linear("matmul", F32, 8, 128, 16, 32, 128),
        calls.linear("matmul", F16, 0, 0, 4, 32, 128),
        calls.gated_delta(F32, 2, (1, 1, 256, 8), 1, False),
        calls.gated_delta(BF16, 2, (1, 1, 128, 8), 1, False),
        calls.in_tree(calls.gated_delta(BF16, 5, (1, 1, 128, 8), 1, False), 5),
    ):
        call.on(kernels)
    return kernels


def report_of(program, architecture, *flags):
    """What ptxas says of the program. It is kept, as the emulator's builds are."""
    compiler = Compiler(architecture)
    path = toolchain.CACHE / f"nvrtc-{toolchain.digest(program, compiler.version, flags)}.txt"
    if not path.exists():
        cubin, report = compiler.compile(program, "--ptxas-options=-v", "--no-cache", *flags)
        assert cubin.startswith(b"\x7fELF")
        path.parent.mkdir(parents=True, exist_ok=True)
        with atomic_path(path) as partial:
            partial.write_text(report)
    return path.read_text()


def local_bytes(report):
    """By kernel: spills, and arrays that did not stay in registers."""
    found = re.findall(r"properties for (\w+)\n(.*)", report)
    return {name: sum(map(int, re.findall(r"(\d+) bytes", line))) for name, line in found}


@pytest.mark.parametrize(
    ("architecture", "flat"), [("sm_80", True), ("sm_90", False), ("sm_120", True)]
)
def test_every_kernel_compiles_into_registers(written, architecture, flat):
    report = report_of(written.text(flat), architecture)
    used = local_bytes(report)
    for body in (name.removesuffix(".cu") for name in CUDA.texts if name.endswith(".cu")):
        assert any(f"custom_kernel_{body}_" in name for name in used), body
    assert not any(used.values()), report
    assert "warning" not in report


def test_a_spill_would_be_seen():
    kernels = Written()
    calls.gated_delta(F32, 2, (1, 1, 128, 8), 1, False).on(kernels)
    (spilt,) = local_bytes(report_of(kernels.text(), "sm_90", "-maxrregcount=24")).values()
    assert spilt > 0


def test_a_compile_error_is_raised_with_its_cause():
    with pytest.raises(RuntimeError, match=r"error.*no_such_type"):
        Compiler("sm_90").compile("__global__ void f(no_such_type x) {}")
