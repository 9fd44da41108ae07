"""A tiny Qwen3.5 generates through the Metal backend, which tests the launch code too."""

import mlx.core as mx
import pytest
import tiny
from emulator import metal_backend

import mlx_mtp
from mlx_mtp import loading, tuning
from mlx_mtp.kernels.tuning import Profile
from mlx_mtp.kernels.tuning.trial import Trial
from mlx_mtp.models import Target

ALL_KERNELS = {"matmul", "swiglu", "attend", "gated_delta", "draft_pick"}


@pytest.fixture(scope="module")
def folder(qwen_folder, tmp_path_factory):
    return tiny.convert(qwen_folder, tmp_path_factory.mktemp("metal") / "4-bit", bits=4)


@pytest.fixture
def on_metal(folder, monkeypatch):
    with metal_backend(checked=False) as kernels, monkeypatch.context() as patch:
        patch.setattr(loading, "select_kernels", lambda _: kernels)
        loaded = mlx_mtp.load(folder)
        patch.undo()
        yield loaded, kernels


def tokens_of(loaded, prompt, **options):
    options = {"max_tokens": 24, "depth": 3, "drafter": "mtp", **options}
    responses = list(mlx_mtp.stream_generate(*loaded, prompt, **options))
    return [response.token for response in responses], responses[-1].stats


@pytest.mark.parametrize(
    "options", [{}, {"temp": 1.0, "seed": 3}, {"kv_bits": 8, "quantized_kv_start": 0}], ids=str
)
def test_the_tokens_and_the_drafts_are_the_references(folder, on_metal, options):
    loaded, kernels = on_metal
    ours, stats = tokens_of(loaded, tiny.PROMPT, **options)
    expected, reference = tokens_of(mlx_mtp.load(folder, kernels="stock"), tiny.PROMPT, **options)
    assert ours == expected
    assert [cycle.drafts for cycle in stats.trace] == [cycle.drafts for cycle in reference.trace]
    assert 0 < stats.accepted < stats.drafted
    assert set(kernels.log.kernels) >= ALL_KERNELS
    assert not kernels.log.large_copies


def test_a_growing_context_compiles_nothing_new(on_metal):
    loaded, kernels = on_metal
    for depth in (1, 2, 3):
        tokens_of(loaded, tiny.PROMPT, depth=depth)
    known = {record.variant for record in kernels.log}
    kernels.log.clear()
    tokens_of(loaded, (tiny.PROMPT * 7)[:245])  # on past the KV buffer's first 256 rows
    assert set(kernels.log.kernels) >= ALL_KERNELS
    assert {record.variant for record in kernels.log} <= known
    assert not kernels.log.large_copies


def test_the_first_use_check_foresees_every_case_and_passes_the_kernels(
    on_metal, tmp_path, monkeypatch
):
    monkeypatch.setenv("MLX_MTP_CACHE", str(tmp_path))
    loaded, kernels = on_metal
    uses = tuning.uses_of(Target(loaded[0]), kv=(8, 64)) | tuning.uses_of(Target(loaded[0]))
    assert not kernels.log, "finding the cases must run nothing"
    tokens_of(loaded, tiny.PROMPT, temp=1.0, kv_bits=8, quantized_kv_start=45)
    assert {case for case, launch in kernels.plan.items() if launch} <= uses.keys()
    assert {case.context for case in uses if case.op == "attend"} == {256, 4096, 16384}

    kernels.decide = Profile(kernels).launch
    cases = [case for case in uses if case.rows == (1 if case.op == "draft_pick" else 4)]
    assert {case.op for case in cases} == ALL_KERNELS
    for case in (case for case in cases if case.context <= 4096):
        trial = Trial(kernels, case, uses[case].method, uses[case].calls)
        kernels.log.clear()
        outputs = trial.result(kernels.launches(case)[0])
        assert kernels.log.kernels[0] == case.op
        assert trial.is_right(outputs), case
        assert not trial.is_right([(y + 1 if y.dtype == mx.uint32 else y * 1.1) for y in outputs])
        assert trial.seconds(None, 2) > 0
