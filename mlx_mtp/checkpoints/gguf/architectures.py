"""The architectures that are read, and the config.json that a GGUF of each stands for.

The table is at the end. Above it are the values that its rows cannot give by a key alone.
"""

from collections.abc import Callable
from dataclasses import dataclass, field, replace

from ...errors import MTPError
from ..config import FULL, LINEAR, SLIDING, Config
from . import edits, names
from .config import Keys, common_config, llama3_rope, proportional_rope, read_keys, unsupported
from .file import ASSISTANT, Gguf
from .names import Names
from .quants import KINDS
from .tokenizer import end_tokens

SIGMOID = 2  # as `expert_gating_func`


@dataclass(frozen=True)
class Architecture:
    model_type: str
    layer: Names
    keys: Keys = field(default_factory=dict)
    # Given the file and the config so far, the rest of the config.
    derived: Callable[[Gguf, Config], Config] = lambda file, config: {}
    undo: Callable[[Config, int], edits.Edits] = lambda config, layer: {}
    head: Names | None = None
    top: Names = field(default_factory=lambda: names.TOP)
    layers: str = "model.layers"
    text_type: str | None = None  # if mlx-lm has the language model inside another
    # GGUF's scales are float16, so only that keeps them exact. Some activations overflow it.
    dtype: str = "float16"


def architecture_of(file: Gguf) -> Architecture:
    kind = file.metadata.get("general.type", "model")
    if file.architecture == "clip" or kind == "mmproj":
        raise MTPError(f"{file} is a vision or audio projector; name the model's own GGUF")
    if kind != "model":
        raise MTPError(f"{file} is a GGUF of the type {kind!r}; name a model's GGUF")
    if not file.tensors:
        raise MTPError(f"{file} holds no tensors; name a model's GGUF")
    if file.architecture not in ARCHITECTURES:
        raise MTPError(
            f"{file} has the architecture {file.architecture!r}, and GGUFs are read only for "
            f"{', '.join(ARCHITECTURES)}; name the model's MLX conversion"
        )
    if unknown := sorted({tensor.kind for tensor in file.tensors.values()} - KINDS):
        raise MTPError(f"{file} has {unknown[0]} tensors, which are not read; choose another type")
    architecture = ARCHITECTURES[file.architecture]
    if architecture.derived is _drafter and _is_gemma_drafter(file):
        return replace(architecture, layer=names.GEMMA4)
    return architecture


def config_of(file: Gguf) -> Config:
    """As transformers would save it."""
    architecture = architecture_of(file)
    try:
        config = common_config(file) | read_keys(file, architecture.keys)
        config |= {"model_type": architecture.model_type} | architecture.derived(file, config)
    except MTPError:
        raise
    except (LookupError, TypeError, ValueError, ZeroDivisionError) as error:
        raise MTPError(
            f"{file} does not describe a whole {file.architecture} model ({error!r}); "
            "download or convert it again"
        ) from None
    if architecture.text_type:
        outer = {
            key: config[key] for key in ("model_type", "backbone_hidden_size") if key in config
        }
        config = outer | {"text_config": config | {"model_type": architecture.text_type}}
    dtype = {"F32": "float32", "BF16": "bfloat16"}.get(file.kind, architecture.dtype)
    return config | {"dtype": dtype, "eos_token_id": end_tokens(file)}


def takes_head(file: Gguf) -> bool:
    own = ARCHITECTURES.get(file.architecture)
    return bool(own and own.head) or f"{file.architecture}-assistant" in ARCHITECTURES


def _whole_rope(file: Gguf, config: Config) -> Config:
    if file.get("rope.dimension_count", config["head_dim"]) != config["head_dim"]:
        raise unsupported(file, "RoPE on a part of each head")
    return {"attention_bias": file.has("attn_output.bias")}


