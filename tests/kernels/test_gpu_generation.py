"""A tiny Qwen3.5 generates through each GPU backend, which tests the launch code too."""

import sys
from unittest.mock import patch

import mlx.core as mx
import pytest
import tiny
import tiny_families
from emulator import gpu_backend

import mlx_mtp
from mlx_mtp.kernels.backend import TOKEN_BUCKETS
from mlx_mtp.kernels.tuning import Profile
from mlx_mtp.kernels.tuning.trial import Trial
from mlx_mtp.kernels.tuning.whole_model import largest_error
from mlx_mtp.loading import load as loading
from mlx_mtp.loading import tuning
from mlx_mtp.loading.passes import CheckPasses
from mlx_mtp.models import Target

SHARED = {"matmul", "swiglu", "draft_sample"}
KERNELS = {"metal": SHARED | {"attend", "gated_delta_layer", "add_norm", "norm_rope"}}
if sys.platform == "linux":
    KERNELS["cuda"] = SHARED | {"gated_delta"}


@pytest.fixture(scope="module")
def folder(qwen_folder, tmp_path_factory):
    return tiny.convert(qwen_folder, tmp_path_factory.mktemp("gpu") / "4-bit", bits=4)


def load_with(kernels, folder):
    with patch.object(loading, "select_kernels", lambda _: kernels):
        return mlx_mtp.load(folder)


@pytest.fixture(params=KERNELS)
def on_gpu(folder, request):
    with gpu_backend(request.param, checked=False) as kernels:
        yield load_with(kernels, folder), kernels


def tokens_of(loaded, prompt, **options):
    options = {"max_tokens": 24, "depth": 3, "drafter": "mtp", **options}
    responses = list(mlx_mtp.stream_generate(*loaded, prompt, **options))
    return [response.token for response in responses], responses[-1].stats


@pytest.mark.parametrize(
    ("on_gpu", "options"),
    [
        *((name, options) for name in KERNELS for options in ({}, {"temp": 1.0, "seed": 3})),
        ("metal", {"temp": 1.5, "top_k": 20, "top_p": 0.9, "seed": 3}),
        ("metal", {"kv_bits": 8, "quantized_kv_start": 0}),
    ],
    indirect=["on_gpu"],
    ids=str,
)
def test_the_tokens_and_the_drafts_are_the_references(folder, on_gpu, options):
    loaded, kernels = on_gpu
    ours, stats = tokens_of(loaded, tiny.PROMPT, **options)
    expected, reference = tokens_of(mlx_mtp.load(folder, kernels="stock"), tiny.PROMPT, **options)
    assert ours == expected
    assert [cycle.drafts for cycle in stats.trace] == [cycle.drafts for cycle in reference.trace]
    assert 0 < stats.accepted < stats.drafted
    used = {"draft_sample" if name == "sample" else name for name in kernels.log.kernels}
    assert used >= KERNELS[kernels.name]
    assert not kernels.log.large_copies


@pytest.mark.parametrize("on_gpu", ["metal"], indirect=True)  # no CUDA kernel sees the context
def test_a_growing_context_compiles_nothing_new(on_gpu):
    loaded, kernels = on_gpu
    for depth in (1, 2, 3):
        tokens_of(loaded, tiny.PROMPT, depth=depth)
    known = {record.variant for record in kernels.log}
    kernels.log.clear()
    tokens_of(loaded, (tiny.PROMPT * 7)[:245])  # on past the KV buffer's first 256 tokens
    assert set(kernels.log.kernels) >= KERNELS[kernels.name]
    assert {record.variant for record in kernels.log} <= known
    assert not kernels.log.large_copies


