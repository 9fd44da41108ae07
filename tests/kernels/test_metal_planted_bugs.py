"""Each check of the kernel tests fails on a bug planted in a real source."""

import mlx.core as mx
import pytest
from emulator import CompileError, KernelFault, calls, require_emulator, traffic

from mlx_mtp.kernels import SamplingParams
from mlx_mtp.kernels.gpu.sources import METAL

F16, F32 = mx.float16, mx.float32
BARRIER = "threadgroup_barrier(mem_flags::mem_threadgroup);"
CALLS = {
    "matmul": lambda: calls.linear("matmul", F16, 4, 32, 2, 37, 1312),
    "few scales": lambda: calls.linear("matmul", F16, 4, 64, 2, 3, 128),
    "attend": lambda: calls.attend(F32, 0, 0, 2, (2, 1, 64), 1031),
    "window": lambda: calls.windowed(F32, 2, (2, 1, 64), 40, 9),
    "tail": lambda: calls.with_tail(F32, (2, 2, 64), 40, 3),
    "layer": lambda: calls.gated_delta_layer(F32, 7, (1, 2, 32, 32), 3, False),
    "tree": lambda: calls.in_tree(calls.gated_delta_layer(F32, 7, (1, 2, 32, 32), 3, False), 7),
    "sample": lambda: calls.sample(F32, 16, 600, SamplingParams(9.0, top_k=3), False),
    "add": lambda: calls.add_norm(F32, 1, 40),
    "rope": lambda: calls.norm_rope(F32, 3, 80, 80),
    "route": lambda: calls.route(F32, 3, 37, 10, False),
    "experts": lambda: calls.experts(F32, 0, 2, 2, 48, 16),
}
# name: (call, file, old text, new text, the message of the check that catches it)
BUGS = {
    "read past the end": ("matmul", "linear.h", "my.outputs - 1", "my.outputs", "bounds read"),
    "write past the end": ("matmul", "matmul.metal", "y[at", "y[1 + at", "bounds write"),
    "unwritten output": ("matmul", "matmul.metal", "output <", "output + 1 <", "never written"),
    "no barrier": ("matmul", "matmul.metal", BARRIER, "", "race|uninitialised"),
    "no fence": ("matmul", "matmul.metal", "mem_threadgroup", "mem_none", "data race"),
    "barrier in a branch": (
        "matmul", "matmul.metal", BARRIER, f"{BARRIER} if (my.simd) {BARRIER}", "divergent barrier"
    ),
    "wrong unpacking": ("matmul", "runs.h", "0x5400u", "0x6400u", "wrong result"),
    "no address space": ("matmul", "runs.h", "thread uint*", "uint*", "explicit address space"),
    "device assumed": ("few scales", "runs.h", "S scales", "const device T* scales", "no matching"),
    "scores overwritten early": ("attend", "attend.metal", f"{BARRIER}\n}}", "}", "data race"),
    "rejected tokens read": ("attend", "attend.metal", ", end - 1)", ", end)", "bounds read"),
    "future tokens seen": ("attend", "spans.h", "|| on_path", "|| true", "wrong result"),
    "window too wide": ("window", "attend.metal", "uint(window))", "uint(window) + 1)", "wrong"),
    "wrong strides": ("tail", "attend.metal", "? tail_keys_strides", "? keys_strides", "bounds"),
    "misaligned store": ("attend", "attend.metal", "pitch + D)", "pitch + D - 1)", "misaligned"),
    "rejected token convolved": (
        "layer", "convolution.h", ">= from.fresh_start", "> from.fresh_start", "wrong result"
    ),
    "norm before the steps end": (
        "layer", "gated_delta_layer.metal", f"{BARRIER}\n\nfor (uint slot = simd",
        "for (uint slot = simd", "race|uninitialised",
    ),
    "window saved by every head": (
        "layer", "gated_delta_layer.metal", "head % group == 0", "true", "data race"
    ),
    "own decay in a link": ("tree", "gated_delta_layer.metal", "~1u <<", "~0u <<", "wrong"),
    "one too many": ("sample", "sample.metal", "< float(top_k", "<= float(top_k", "wrong"),
    "sums overwritten early": (
        "sample", "sampling.h", f"{BARRIER}\nreturn total", "return total", "race"
    ),
    "squares read early": ("add", "norms.h", BARRIER, "", "race|uninitialised"),
    "one position for all": (
        "rope", "norm_rope.metal", "positions[token]", "positions[0]", "wrong"
    ),
    "other tie": (
        "route", "route.metal", "simd_max(own == best ? own_slot : 0u)",
        "simd_min(own == best ? own_slot : 99u)", "wrong result",
    ),
    "padding is an expert": ("route", "route.metal", "32 * i + lane >= EXPERTS", "false", "bounds"),
    "another token's input": (
        "experts", "experts_swiglu.metal", "choice / TOP", "choice % TOP", "wrong"
    ),
    "another token's scores": (
        "experts", "experts_down.metal", "token * TOP + slot]", "slot]", "wrong"
    ),
    "other noise": ("sample", "sampling.h", "id ^ low", "id + low", "wrong result"),
    "lanes disagree": (
        "matmul", "linear.h", "if (my.lane % 8 == 0) sums[r * WIDTH + column + o] = total;",
        "sums[r * WIDTH + column + o] = total * (1.0f + 2e-5f * float(my.lane % 8));",
        "thread order",
    ),
}  # fmt: skip


@pytest.fixture
def plant(monkeypatch):
    require_emulator()

    def replace(file, old, new):
        text = METAL.texts[file]
        assert old in text
        monkeypatch.setitem(METAL.texts, file, text.replace(old, new))

    return replace


@pytest.mark.parametrize("name", BUGS)
def test_a_planted_bug_is_caught(name, plant):
    call, *edit, message = BUGS[name]
    plant(*edit)
    with pytest.raises((AssertionError, CompileError, KernelFault), match=message):
        calls.check(CALLS[call]())


def test_loading_weights_for_each_row_is_counted(plant):
    reloaded = "unpack_octet(load_run<T, BITS, GROUP, 8>(w, scales, biases, starts[o] + run), 0)"
    plant("linear.h", "sum[r][o], weights,", f"sum[r][o], {reloaded},")
    workload = traffic.WORKLOADS["matmul, 16-bit"]
    assert traffic.counted(workload, 3) > 1.1 * traffic.counted(workload, 2)