def _partial_rope(file: Gguf, config: Config) -> Config:
    part = file.get("rope.dimension_count", config["head_dim"]) / config["head_dim"]
    return {"rope_parameters": config["rope_parameters"] | {"partial_rotary_factor": part}}


def _layer_types(file: Gguf, config: Config, period: int) -> list[str]:
    """The file may mark each sliding layer, or say how often a full one comes."""
    slides = file.get("attention.sliding_window_pattern", period)
    if not isinstance(slides, list):
        slides = [(n + 1) % slides for n in range(config["num_hidden_layers"])]
    return [SLIDING if slide and config.get("sliding_window") else FULL for slide in slides]


def _llama(file: Gguf, config: Config) -> Config:
    if file.get("expert_count"):
        raise unsupported(file, "a mixture of experts in a Llama")
    rope = config["rope_parameters"]
    return _whole_rope(file, config) | {
        "rope_parameters": rope | llama3_rope(file, rope["rope_theta"]),
        "mlp_bias": file.has("ffn_down.bias"),
    }


def _qwen3_moe(file: Gguf, config: Config) -> Config:
    every_layer = {"decoder_sparse_step": 1, "mlp_only_layers": [], "norm_topk_prob": True}
    return _whole_rope(file, config) | every_layer


def _qwen_hybrid(file: Gguf, config: Config) -> Config:
    interval, layers = file.get("full_attention_interval", 4), range(config["num_hidden_layers"])
    recurrent = file.get("attention.recurrent_layers") or [(n + 1) % interval for n in layers]
    return _partial_rope(file, config) | {
        "layer_types": [LINEAR if recurrent[n] else FULL for n in layers],
        "linear_value_head_dim": file["ssm.inner_size"] // config["linear_num_value_heads"],
        "mtp_num_hidden_layers": 1,  # every model of the family has one, even if this file does not
    }


def _routing(file: Gguf, gating: int = SIGMOID) -> Config:
    """The router that DeepSeek-V3, GLM and Nemotron share."""
    if (file.get("expert_gating_func") or gating) != SIGMOID:
        raise unsupported(file, "a router with a softmax, as in DeepSeek-V2")
    groups = file.get("expert_group_count") or 1
    return {
        "n_group": groups,
        "topk_group": file.get("expert_group_used_count") or groups,
        **read_keys(file, {"routed_scaling_factor": ("expert_weights_scale", 1.0)}),
        "norm_topk_prob": file.get("expert_weights_norm", False),
    }


def _glm(file: Gguf, config: Config) -> Config:
    return {
        **_partial_rope(file, config),
        **_routing(file),
        "use_qk_norm": file.has("attn_q_norm.weight"),
        "attention_bias": file.has("attn_q.bias", "attn_qkv.bias"),
    }


def _deepseek(file: Gguf, config: Config) -> Config:
    rope, turned = config["rope_parameters"], file["rope.dimension_count"]
    if rope["rope_type"] == "yarn":
        scale = round(10 * file["rope.scaling.yarn_log_multiplier"], 6)
        rope = rope | {"mscale": scale, "mscale_all_dim": scale}
    # llama.cpp knows GLM-4.7-Flash by these sizes, since its first files name no router.
    flash = config["vocab_size"] == 154_880 and config["num_hidden_layers"] in (47, 48)
    return _routing(file, SIGMOID if flash else 1) | {
        # The two differ only in that DeepSeek's latent norms always have this epsilon.
        "model_type": "deepseek_v3" if config["rms_norm_eps"] == 1e-6 else "glm4_moe_lite",
        "rope_parameters": rope,
        "q_lora_rank": file.get("attention.q_lora_rank") or None,
        "num_key_value_heads": config["num_attention_heads"],
        "head_dim": turned,
        "qk_rope_head_dim": turned,
        "qk_nope_head_dim": file.get("attention.key_length_mla", config["head_dim"]) - turned,
        "v_head_dim": file.get("attention.value_length_mla") or file["attention.value_length"],
    }


