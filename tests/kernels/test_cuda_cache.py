"""Compiled CUDA kernels are kept between processes. The emulator stands in for MLX's launcher."""

import mlx.core as mx
import numpy as np
import pytest
from emulator import calls, require_emulator
from emulator.cuda import run_precompiled

from mlx_mtp.kernels.cuda import CudaKernels, compiled, kernels

F16, F32 = mx.float16, mx.float32


class Source:
    """A compiler whose machine code is the text itself."""

    version = "1"

    def __init__(self):
        self.compiled = 0

    def compile(self, text):
        self.compiled += 1
        return text.encode(), ""


@pytest.fixture
def compiler(monkeypatch, tmp_path):
    require_emulator()
    source = Source()
    monkeypatch.setenv("MLX_MTP_CACHE", str(tmp_path))
    monkeypatch.setattr(kernels, "find_compiler", lambda: source)
    monkeypatch.setattr(mx.fast, "precompiled_cuda_kernel", run_precompiled)
    monkeypatch.setattr(mx.fast, "cuda_kernel", lambda **_: lambda **_: [mx.array(np.pi)])
    return source


def product(tokens=3):
    return calls.linear("matmul", F16, 4, 64, tokens, 40, 256)


def run(call):
    calls.assert_close(call.on(CudaKernels()), call.expected())


@pytest.mark.parametrize(
    "call",
    [
        product,
        lambda: calls.linear("swiglu", F32, 8, 32, 9, 40, 128),
        lambda: calls.gated_delta(F32, 3, (2, 4, 64, 40), 2, False),  # with strided inputs
    ],
    ids=["matmul", "swiglu", "gated_delta"],
)
def test_a_precompiled_kernel_gets_its_arguments_right(compiler, call):
    run(call())


def test_only_the_first_start_compiles(compiler, tmp_path):
    for tokens in (3, 3, 5):
        run(product(tokens))
    assert compiler.compiled == 1
    [path] = (tmp_path / "cuda").iterdir()
    path.write_bytes(path.read_bytes()[:-9])
    run(product())
    assert compiler.compiled == 2
    compiler.version = "2"
    run(product())
    assert compiler.compiled == 3


def test_an_unwritable_cache_folder_costs_only_the_compilation(compiler, tmp_path):
    (tmp_path / "cuda").write_text("a file in the folder's place")
    run(product())


@pytest.mark.parametrize("trouble", ["no compiler", "compile error", "changed interface"])
def test_on_any_trouble_mlx_compiles_the_kernel_itself(compiler, monkeypatch, trouble):
    checked_version = CudaKernels().version

    def refuse(*_, **__):
        raise RuntimeError(trouble)

    if trouble == "no compiler":
        monkeypatch.setattr(compiled, "Compiler", refuse)
        monkeypatch.setattr(kernels, "find_compiler", compiled.find_compiler)
        assert CudaKernels().version != checked_version
    elif trouble == "compile error":
        compiler.compile = refuse
    else:
        monkeypatch.setattr(mx.fast, "precompiled_cuda_kernel", refuse)
    assert product().on(CudaKernels())[0].item() == pytest.approx(np.pi)
