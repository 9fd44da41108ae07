"""The whole path on each GPU backend: loading, the check, traces, drafters and batches."""

import json
import logging
import sys
from contextlib import contextmanager
from unittest.mock import patch

import block_drafters
import mlx.core as mx
import pytest
import tiny
import tiny_families
from batches import Batch
from emulator import gpu_backend
from mlx.utils import tree_flatten

import mlx_mtp
from mlx_mtp import api
from mlx_mtp.cache import delta
from mlx_mtp.checkpoints.block_config import read_block_config
from mlx_mtp.kernels import examples
from mlx_mtp.kernels.check import Checker
from mlx_mtp.loading import load as loading
from mlx_mtp.models import BlockModel, Target

QWEN = {"metal": {"matmul", "attend", "gated_delta_layer", "add_norm", "norm_rope"}}
if sys.platform == "linux":
    QWEN["cuda"] = {"matmul", "swiglu", "gated_delta"}
PROMPTS = tiny.PROMPT, tiny.PROMPT[9:]


@pytest.fixture(scope="module")
def folder(qwen_folder, tmp_path_factory):
    return tiny.convert(qwen_folder, tmp_path_factory.mktemp("gpu") / "4-bit", bits=4)


@pytest.fixture
def on_gpu(tmp_path, monkeypatch, caplog):
    """Loads a model with every kernel on that passes its check, and none may fail it."""

    @contextmanager
    def load(name, *args, **options):
        with gpu_backend(name, checked=False) as kernels:
            with patch.object(loading, "select_kernels", lambda _: kernels):
                loaded = mlx_mtp.load(*args, **options)
            with monkeypatch.context() as moved:
                moved.setenv("MLX_MTP_CACHE", str(tmp_path))
                checker = Checker(kernels)
            yield loaded, kernels
        assert checker.profile.right and not (checker.profile.barred or checker.failed)
        assert not [record for record in caplog.records if record.levelno >= logging.WARNING]

    monkeypatch.setattr(api, "check_kernels", lambda *_: None)
    return load


def random_block_drafter(folder, model):
    width = len(Target(model).embed(mx.array([0]))[0, 0])
    config = block_drafters.KINDS["dflash2"].config | {"hidden_size": width, "head_dim": 64}
    weights = dict(
        tree_flatten(BlockModel(read_block_config(config, ""), False, False).parameters())
    )
    del weights["mask_embedding"]
    folder.mkdir()
    (folder / "config.json").write_text(json.dumps(config))
    mx.save_safetensors(str(folder / "model.safetensors"), weights)
    return folder


def tokens_of(loaded, prompt, **options):
    options = {"max_tokens": 24, "depth": 3, "drafter": "mtp", **options}
    responses = list(mlx_mtp.stream_generate(*loaded, prompt, **options))
    return [response.token for response in responses], responses[-1].stats


@pytest.mark.parametrize(
    ("name", "options"),
    [
        *((name, {}) for name in QWEN),
        ("metal", {"temp": 1.5, "top_k": 20, "top_p": 0.9, "seed": 3}),
        ("metal", {"kv_bits": 8, "quantized_kv_start": 0}),
    ],
    ids=str,
)
def test_the_tokens_and_the_drafts_are_the_references(folder, on_gpu, name, options):
    expected, reference = tokens_of(mlx_mtp.load(folder, kernels="stock"), tiny.PROMPT, **options)
    with on_gpu(name, folder) as (loaded, kernels):
        tokens_of(loaded, tiny.PROMPT, **options)
        kernels.log.clear()  # of the check's own launches
        ours, stats = tokens_of(loaded, tiny.PROMPT, **options)
    assert ours == expected
    assert [cycle.drafts for cycle in stats.trace] == [cycle.drafts for cycle in reference.trace]
    assert 0 < stats.accepted < stats.drafted
    assert kernels.derived, "no trace was kept"
    if not kernels.native:  # where the replay of a trace is not logged
        assert set(kernels.log.kernels) >= QWEN[name] | ({"sample"} if "temp" in options else set())
    assert not kernels.log.large_copies


@pytest.mark.parametrize("name", QWEN)
def test_trees_run_on_the_kernels(folder, on_gpu, name):
    expected, _ = tokens_of(mlx_mtp.load(folder, kernels="stock"), tiny.PROMPT, max_tokens=16)

    def drafter(tokens, depth):
        """The right path is the last, so its rows have to move."""
        coming = expected[len(tokens) - len(tiny.PROMPT) :][:3]
        return [[1, 2], [*coming[:1], 3], coming]

    with on_gpu(name, folder) as (loaded, kernels):
        ours, stats = tokens_of(loaded, tiny.PROMPT, max_tokens=16, depth=7, drafter=drafter)
    assert ours == expected and stats.accepted >= 9
    on_trees = {c.op for c, on in kernels.chosen.items() if on and c.shape[-2:] == (True, True)}
    assert any(op.startswith("gated_delta") for op in on_trees)


