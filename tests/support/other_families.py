"""Tiny checkpoints of families that have no published head, with mlx-lm's initial weights."""

import json

import mlx.core as mx
import tiny
from mlx.utils import tree_flatten
from mlx_lm.utils import _get_classes

OTHER_FAMILIES = {
    "qwen3": {"rope_theta": 10_000, "tie_word_embeddings": False},
    "gemma3_text": {"sliding_window": 16, "sliding_window_pattern": 2},
    "gemma2": {"attn_logit_softcapping": 50.0, "final_logit_softcapping": 2.0},
    "olmo_hybrid": {f"linear_num_{kind}_heads": 2 for kind in ("key", "value")}
    | {f"linear_{kind}_head_dim": 32 for kind in ("key", "value")}
    | {"linear_conv_kernel_dim": 4, "linear_allow_neg_eigval": False, "num_hidden_layers": 4}
    | {"tie_word_embeddings": False, "attention_bias": False},
    "mamba": {"state_size": 8, "conv_kernel": 4, "time_step_rank": 4, "use_bias": False}
    | {"use_conv_bias": True, "tie_word_embeddings": False},
}
_LFM2 = {"norm_eps": 1e-5, "conv_bias": True, "conv_L_cache": 3, "rope_theta": 10_000} | {
    "layer_types": ["conv", "full_attention"]
}
MAMBA_HYBRIDS = {
    "falcon_h1": {"mamba_d_ssm": 64, "mamba_n_heads": 2, "mamba_d_head": 32, "mamba_d_state": 32}
    | dict.fromkeys(["ssm_in_multiplier", "ssm_out_multiplier", "lm_head_multiplier"], 1.0),
    "granitemoehybrid": {"layer_types": ["mamba", "attention"], "attention_bias": False}
    | {f"{part}_multiplier": 1.0 for part in ("embedding", "attention", "residual")}
    | {"mamba_n_heads": 4, "mamba_d_head": 32, "mamba_d_state": 32, "mamba_d_conv": 4}
    | {"mamba_n_groups": 1, "logits_scaling": 1.0, "rope_theta": 10_000}
    | {"num_local_experts": 2, "num_experts_per_tok": 1, "shared_intermediate_size": 64},
    "jamba": {"attn_layer_offset": 1, "attn_layer_period": 2, "num_experts": 1}
    | {"expert_layer_offset": 1, "expert_layer_period": 2, "num_experts_per_tok": 1}
    | {"mamba_d_conv": 4, "mamba_d_state": 8, "mamba_expand": 2, "tie_word_embeddings": False},
    "lfm2": _LFM2
    | {"block_dim": 64, "block_ff_dim": 128, "block_multiple_of": 64}
    | {"block_ffn_dim_multiplier": 1.0, "block_auto_adjust_ff_dim": False},
    "lfm2_moe": _LFM2
    | {"moe_intermediate_size": 64, "num_experts": 2, "num_experts_per_tok": 1}
    | {"norm_topk_prob": True, "use_expert_bias": False, "num_dense_layers": 1},
    "mamba2": {"num_heads": 2, "state_size": 32, "layer_norm_epsilon": 1e-5, "conv_kernel": 4}
    | {"n_groups": 1, "use_bias": False, "use_conv_bias": True, "tie_word_embeddings": False}
    | {"time_step_limit": [0.0, 100.0], "time_step_rank": 4},
    "plamo2": {"hidden_size_per_head": 32, "mamba_num_heads": 2, "mamba_d_state": 32},
}


def write_other(folder, family):
    config = {"model_type": family, **tiny.SHAPES, **(OTHER_FAMILIES | MAMBA_HYBRIDS)[family]}
    model, args = _get_classes(config)
    mx.random.seed(0)
    tensors = dict(tree_flatten(model(args.from_dict(config)).parameters()))
    mx.save_safetensors(str(folder / "model.safetensors"), tensors)
    (folder / "config.json").write_text(json.dumps(config))
    tiny.write_tokenizer(folder)
    return folder