def _nemotron(file: Gguf, config: Config) -> Config:
    heads, widths = file["attention.head_count_kv"], file["feed_forward_length"]
    mlp = "moe" if "n_routed_experts" in config else "mlp"
    layers = range(config["num_hidden_layers"])
    return _routing(file) | {
        "layers_block_type": [
            mlp if widths[n] else "attention" if heads[n] else "mamba" for n in layers
        ],
        "layer_norm_epsilon": config["rms_norm_eps"],
        "mamba_head_dim": file["ssm.inner_size"] // config["mamba_num_heads"],
        "attention_bias": file.has("attn_output.bias"),
        "mlp_bias": file.has("ffn_down.bias"),
        "use_conv_bias": file.has("ssm_conv1d.bias"),
        "mamba_proj_bias": False,
        "use_bias": False,
    }


def _gpt_oss(file: Gguf, config: Config) -> Config:
    rope = config["rope_parameters"]
    if file.get("rope.freq_base_swa", rope["rope_theta"]) != rope["rope_theta"]:
        raise unsupported(file, "another RoPE in its sliding layers")
    return _whole_rope(file, config) | {"layer_types": _layer_types(file, config, 2)}


def _gemma_ropes(file: Gguf, full: Config) -> Config:
    sliding = {"rope_type": "default", "rope_theta": file.get("rope.freq_base_swa", 10_000.0)}
    return {"rope_parameters": {SLIDING: sliding, FULL: full}}


def _gemma3(file: Gguf, config: Config) -> Config:
    # The file does not say that the 27B scales its queries otherwise. llama.cpp counts its layers.
    share = config["hidden_size"] // config["num_attention_heads"]
    return {
        **_whole_rope(file, config),
        **_gemma_ropes(file, config["rope_parameters"]),
        "layer_types": _layer_types(file, config, 6),
        "query_pre_attn_scalar": share if config["num_hidden_layers"] == 62 else config["head_dim"],
    }


def _gemma4(file: Gguf, config: Config) -> Config:
    types = _layer_types(file, config, 6)
    full = types.index(FULL)
    heads, widths = file["attention.head_count_kv"], file["feed_forward_length"]
    per_layer = file.tensors.get("per_layer_token_embd.weight")
    shared = file.get("attention.shared_kv_layers", 0)
    return _gemma_ropes(file, proportional_rope(file)) | {
        "layer_types": types,
        "num_global_key_value_heads": heads[full] if isinstance(heads, list) else heads,
        "attention_k_eq_v": not file.has(
            f"blk.{full}.attn_v.weight", f"blk.{full}.attn_qkv.weight"
        ),
        "num_kv_shared_layers": len(types) if file.architecture == ASSISTANT else shared,
        "use_double_wide_mlp": isinstance(widths, list) and widths[-1] > widths[0],
        "vocab_size_per_layer_input": per_layer.shape[0] if per_layer else 0,
        "final_logit_softcapping": file.get("final_logit_softcapping"),
        "enable_moe_block": file.has("ffn_gate_inp.weight"),
    }


def _is_gemma_drafter(file: Gguf) -> bool:
    return file.has("post_ffw_norm.weight")


def _drafter(file: Gguf, config: Config) -> Config:
    """In the keys of the publishers, which `read_block_config` reads."""
    markov, outputs = file.tensors.get("markov_w1.weight"), file.tensors.get("d2t")
    kind = "DFlash2DraftModel" if file.has("selector_hidden.weight") else "DFlashDraftModel"
    own = {
        "architectures": ["Qwen3DSparkModel" if markov else kind],
        "mask_token_id": file.tokenizer["mask_token_id"],
        "target_layer_ids": [layer - 1 for layer in file["target_layers"]],
        "layer_types": _layer_types(file, config, 1),
        "markov_rank": markov.shape[-1] if markov else 0,
        "draft_vocab_size": outputs.shape[0] if outputs else None,
        "attention_bias": file.has("attn_q.bias"),
        "scales_as_target": "input_embedding_scale" not in config,  # which includes the target's
    }
    if not _is_gemma_drafter(file):
        return own
    return own | {
        "architectures": ["Gemma4DSparkModel"],
        "global_head_dim": config["head_dim"],
        "num_global_key_value_heads": config["num_key_value_heads"],
        **({"rope_parameters": proportional_rope(file)} if file.has("rope_freqs.weight") else {}),
    }


