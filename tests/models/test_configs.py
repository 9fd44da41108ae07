"""Checkpoints as transformers saves them, with values that are not the defaults."""

import json

import mlx.core as mx
import numpy as np
import pytest
import tiny
import tiny_families
import torch
import transformers
from mlx_lm.models.cache import make_prompt_cache
from tiny_families import FULL, GEMMA_CONFIGS, MOE_CONFIGS, SLIDING

import mlx_mtp
from mlx_mtp import MTPError

BASE = {"rope_type": "default", "rope_theta": 500.0}
YARN = {"rope_type": "yarn", "rope_theta": 500.0, "factor": 4.0}
YARN |= {"original_max_position_embeddings": 64}
LLAMA3 = YARN | {"rope_type": "llama3", "low_freq_factor": 2.0, "high_freq_factor": 3.0}
LONG = YARN | {"rope_type": "longrope", "original_max_position_embeddings": 16}
LONG |= {"short_factor": [1.5] * 32, "long_factor": [3.0] * 32, "attention_factor": 1.3}
QWEN = MOE_CONFIGS["qwen3_5_moe"]["text_config"]
HALF = {"partial_rotary_factor": 0.5}
BY_LAYER = {SLIDING: BASE, FULL: {"rope_type": "linear", "rope_theta": 900.0, "factor": 3.0}}
GEMMA3 = {"layer_types": [SLIDING, FULL], "sliding_window": 8, "query_pre_attn_scalar": 48}
FOUR_EXPERTS = {"num_experts_per_tok": 2, "moe_intermediate_size": 64, "num_local_experts": 4}

CASES = {
    "llama": {"rope_parameters": BASE, "attention_bias": True, "mlp_bias": True},
    "llama llama3": {"rope_parameters": LLAMA3, "tie_word_embeddings": True},
    "llama yarn": {"rope_parameters": YARN | {"attention_factor": 1.4, "truncate": False}},
    "llama yarn with one mscale": {"rope_parameters": YARN | {"mscale": 2.0, "beta_fast": 4.0}},
    "llama longrope": {"rope_parameters": LONG},
    "mistral": {"rope_parameters": BASE, "sliding_window": 8},
    "qwen3_5_text": {key: QWEN[key] for key in QWEN if "expert" not in key}
    | {"rope_parameters": YARN | HALF, "tie_word_embeddings": True},
    "qwen3_5_moe_text": QWEN | {"rope_parameters": BASE | HALF},
    "qwen3_next": MOE_CONFIGS["qwen3_next"] | {"rope_parameters": YARN | HALF},
    "glm4_moe": MOE_CONFIGS["glm4_moe"] | {"rope_parameters": YARN, "tie_word_embeddings": True},
    "glm4_moe_lite": MOE_CONFIGS["glm4_moe_lite"]
    | {"rope_parameters": BASE, "rope_interleave": False, "mlp_layer_types": ["sparse"] * 2},
    "deepseek_v3": MOE_CONFIGS["deepseek_v3"]
    | {"rope_parameters": YARN | {"mscale": 1.0, "mscale_all_dim": 2.0}},
    "gemma4_text": GEMMA_CONFIGS["gemma4"] | {"rope_parameters": BY_LAYER},
    "gemma4_text edge": GEMMA_CONFIGS["gemma4_edge"] | {"final_logit_softcapping": None},
    # Families that run on mlx-lm's own layers.
    "gemma2": {"rope_parameters": BASE} | GEMMA3,
    "gemma3_text": {"rope_parameters": BY_LAYER} | GEMMA3,
    "glm": {"rope_parameters": BASE | HALF},
    "ministral3": {"rope_parameters": YARN | {"llama_4_scaling_beta": 0.2}, "sliding_window": 8},
    "mixtral": {"rope_parameters": YARN, "head_dim": 32, "sliding_window": 8} | FOUR_EXPERTS,
    "phi3": {"rope_parameters": BASE | HALF, "sliding_window": 8, "head_dim": 32},
    "qwen2": {"use_sliding_window": True, "sliding_window": 8, "max_window_layers": 1}
    | {"rope_parameters": BASE, "head_dim": 32},
    "qwen3_moe": {"rope_parameters": YARN} | FOUR_EXPERTS,
}