def test_the_first_use_check_foresees_every_case_and_passes_the_kernels(
    on_gpu, tmp_path, monkeypatch
):
    monkeypatch.setenv("MLX_MTP_CACHE", str(tmp_path))
    loaded, kernels = on_gpu
    uses = tuning.uses_of(Target(loaded[0]), kv=(8, 64)) | tuning.uses_of(Target(loaded[0]))
    assert not kernels.log, "finding the cases must run nothing"
    tokens_of(loaded, tiny.PROMPT, temp=1.0, kv_bits=8, quantized_kv_start=45)
    assert {case for case, launch in kernels.plan.items() if launch} <= uses.keys()
    if "attend" in KERNELS[kernels.name]:
        assert {case.context for case in uses if case.op == "attend"} == {256, 4096, 16384}

    kernels.decide = Profile(kernels).launch
    uses = {case: use for case, use in uses.items() if case.op != "submit_every"}
    cases = [case for case in uses if case.tokens == (1 if case.op == "draft_sample" else 4)]
    assert {case.op for case in cases} >= KERNELS[kernels.name] | {"gated_delta"}
    for case in (case for case in cases if case.context <= 4096):
        trial = Trial(kernels, case, uses[case].method, uses[case].calls)
        kernels.log.clear()
        outputs = trial.result(kernels.launches(case)[0])
        assert case.op in kernels.log.kernels or case.op == "linear"  # which may run stock's matmul
        assert trial.is_right(outputs), case
        assert not trial.is_right([(y + 1 if y.dtype == mx.uint32 else y * 1.1) for y in outputs])
        assert trial.seconds(None, 2) > 0


def test_all_of_gemmas_attention_runs_packed(tmp_path):
    """Its sliding and full layers, those that share their keys, and the assistant's."""
    wider = {"head_dim": 64}
    with (
        patch.dict(tiny_families._GEMMA, wider),
        patch.dict(tiny_families.GEMMA_CONFIGS["gemma4_edge"], wider),
    ):
        model, head = tiny_families.write(tmp_path, "gemma4_edge")
    expected, reference = tokens_of(mlx_mtp.load(model, head=head, kernels="stock"), tiny.PROMPT)
    with gpu_backend("metal", checked=False) as kernels:
        kernels.decide = lambda case: (
            next(iter(kernels.launches(case)), None) if case.op == "attend" else None
        )
        with patch.object(loading, "select_kernels", lambda _: kernels):
            loaded = mlx_mtp.load(model, head=head)
        ours, stats = tokens_of(loaded, tiny.PROMPT)
        attended = {c: on for c, on in kernels.plan.items() if c.op == "attend" and c.tokens <= 16}
        assert (ours, stats.accepted) == (expected, reference.accepted)
        assert attended and all(attended.values())
        uses = tuning.uses_of(Target(loaded[0]))
        assert attended.keys() <= uses.keys()
        for case in attended:
            trial = Trial(kernels, case, "attend", uses[case].calls)
            assert trial.is_right(trial.result(attended[case]))


def test_the_whole_model_passes_its_check_on_every_kernel(on_gpu, folder):
    (model, _), kernels = on_gpu
    kernels.withheld = kernels.lacking
    expected = CheckPasses(Target(mlx_mtp.load(folder, kernels="stock")[0]), None).plain()
    assert largest_error(CheckPasses(Target(model), None).speculative(), expected) < 1e-4
    assert {case.tokens for case in kernels.plan} == set(TOKEN_BUCKETS)


@pytest.mark.skipif("cuda" not in KERNELS, reason="CUDA needs Linux")
def test_cudas_tensor_cores_give_the_references_text_at_any_depth(folder):
    """Float32 never reaches them. In float16, no token of this text is a near tie."""
    with gpu_backend("cuda", checked=False) as kernels:
        loaded = load_with(kernels, folder)
        loaded[0].set_dtype(mx.float16)
        loaded[0].mtp.head.set_dtype(mx.float16)
        expected, _ = tokens_of(mlx_mtp.load(folder, kernels="stock"), tiny.PROMPT, max_tokens=12)
        for depth in (0, 3):
            ours, stats = tokens_of(loaded, tiny.PROMPT, max_tokens=12, depth=depth)
            assert ours == expected
        assert stats.accepted
        used = {
            case.op for case, launch in kernels.plan.items() if launch and mx.float16 in case.shape
        }
        assert used == KERNELS["cuda"]
