"""The choice of device, on machines made of stubs."""

import os
from types import SimpleNamespace
from unittest.mock import patch

import mlx.core as mx
import pytest
import tiny
from command import mlx_mtp as command

import mlx_mtp
from mlx_mtp import MTPError, api, device
from mlx_mtp.kernels import select_kernels
from mlx_mtp.kernels.cases import Case
from mlx_mtp.kernels.metal import MetalKernels
from mlx_mtp.kernels.metal.linear import MATRIX, VECTOR

ABSENT = "cuda" if mx.metal.is_available() else "metal"


@pytest.fixture
def machine(monkeypatch):
    def become(build, gpus=1, generation=9):
        default = [mx.Device(mx.cpu if build == "cpu" else mx.gpu)]
        monkeypatch.setattr(mx.metal, "is_available", lambda: build == "metal")
        monkeypatch.setattr(mx.cuda, "is_available", lambda: build == "cuda")
        monkeypatch.setattr(mx, "device_count", lambda _: gpus)
        monkeypatch.setattr(mx, "device_info", lambda: {"compute_capability_major": generation})
        monkeypatch.setattr(mx, "default_device", lambda: default[-1])
        monkeypatch.setattr(mx, "set_default_device", default.append)
        monkeypatch.setattr(mx.fast, "cuda_kernel", lambda **_: None)

    with patch.dict(os.environ):
        yield become


@pytest.mark.parametrize("build", ["metal", "cuda"])
def test_the_gpu_comes_first_until_another_device_is_named(machine, build):
    machine(build)
    for name, expected in (("auto", build), ("cpu", "cpu"), ("auto", "cpu"), (build, build)):
        device.use_device(name)
        assert device.current() == expected
    assert select_kernels().name == build


def test_a_gpu_before_ampere_runs_stock(machine):
    machine("cuda", generation=7)
    assert select_kernels().name == "stock"


@pytest.mark.parametrize("build", ["metal", "cuda"])
def test_float32_stays_float32_on_any_gpu(machine, build):
    machine(build)
    del os.environ["MLX_ENABLE_TF32"]
    device.use_device()
    assert os.environ["MLX_ENABLE_TF32"] == "0"


def test_cuda_gets_its_settings_unless_the_user_has_others(machine):
    machine("cuda")
    os.environ["MLX_CUDA_GRAPH_CACHE_SIZE"] = "7"
    device.use_device()
    assert os.environ["MLX_ENABLE_CACHE_THRASHING_CHECK"] == "0"
    assert os.environ["MLX_CUDA_GRAPH_CACHE_SIZE"] == "7"


@pytest.mark.parametrize(
    ("architecture", "forms", "attention"),
    [
        ("applegpu_g13s", {VECTOR, MATRIX}, MATRIX),
        ("applegpu_g16g", {MATRIX}, MATRIX),
        ("applegpu_g17g", set(), VECTOR),
        ("air64_v27", {VECTOR, MATRIX}, MATRIX),  # a virtual GPU, on which the workflow tries all
    ],
)
def test_each_chip_is_offered_its_kernels(monkeypatch, architecture, forms, attention):
    monkeypatch.setattr(mx, "device_info", lambda: {"architecture": architecture})
    kernels, product = MetalKernels(), (mx.float16, 4, 64, 1024, 1024, True)
    assert {launch[0] for launch in kernels.launches(Case("matmul", product, 4))} == forms
    heads = Case("attend", (mx.float16, 0, 0, 4, 2, 64, False, False, (64,), True), 4)
    assert {MATRIX if tiles else VECTOR for _, tiles in kernels.launches(heads)} == {attention}
    assert bool(kernels.withheld) == (attention == VECTOR)


@pytest.mark.parametrize(
    ("build", "name", "message"),
    [
        ("cpu", "cuda", "no cuda device.*cuda12.*use cpu$"),
        ("metal", "cuda", "no cuda device.*use metal or cpu$"),
        ("cpu", "tpu", "device is 'tpu'; use"),
        *(("cuda", name, "finds no GPU; check nvidia-smi") for name in ("auto", "cuda", "cpu")),
    ],
)
def test_an_absent_device_is_refused_before_anything_is_read(machine, build, name, message):
    machine(build, gpus=0)
    with pytest.raises(MTPError, match=message):
        mlx_mtp.load("/no/such/model", device=name)


@pytest.mark.parametrize("name", ["generate", "verify", "tune", "doctor", "convert"])
def test_each_command_that_runs_a_model_takes_a_device(name, llama_folder):
    result = command(name, "--model", llama_folder, "--device", ABSENT.upper())
    result.assert_refused(f"no {ABSENT} device", "cpu")


def test_naming_the_device_in_use_changes_nothing(llama_folder):
    arguments = "generate", "--model", llama_folder, "-m", 5
    named = command(*arguments, "--device", device.current())
    assert named.status == 0 and named.out == command(*arguments).out


def test_mlx_lms_stream_is_left_if_it_is_on_another_device(llama, monkeypatch):
    expected = mlx_mtp.generate(*llama, tiny.PROMPT, max_tokens=4)
    other = SimpleNamespace(device=mx.Device(mx.gpu if device.current() == "cpu" else mx.cpu))
    monkeypatch.setattr(api, "generation_stream", other)
    assert mlx_mtp.generate(*llama, tiny.PROMPT, max_tokens=4, stream=other) == expected
