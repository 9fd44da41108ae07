"""The MoE families and Gemma 4 say what mlx-lm says, and say it on our kernels."""

from itertools import islice
from unittest.mock import patch

import families
import mlx.core as mx
import mlx.nn as nn
import mlx_lm
import numpy as np
import pytest
import tiny
from mlx_lm.models.cache import make_prompt_cache
from mlx_lm.models.switch_layers import SwitchLinear
from scripted import assert_cache_holds, run, run_mlx_lm, stream
from teacher import draft_logits
from tiny_families import NAMES

import mlx_mtp
from mlx_mtp.bench.curve import measure_drafters
from mlx_mtp.kernels import Kernels, TailCache
from mlx_mtp.loading import load as loading
from mlx_mtp.models import put_on_kernels
from mlx_mtp.models.changes import graph_node

PROMPT = tiny.PROMPT[:12]  # Gemma's window fills four tokens on
each_family = pytest.mark.parametrize("name", NAMES)


@each_family
@pytest.mark.parametrize("bits", [None, 4])
def test_the_text_is_mlx_lms_at_every_depth(name, bits):
    expected = run_mlx_lm(families.stock(name, bits), 16, PROMPT)
    for depth in range(1, 7):
        ours = run(families.loaded(name, bits), 16, PROMPT, depth=depth)
        assert ours.mixed and ours.tokens == expected.tokens
        np.testing.assert_allclose(ours.logprobs, expected.logprobs, atol=2e-3)


@each_family
@pytest.mark.parametrize("options", [{"temp": 3.0, "seed": 1}, {"presence_penalty": 2.0}], ids=str)
def test_drafts_follow_the_samplers_noise_and_penalties(name, options):
    ours = run(families.loaded(name), 16, PROMPT, depth=2, **options)
    assert ours.tokens == run(families.loaded(name), 16, PROMPT, depth=0, **options).tokens
    assert ours.mixed and ours.stats.accepted >= 4


@each_family
def test_the_callers_cache_is_left_as_mlx_lm_leaves_it(name):
    loaded, stock = families.loaded(name), families.stock(name)
    plain = run_mlx_lm(stock, 16, PROMPT).tokens
    for taken, carry_on in ((6, run), (7, run_mlx_lm)):
        caches = make_prompt_cache(loaded[0])
        responses = stream(loaded, 20, PROMPT, depth=4, prompt_cache=caches)
        assert [response.token for response in islice(responses, taken)] == plain[:taken]
        responses.close()
        assert_cache_holds(caches, stock[0], PROMPT + plain[:taken])
        later = carry_on(loaded, 8, plain[taken : taken + 1], prompt_cache=caches)
        assert later.tokens == plain[taken + 1 : taken + 9]


@pytest.mark.parametrize("name", ["qwen3_5_moe", "glm4_moe", "deepseek_v3"])
def test_chained_steps_leave_the_heads_cache_alone(name, monkeypatch):
    heads = []

    def watched_tail(prefix):
        heads.append(prefix)
        return TailCache(prefix)

    monkeypatch.setattr("mlx_mtp.drafters.mtp.TailCache", watched_tail)
    draft_logits(families.loaded(name)[0], tiny.PROMPT, 9)
    [cache] = heads
    assert cache.offset == 10 and not (cache.keys[:, :, 10:].any() or cache.values[:, :, 10:].any())


class Noting(Kernels):
    """Notes the matrices that reach it."""

    def __init__(self):
        super().__init__()
        self.matrices = set()

    def matmul(self, x, weight):
        self.matrices.add(graph_node(weight.matrix).value)
        return super().matmul(x, weight)


@each_family
def test_quantised_linears_reach_the_kernels(name):
    kernels = Noting()
    with patch.object(loading, "select_kernels", lambda _: kernels):
        loaded = families.load(name, 4)
    run(loaded, 8, PROMPT)
    run(loaded, 8, PROMPT, temp=1.0)
    for module in (loaded[0], loaded[0].mtp.head):
        linears = [m for m in module.modules() if isinstance(m, nn.QuantizedLinear)]
        assert linears and {graph_node(m.weight).value for m in linears} <= kernels.matrices


@pytest.mark.parametrize("name", ["deepseek_v3", "gemma4_edge"])
def test_this_machines_kernels_pass_their_check(name, tmp_path, monkeypatch, caplog):
    loaded = families.load(name, 4)
    monkeypatch.setenv("MLX_MTP_CACHE", str(tmp_path))
    monkeypatch.delenv("MLX_MTP_CHECK")
    assert run(loaded, 8, PROMPT).tokens == run_mlx_lm(families.stock(name, 4), 8, PROMPT).tokens
    assert "stock MLX in place of" not in caplog.text


@pytest.mark.parametrize("name", ["deepseek_v3", "gemma4_edge"])
def test_a_draft_step_can_be_timed(name):
    assert 0 < sum(measure_drafters(*families.loaded(name), rounds=2)["mtp"]) < np.inf


@pytest.mark.parametrize("tokens", [1, 5])
def test_16_bit_experts_equal_float32_ones(tokens):
    mx.random.seed(0)
    layer = SwitchLinear(64, 32, 4)
    layer.bias = mx.random.normal((4, 32))
    x, indices = mx.random.normal((1, tokens, 1, 1, 64)), mx.random.randint(0, 4, (1, tokens, 2))
    expected = layer(x, indices)
    layer.set_dtype(mx.float16)
    put_on_kernels(layer.eval(), Kernels())
    ours = layer(x.astype(mx.float16), indices)
    assert ours.dtype == mx.float16 and mx.allclose(ours, expected, atol=1e-2)


def test_a_bfloat16_moe_checkpoint_generates_on_any_device(tmp_path):
    source, _ = families.folders("glm4_moe")
    mlx_lm.convert(str(source), str(tmp_path / "bf16"), dtype="bfloat16")
    ours = run(mlx_mtp.load(tmp_path / "bf16", head=source), 24)
    assert ours.mixed and all(token < tiny.END for token in ours.tokens)
    assert ours.tokens[0] == run(families.loaded("glm4_moe"), 1).tokens[0]


@pytest.mark.parametrize("name", ["deepseek_v3", "glm_moe_dsa"])
def test_latent_attention_runs_our_batches_and_mlx_lms(name):
    prompts, loaded = [tiny.PROMPT[:3], tiny.PROMPT[:20]], families.loaded(name)
    expected = [run_mlx_lm(families.stock(name), 6, prompt).text for prompt in prompts]
    assert mlx_lm.batch_generate(*loaded, prompts, max_tokens=6).texts == expected
    assert mlx_mtp.batch_generate(*loaded, prompts, max_tokens=6, depth=2).texts == expected