def test_requests_that_come_and_go_share_each_gated_delta_launch(folder, on_gpu):
    stock = mlx_mtp.load(folder, kernels="stock")
    calls = [(tiny.PROMPT[at:], 6 + 3 * at, 3 - at) for at in range(4)]  # the last drafts nothing
    expected = [tokens_of(stock, prompt, max_tokens=count)[0] for prompt, count, _ in calls]
    with on_gpu("metal", folder) as (loaded, kernels):
        batch, requests = Batch(loaded), []
        for prompt, count, depth in calls:
            requests.append(batch.add(prompt, count, depth=depth))
            batch.step()
        with (
            patch.object(delta, "_stacked", wraps=delta._stacked) as stacked,
            patch.object(kernels, "gated_delta_batch", wraps=kernels.gated_delta_batch) as ran,
        ):
            batch.finish()
    assert [*map(batch.tokens, requests)] == expected
    assert ran.call_count > 2 * stacked.call_count
    assert any(case.op == "gated_delta_batch" and on for case, on in kernels.chosen.items())


@pytest.mark.parametrize(
    ("family", "launched"),
    [
        ("qwen3_5_moe", QWEN["metal"] | {"route", "experts_swiglu", "experts_down"}),
        ("gemma4_edge", {"matmul", "attend", "norm_rope"}),
    ],
)
def test_a_batch_with_a_head_and_with_a_block_drafter(family, launched, on_gpu, tmp_path):
    with (
        patch.dict(tiny_families._GEMMA, head_dim=64),
        patch.dict(tiny_families.GEMMA_CONFIGS["gemma4_edge"], head_dim=64),
    ):
        model, head = tiny_families.write(tmp_path / "model", family)
    stock = mlx_mtp.load(model, head=False, kernels="stock")
    expected = mlx_mtp.batch_generate(*stock, PROMPTS, max_tokens=8, depth=0).texts
    block = random_block_drafter(tmp_path / "block", stock[0])
    with on_gpu("metal", model, head=head, draft_model=block) as (loaded, kernels):
        for drafter in ("mtp", "block"):
            found = mlx_mtp.batch_generate(*loaded, PROMPTS, max_tokens=8, depth=3, drafter=drafter)
            assert found.texts == expected
    assert {case.op for case, launch in kernels.chosen.items() if launch and case.tokens == 8}
    assert set(kernels.log.kernels) >= launched


def test_the_check_of_every_kernel_can_fail(folder, on_gpu):
    seen = set()

    def spoiling(op, case, launch, args):
        example = op.example(*args)
        outputs = examples.listed(op.run(kernels, op.case(*example), launch, *example))
        for index in range(len(outputs)) if op.name not in seen else ():
            wrong = [y + y[..., ::-1] + 1 if n == index else y for n, y in enumerate(outputs)]
            assert not op.agrees(op.reference, wrong, example), (case, index)
        seen.add(op.name)
        return check(op, case, launch, args)

    with on_gpu("metal", folder) as (loaded, kernels):
        del kernels.default_plan["trace"]
        check, kernels.check = kernels.check, spoiling
        tokens_of(loaded, tiny.PROMPT, temp=1.0, max_tokens=6)
    assert seen == QWEN["metal"] | {"sample"}


@pytest.mark.skipif("cuda" not in QWEN, reason="CUDA needs Linux")
def test_cudas_tensor_cores_give_the_references_text_at_any_depth(folder, on_gpu):
    """Float32 never reaches them. In float16, no token of this text is a near tie."""
    expected, _ = tokens_of(mlx_mtp.load(folder, kernels="stock"), tiny.PROMPT, max_tokens=12)
    with on_gpu("cuda", folder) as (loaded, kernels):
        loaded[0].set_dtype(mx.float16)
        loaded[0].mtp.head.set_dtype(mx.float16)
        for depth in (0, 3):
            ours, stats = tokens_of(loaded, tiny.PROMPT, max_tokens=12, depth=depth)
            assert ours == expected
    assert stats.accepted
    used = {case.op for case, on in kernels.chosen.items() if on and mx.float16 in case.shape}
    assert used == QWEN["cuda"]