def configured(case):
    values = tiny.SHAPES | {"pad_token_id": 0} | CASES[case]
    legacy = ("model_type", "rope_theta", "rope_scaling", "full_attention_interval")
    legacy += ("first_k_dense_replace",) * ("mlp_layer_types" in values)
    values = json.loads(json.dumps({k: v for k, v in values.items() if k not in legacy}))
    if case.startswith(("deepseek", "glm4_moe_lite")):
        del values["head_dim"]
    if case.startswith("qwen3_"):
        values.pop("partial_rotary_factor", None)
    return transformers.AutoConfig.for_model(case.split()[0], **values)


@torch.no_grad()
def saved(config, folder, kind=transformers.AutoModelForCausalLM):
    torch.manual_seed(0)
    model = kind.from_config(config, attn_implementation="eager").eval()
    for parameter in model.parameters():  # large enough that positions matter
        parameter += torch.randn_like(parameter) / max(parameter.shape[-1], 64) ** 0.5
    model.save_pretrained(folder)
    tiny.write_tokenizer(folder)
    return folder


@torch.no_grad()
def assert_as_in_transformers(folder, kind=transformers.AutoModelForCausalLM, **options):
    theirs = kind.from_pretrained(folder, attn_implementation="eager")
    expected = theirs(torch.tensor([tiny.PROMPT]), use_cache=False).logits
    model, _ = mlx_mtp.load(folder, **options)
    cache, tokens = make_prompt_cache(model), mx.array([tiny.PROMPT])
    parts = [model(part, cache=cache) for part in mx.split(tokens, [20, 21, 24], axis=1)]
    np.testing.assert_allclose(mx.concatenate(parts, axis=1), expected, atol=2e-3)


def edit(folder, drop=(), **changes):
    config = tiny_families.config_of(folder) | changes
    (folder / "config.json").write_text(json.dumps({k: config[k] for k in config.keys() - drop}))
    return folder


@pytest.mark.parametrize("case", CASES)
def test_logits_match_transformers(case, tmp_path):
    assert_as_in_transformers(saved(configured(case), tmp_path))


def test_gemma_4_with_its_text_config_nested(tmp_path):
    config = transformers.Gemma4Config(text_config=configured("gemma4_text"))
    assert_as_in_transformers(saved(config, tmp_path))


def test_yarn_in_the_older_spelling_reaches_the_model_and_its_head(tmp_path):
    folder = edit(tiny_families.write(tmp_path, "glm4_moe")[0], rope_scaling=YARN)
    assert_as_in_transformers(folder)
    model, _ = mlx_mtp.load(folder)
    x = mx.ones((1, 1, 9, tiny.HEAD_SIZE))
    assert mx.array_equal(*(m.layers[0].self_attn.rope(x) for m in (model, model.mtp.head)))


def test_omitted_keys_take_transformers_defaults(tmp_path):
    omitted = {"norm_topk_prob", "tie_word_embeddings", "rms_norm_eps"}
    assert_as_in_transformers(edit(saved(configured("qwen3_next"), tmp_path), omitted))


@pytest.mark.parametrize(
    "change", [{"tie_word_embeddings": True}, {"drop": {"tie_word_embeddings"}}]
)
def test_a_stored_output_matrix_is_used(tmp_path, change):
    assert_as_in_transformers(edit(saved(configured("llama"), tmp_path), **change))


def test_a_callers_values_and_a_pasted_scaling_keep_the_rest_of_rope_parameters(tmp_path):
    folder = saved(configured("llama"), tmp_path)
    linear = {"rope_scaling": {"type": "linear", "factor": 2.0}}
    for given, expected in (({"rope_theta": 7.0}, (7, 1)), (linear, (500, 0.5))):
        rope = mlx_mtp.load(folder, model_config=given)[0].layers[0].self_attn.rope
        assert (rope.base, rope.scale) == expected


@pytest.mark.parametrize(
    "case, key, value",
    [
        ("llama", "hidden_act", "gelu"),
        ("qwen3_5_text", "layer_types", [FULL, "linear_attention"]),
        ("gemma4_text", "use_bidirectional_attention", "all"),
        ("gemma4_text", "per_layer_config", {"1": {"head_dim": 64}}),
        ("gemma3_text", "final_logit_softcapping", 30.0),
        ("deepseek_v3", "scoring_func", "softmax"),
    ],
)
def test_what_mlx_lm_cannot_run_is_refused(tmp_path, case, key, value):
    configured(case).save_pretrained(tmp_path)
    mx.save_safetensors(str(tmp_path / "model.safetensors"), {"a": mx.ones(1)})
    with pytest.raises(MTPError, match=f"sets {key} to .* cannot run"):
        mlx_mtp.load(edit(tmp_path, **{key: value}))
