"""The published sizes of the models and their block drafters, as in their configs."""

from typing import Any, NamedTuple

_QWEN = {
    "vocab_size": 248320,
    "head_dim": 256,
    "full_attention_interval": 4,
    "linear_num_key_heads": 16,
    "linear_key_head_dim": 128,
    "linear_value_head_dim": 128,
    "linear_conv_kernel_dim": 4,
    "rope_parameters": {"type": "default", "rope_theta": 1e7, "partial_rotary_factor": 0.25},
}
_QWEN_27B = _QWEN | {
    "num_hidden_layers": 64,
    "hidden_size": 5120,
    "intermediate_size": 17408,
    "num_attention_heads": 24,
    "num_key_value_heads": 4,
    "linear_num_value_heads": 48,
}
_QWEN_35B = _QWEN | {
    "num_hidden_layers": 40,
    "hidden_size": 2048,
    "num_attention_heads": 16,
    "num_key_value_heads": 2,
    "linear_num_value_heads": 32,
    "num_experts": 256,
    "num_experts_per_tok": 8,
    "moe_intermediate_size": 512,
    "shared_expert_intermediate_size": 512,
}
_GEMMA_31B = {
    "vocab_size": 262144,
    "num_hidden_layers": 60,
    "hidden_size": 5376,
    "intermediate_size": 21504,
    "num_attention_heads": 32,
    "num_key_value_heads": 16,
    "num_global_key_value_heads": 4,
    "head_dim": 256,
    "global_head_dim": 512,
    "attention_k_eq_v": True,
    "sliding_window": 1024,
    "sliding_window_pattern": 6,
    "num_kv_shared_layers": 0,
    "hidden_size_per_layer_input": 0,
    "use_double_wide_mlp": False,
}
ASSISTANT = {
    "model_type": "gemma4_assistant",
    "backbone_hidden_size": 5376,
    "text_config": _GEMMA_31B
    | {"model_type": "gemma4_text", "hidden_size": 1024, "intermediate_size": 8192}
    | {"num_hidden_layers": 4, "layer_types": ["sliding_attention"] * 3 + ["full_attention"]},
}
_DFLASH_2 = {  # z-lab/Qwen3.8-27B-DFlash2
    "architectures": ["DFlash2DraftModel"],
    "vocab_size": 248320,
    "mask_token_id": 4,
    "block_size": 8,
    "target_layer_ids": [5, 19, 33, 47, 61],
    "num_hidden_layers": 5,
    "layer_types": ["sliding_attention"] * 5,
    "sliding_window": 2048,
    "is_causal": False,
    "hidden_size": 5120,
    "intermediate_size": 17408,
    "num_attention_heads": 32,
    "num_key_value_heads": 8,
    "head_dim": 128,
    "rope_theta": 1e7,
    "conv_kernel_size": 2,
    "conv_group_size": 16,
    "selector_rank": 256,
    "selector_top_k": 16,
}
# The widths of the other two drafters' MLPs are assumed.
_DFLASH_2_35B = _DFLASH_2 | {
    "target_layer_ids": [1, 10, 19, 28, 37],
    "hidden_size": 2048,
    "intermediate_size": 6144,
}
_DFLASH_GEMMA = _DFLASH_2 | {  # z-lab/gemma-4-31B-it-DFlash
    "architectures": ["DFlashDraftModel"],
    "vocab_size": 262144,
    "block_size": 16,
    "target_layer_ids": [1, 12, 23, 35, 46, 57],
    "layer_types": ["sliding_attention"] * 4 + ["full_attention"],
    "is_causal": None,
    "hidden_size": 5376,
    "intermediate_size": 10752,
    "num_attention_heads": 64,
}
_GEMMA_26B = _GEMMA_31B | {
    "num_hidden_layers": 30,
    "hidden_size": 2816,
    "intermediate_size": 2112,
    "num_attention_heads": 16,
    "num_key_value_heads": 8,
    "num_global_key_value_heads": 2,
    "enable_moe_block": True,
    "num_experts": 128,
    "top_k_experts": 8,
    "moe_intermediate_size": 704,
}
_ROUTER = {"n_routed_experts": 128, "n_shared_experts": 1, "n_group": 1, "topk_group": 1}
_USUAL = {"norm_topk_prob": True, "routed_scaling_factor": 1.0, "max_position_embeddings": 131072}
_QWEN_NEXT = (_QWEN_35B | _USUAL) | {
    "num_hidden_layers": 48,
    "num_experts": 512,
    "num_experts_per_tok": 10,
    "intermediate_size": 5120,
    "decoder_sparse_step": 1,
    "mlp_only_layers": [],
    "rms_norm_eps": 1e-6,
    "rope_theta": 5e6,
    "partial_rotary_factor": 0.25,
}
_GLM_AIR = (_ROUTER | _USUAL) | {
    "vocab_size": 151552,
    "num_hidden_layers": 46,
    "hidden_size": 4096,
    "intermediate_size": 10944,
    "moe_intermediate_size": 1408,
    "num_experts_per_tok": 8,
    "first_k_dense_replace": 1,
    "num_attention_heads": 96,
    "num_key_value_heads": 8,
    "head_dim": 128,
    "rms_norm_eps": 1e-5,
    "rope_theta": 1e6,
    "rope_scaling": None,
    "partial_rotary_factor": 0.5,
    "attention_bias": True,
    **dict.fromkeys(("use_qk_norm", "tie_word_embeddings"), False),
}
_NEMOTRON = (_ROUTER | _USUAL) | {
    "vocab_size": 131072,
    "hybrid_override_pattern": "MEMEM*EMEMEM*EMEMEM*EMEMEM*EMEMEM*EMEMEMEM*EMEMEMEME",
    "hidden_size": 2688,
    "intermediate_size": 1856,
    "moe_intermediate_size": 1856,
    "moe_shared_expert_intermediate_size": 3712,
    "num_experts_per_tok": 6,
    "num_attention_heads": 32,
    "num_key_value_heads": 2,
    "head_dim": 128,
    "mamba_num_heads": 64,
    "mamba_head_dim": 64,
    "ssm_state_size": 128,
    "n_groups": 8,
    "conv_kernel": 4,
    "layer_norm_epsilon": 1e-5,
    "use_conv_bias": True,
    **dict.fromkeys(("attention_bias", "mamba_proj_bias", "mlp_bias", "use_bias"), False),
}
_SMOLLM = {
    "vocab_size": 49152,
    "num_hidden_layers": 24,
    "hidden_size": 2048,
    "intermediate_size": 8192,
    "num_attention_heads": 32,
    "rms_norm_eps": 1e-5,
}
# The bits of the layers that have more than 4, much as in a GGUF's Q4_K_M.
_MIX = dict.fromkeys(("down_proj", "v_proj", "lm_head"), 6)
_MIX |= dict.fromkeys(("in_proj_qkv", "out_proj", "o_proj"), 5)