def _eagle(file: Gguf, config: Config) -> Config:
    outputs = file.tensors.get("d2t")
    return _llama(file, config) | {
        "architectures": ["LlamaForCausalLMEagle3"],
        "eagle_aux_hidden_state_layer_ids": file["target_layers"],
        "draft_vocab_size": outputs.shape[0] if outputs else None,
    }


_WINDOW: Keys = {"sliding_window": "attention.sliding_window"}
_EXPERTS: Keys = {
    "num_experts_per_tok": "expert_used_count",
    "moe_intermediate_size": "expert_feed_forward_length",
}
_QWEN_EXPERTS: Keys = {**_EXPERTS, "num_experts": "expert_count"}
_ROUTED_EXPERTS: Keys = {
    **_EXPERTS,
    "n_routed_experts": "expert_count",
    "n_shared_experts": "expert_shared_count",
}
_NEXT_TOKEN: Keys = {
    **_ROUTED_EXPERTS,
    "first_k_dense_replace": ("leading_dense_block_count", 0),
    "num_nextn_predict_layers": ("nextn_predict_layers", 1),
}
_GATED_DELTA: Keys = {
    "linear_conv_kernel_dim": "ssm.conv_kernel",
    "linear_key_head_dim": "ssm.state_size",
    "linear_num_key_heads": "ssm.group_count",
    "linear_num_value_heads": "ssm.time_step_rank",
}
_GATED_DELTA_MOE: Keys = {
    **_GATED_DELTA,
    **_QWEN_EXPERTS,
    "shared_expert_intermediate_size": "expert_shared_feed_forward_length",
}
_MAMBA: Keys = {
    "conv_kernel": "ssm.conv_kernel",
    "ssm_state_size": "ssm.state_size",
    "n_groups": "ssm.group_count",
    "mamba_num_heads": "ssm.time_step_rank",
}
_MAMBA_MOE: Keys = {
    **_MAMBA,
    **_ROUTED_EXPERTS,
    "moe_shared_expert_intermediate_size": "expert_shared_feed_forward_length",
    "moe_latent_size": ("moe_latent_size", None),
    "num_nextn_predict_layers": ("nextn_predict_layers", 0),
}
_GPT_OSS: Keys = {
    **_WINDOW,
    "num_local_experts": "expert_count",
    "num_experts_per_tok": "expert_used_count",
    "intermediate_size": "expert_feed_forward_length",
}
_GEMMA3: Keys = {
    "sliding_window": ("attention.sliding_window", None),
    "final_logit_softcapping": ("final_logit_softcapping", None),
}
_GEMMA4: Keys = {
    **_WINDOW,
    "head_dim": "attention.key_length_swa",
    "global_head_dim": "attention.key_length",
    "hidden_size_per_layer_input": ("embedding_length_per_layer_input", 0),
    "num_experts": ("expert_count", None),
    "top_k_experts": ("expert_used_count", None),
    "moe_intermediate_size": ("expert_feed_forward_length", None),
}
_DRAFTER: Keys = {
    **_GEMMA3,
    **{key: (key, None) for key in ("conv_kernel_size", "conv_group_size", "sample_from_anchor")},
    **{key: (key, None) for key in ("selector_rank", "selector_top_k")},
    "block_size": ("block_size", 16),
    "is_causal": ("attention.causal", None),
    "hidden_act": ("hidden_activation", None),
    "input_embedding_scale": ("embedding_scale", None),
    "output_multiplier": ("logit_scale", None),
}
_EAGLE: Keys = {
    key: (key, None) for key in ("target_hidden_size", "norm_before_residual", "norm_before_fc")
}

