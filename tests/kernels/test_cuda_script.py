"""scripts/check_cuda, on stand-ins for a GPU. The times that it prints here mean nothing."""

import importlib
import re
import sys
from types import SimpleNamespace
from unittest.mock import patch

import mlx.core as mx
import pytest
import torch
from emulator import calls, require_emulator, stand_in_card

from mlx_mtp.kernels.cuda import CudaKernels, signature
from scripts.check_cuda.__main__ import main
from scripts.check_cuda.targets import QWEN3_6_27B, Cost, Layer, Model, verdicts, whole_pass

SMALL = Model((Layer("mlp", "swiglu", 20, 512, 2), Layer("out", "matmul", 40, 512, 1)), (1, 2, 64))


@pytest.fixture
def card(monkeypatch):
    require_emulator()
    monkeypatch.setitem(sys.modules, "cupy", stand_in_card.CUPY)
    with monkeypatch.context() as hidden:
        for name in [name for name in sys.modules if name.startswith("mlx")]:
            hidden.setitem(sys.modules, name, None)
        survey = importlib.import_module("scripts.check_cuda.survey")
    monkeypatch.setattr(survey, "SHORTEST_CHAIN", 1)
    monkeypatch.setattr(survey, "CHECKED_TOKENS", (3,))
    monkeypatch.setattr(survey, "TIMED_TOKENS", (1, 4))
    monkeypatch.setattr(survey.card, "DEVICE", "cpu")
    with patch.multiple(torch.cuda, **stand_in_card.TORCH_CUDA):
        yield survey.card


def test_it_checks_times_and_judges_without_mlx(card, capsys):
    status = main([], SMALL)
    said = capsys.readouterr().out
    passed = re.findall(r"(\d+) of \1 checks pass", said)
    assert len(passed) == 4 and "0 wrong results" in said
    judged = re.findall(r"^  (met|MISSED) +4 tokens", said, re.M)
    assert len(judged) == 3 and status == (3 if "MISSED" in judged else 0)


def test_a_kernel_that_writes_nothing_is_reported(card, capsys, monkeypatch):
    monkeypatch.setattr(card, "bind", lambda *_: lambda: None)
    assert main(["--check-only"], SMALL) == 1
    assert len(re.findall(r"^  0 of \d+ checks", capsys.readouterr().out, re.M)) == 4


def test_it_launches_what_the_backend_does(card, monkeypatch):
    def text(spec, inputs, dtypes, template, grid, threadgroup):
        return signature.function(spec, inputs, dtypes, template).text, grid, threadgroup

    def bind(name, inputs, outputs, settings):
        script.add(text(card.SOURCES.spec(name), inputs, [y.dtype for y in outputs], **settings))
        return lambda: None

    class Watched(CudaKernels):
        def build(self, **spec):
            def kernel(inputs, output_shapes, output_dtypes, **settings):
                backend.add(text(spec, list(map(mx.array, inputs)), output_dtypes, **settings))
                return list(map(mx.zeros, output_shapes, output_dtypes))

            return kernel

    script, backend, kernels, bf16 = set(), set(), Watched(), mx.bfloat16
    monkeypatch.setattr(card, "bind", bind)
    main(["--check-only"], SMALL)
    for call in (
        *(calls.linear(one.op, bf16, 4, 64, 3, one.outputs, one.inputs) for one in SMALL.layers),
        delta := calls.gated_delta(bf16, 3, (1, 2, 64, 64), 1, False),
        calls.in_tree(delta, 3),
    ):
        kernels.forget_choices()
        call.on(kernels)
        (case,) = kernels.chosen
        for launch in kernels.launches(case):
            kernels.chosen[case] = launch
            call.on(kernels)
    assert script == backend


def test_even_the_smallest_matrix_is_timed_from_beyond_l2(card, monkeypatch):
    large = SimpleNamespace(L2_cache_size=96 * 2**20)
    monkeypatch.setattr(torch.cuda, "get_device_properties", lambda _: large)
    size = min(layer.outputs * layer.inputs for layer in QWEN3_6_27B.layers) // 2
    assert card.copies_beyond_cache(size) * size >= 2 * large.L2_cache_size


def test_without_a_gpu_it_says_so(card, capsys, monkeypatch):
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    with pytest.raises(SystemExit, match="2"):
        main([])
    assert capsys.readouterr().err.startswith("error: PyTorch sees no GPU")


def test_each_target_is_judged_on_the_whole_pass():
    often, once = SMALL.layers
    total = whole_pass({often: Cost(30, 4, 4, 9), once: Cost(11, 1, 2, 3)})
    assert total == Cost(71, 9, 10, 21)
    assert all(verdicts(total, 10).values())
    for index, worse in enumerate(({"one_token": 8.6}, {"size": 69}, {"cublas": 19.9})):
        met = verdicts(total._replace(**worse), 10).values()
        assert list(met) == [target != index for target in range(3)]


def test_the_shapes_are_those_of_a_model_of_27_billion_weights():
    sizes = (o * i * count * (1 + (op == "swiglu")) for _, op, o, i, count in QWEN3_6_27B.layers)
    assert round((sum(sizes) + 248320 * 5120) / 1e9) == 27  # with the embedding