class Shape(NamedTuple):
    model_type: str
    config: dict[str, Any]
    block: dict[str, Any] | None = None
    bits: dict[str, int] | None = None
    contexts: tuple[str, ...] = "short", "32k"


# These are forecast, with each drafter.
MODELS = {
    "27B": Shape(
        "qwen3_5", {"text_config": _QWEN_27B}, _DFLASH_2, None, ("short", "32k", "32k-8bit")
    ),
    "27B mixed": Shape("qwen3_5", {"text_config": _QWEN_27B}, _DFLASH_2, _MIX, ("short",)),
    "35B-A3B": Shape("qwen3_5_moe", {"text_config": _QWEN_35B}, _DFLASH_2_35B),
    "Gemma 4 31B": Shape("gemma4_text", _GEMMA_31B, _DFLASH_GEMMA),
}
# Of the others, only a pass is priced.
SHAPES = MODELS | {
    "Qwen3-Next 80B": Shape("qwen3_next", _QWEN_NEXT),
    "Gemma 4 26B-A4B": Shape("gemma4_text", _GEMMA_26B),
    "GLM-4.5-Air": Shape("glm4_moe", _GLM_AIR),
    "GLM-4.7-Flash": Shape("glm4_moe_lite", {}),
    "Nemotron 3.5 30B": Shape("nemotron_h", _NEMOTRON),
    "SmolLM2 1.7B": Shape("llama", _SMOLLM),
}