# fmt: off
_QWEN3_5 = Architecture(
    "qwen3_5", names.QWEN_HYBRID, _GATED_DELTA, _qwen_hybrid, edits.qwen3_5, names.QWEN_HEAD,
    names.under("language_model.", names.TOP), "language_model.model.layers", "qwen3_5_text")
_QWEN3_5_MOE = replace(
    _QWEN3_5, model_type="qwen3_5_moe", text_type="qwen3_5_moe_text", keys=_GATED_DELTA_MOE)
_NEMOTRON = Architecture(
    "nemotron_h", names.NEMOTRON, _MAMBA, _nemotron, edits.nemotron,
    top=names.NEMOTRON_TOP, layers="backbone.layers", dtype="bfloat16")

ARCHITECTURES = {
    "llama": Architecture("llama", names.LLAMA, {}, _llama, edits.llama, top=names.LLAMA_TOP),
    "qwen2": Architecture("qwen2", names.LLAMA, {}, _whole_rope),
    "qwen3": Architecture("qwen3", names.LLAMA, {}, _whole_rope),
    "qwen3moe": Architecture("qwen3_moe", names.MOE, _QWEN_EXPERTS, _qwen3_moe),
    # The file keeps apart the projections that mlx-lm's Qwen3-Next fuses, and may give them
    # different types. Qwen3.5's MoE is the same model with them apart.
    "qwen3next": replace(_QWEN3_5_MOE, undo=edits.qwen3_next),
    "qwen35": _QWEN3_5,
    "qwen35moe": _QWEN3_5_MOE,
    "gemma3": Architecture(
        "gemma3_text", names.GEMMA3, _GEMMA3, _gemma3, edits.gemma3, dtype="bfloat16"),
    "gemma4": Architecture(
        "gemma4", names.GEMMA4, _GEMMA4, _gemma4, edits.gemma4,
        top=names.under("language_model.", names.GEMMA4_TOP),
        layers="language_model.model.layers", text_type="gemma4_text", dtype="bfloat16"),
    ASSISTANT: Architecture(
        "gemma4_assistant", names.GEMMA4,
        {**_GEMMA4, "backbone_hidden_size": "embedding_length_out"}, _gemma4, edits.gemma4,
        top=names.ASSISTANT_TOP, text_type="gemma4_text", dtype="bfloat16"),
    "gpt-oss": Architecture("gpt_oss", names.GPT_OSS, _GPT_OSS, _gpt_oss, dtype="bfloat16"),
    "glm4moe": Architecture(
        "glm4_moe", names.GLM, _NEXT_TOKEN, _glm, head=names.NEXT_TOKEN_HEAD, dtype="bfloat16"),
    "deepseek2": Architecture(
        "deepseek_v3", names.DEEPSEEK, {**_NEXT_TOKEN, "kv_lora_rank": "attention.kv_lora_rank"},
        _deepseek, edits.deepseek, names.NEXT_TOKEN_HEAD, dtype="bfloat16"),
    "nemotron_h": _NEMOTRON,
    "nemotron_h_moe": replace(_NEMOTRON, keys=_MAMBA_MOE, head=names.NEMOTRON_HEAD),
    "dflash": Architecture(
        "qwen3", names.DRAFTER, _DRAFTER, _drafter, edits.drafter,
        top=names.DRAFTER_TOP, layers="layers", dtype="bfloat16"),
    "eagle3": Architecture(
        "llama", names.LLAMA | {"attn_norm_2": "hidden_norm"}, _EAGLE, _eagle, edits.eagle,
        top=names.DRAFTER_TOP | {"enc.output_norm": "input_norm"}, layers="layers"),
}
# fmt: on
