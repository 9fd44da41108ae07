"""The config.json and the generation_config.json that a GGUF's metadata stands for."""

from typing import Any

import mlx.core as mx
import numpy as np

from ...errors import MTPError
from ..config import Config
from .file import ASSISTANT, Gguf
from .quants import KINDS
from .tokenizer import end_tokens

FULL, SLIDING, LINEAR = "full_attention", "sliding_attention", "linear_attention"
UNROTATED = 1e29  # Gemma's `rope_freqs` divides the frequency of a pair that stays still by 1e30

_YARN = {
    "original_max_position_embeddings": "original_context_length",
    "attention_factor": "yarn_attn_factor",
    "beta_fast": "yarn_beta_fast",
    "beta_slow": "yarn_beta_slow",
    "truncate": "yarn_truncate",
}
_SAMPLING = {
    "temperature": "temp",
    "top_k": "top_k",
    "top_p": "top_p",
    "min_p": "min_p",
    "repetition_penalty": "penalty_repeat",
}


def config_of(file: Gguf) -> Config:
    """As transformers would save it."""
    require_supported(file)
    try:
        config = _ARCHITECTURES[file.architecture](file)
        return config | {"dtype": _dtype(file), "eos_token_id": end_tokens(file)}
    except MTPError:
        raise
    except (LookupError, TypeError, ValueError, ZeroDivisionError) as error:
        raise MTPError(
            f"{file} does not describe a whole {file.architecture} model ({error!r}); "
            "download or convert it again"
        ) from None


def generation_config_of(file: Gguf) -> Config:
    found = {ours: file.metadata.get(f"general.sampling.{key}") for ours, key in _SAMPLING.items()}
    return {key: _short(value) for key, value in found.items() if value is not None}


def dtype_of(config: Config) -> mx.Dtype:
    if config["dtype"] not in ("float16", "bfloat16", "float32"):
        raise MTPError(f"dtype is {config['dtype']!r}; use float16, bfloat16 or float32")
    return getattr(mx, config["dtype"])


def num_layers(file: Gguf) -> int:
    """Qwen's head is counted among the blocks, and an assistant's blocks all count as a head's."""
    own = 0 if file.architecture == ASSISTANT else file.get("nextn_predict_layers", 0)
    return file["block_count"] - own


def require_supported(file: Gguf) -> None:
    kind = file.metadata.get("general.type", "model")
    if file.architecture == "clip" or kind == "mmproj":
        raise MTPError(f"{file} is a vision or audio projector; name the model's own GGUF")
    if kind != "model":
        raise MTPError(f"{file} is a GGUF of the type {kind!r}; name a model's GGUF")
    if file.architecture not in _ARCHITECTURES:
        raise MTPError(
            f"{file} has the architecture {file.architecture!r}, and GGUFs are read only for "
            "llama, qwen35, qwen35moe and gemma4; name the model's MLX conversion"
        )
    if unknown := sorted({tensor.kind for tensor in file.tensors.values()} - KINDS):
        raise MTPError(f"{file} has {unknown[0]} tensors, which are not read; choose another type")
    # These change the arithmetic, though every tensor keeps its name and shape.
    rotated = next((key for key in file.metadata if ".hadamard." in key), None)
    if key := rotated or (file.get("attention.causal") is False and "attention.causal"):
        raise _unsupported(file, key)


def _unsupported(file: Gguf, what: str) -> MTPError:
    return MTPError(f"{file} needs {what}, which is not supported; name the model's MLX conversion")


def _dtype(file: Gguf) -> str:
    """GGUF's scales are float16, so only that keeps them exact. Gemma's activations overflow it."""
    if file.kind == "F32":
        return "float32"
    return "bfloat16" if file.kind == "BF16" or "gemma" in file.architecture else "float16"


def _short(value: Any) -> Any:
    """The decimal that a float32 was written from: 1e-05, not 9.99999974e-06."""
    return float(str(np.float32(value))) if isinstance(value, float) else value


def _first(value: Any, layer: int = 0) -> Any:
    """Some keys hold one value for all layers, or one for each."""
    return value[layer] if isinstance(value, list) else value


def _common(file: Gguf) -> Config:
    width, heads = file["embedding_length"], _first(file["attention.head_count"])
    if num_layers(file) > 10_000:
        raise ValueError("it has too many blocks")
    return {
        "hidden_size": width,
        "vocab_size": file.tensors["token_embd.weight"].shape[0],
        "num_hidden_layers": num_layers(file),
        "intermediate_size": _first(file.get("feed_forward_length", 0)),
        "num_attention_heads": heads,
        "num_key_value_heads": _first(file.get("attention.head_count_kv", heads)),
        "head_dim": file.get("attention.key_length", width // heads),
        "max_position_embeddings": file["context_length"],
        "rms_norm_eps": _short(file["attention.layer_norm_rms_epsilon"]),
        "tie_word_embeddings": "output.weight" not in file.tensors,
    }


def _rope(file: Gguf) -> Config:
    rope = {"rope_type": "default", "rope_theta": _short(file.get("rope.freq_base", 10_000.0))}
    kind, factor = file.get("rope.scaling.type", "linear"), file.get("rope.scaling.factor")
    if kind not in ("none", "linear", "yarn"):
        raise _unsupported(file, f"{kind} RoPE scaling")
    if kind == "none" or not (factor := factor or file.get("rope.scale_linear")):
        return rope
    found = {ours: file.get(f"rope.scaling.{key}") for ours, key in _YARN.items() if kind == "yarn"}
    given = {key: _short(value) for key, value in found.items() if value is not None}
    return rope | given | {"rope_type": kind, "factor": _short(factor)}


def _rope_factors(file: Gguf) -> np.ndarray | None:
    tensor = file.tensors.get("rope_freqs.weight")
    # The tables of a GGUF on the Hub come without its tensors.
    return tensor.rows(0, 1).view(np.float32)[0] if tensor and tensor.file.exists() else None


def _llama(file: Gguf) -> Config:
    config, rope = _common(file), _rope(file)
    if file.get("expert_count"):
        raise _unsupported(file, "a mixture of experts in a Llama")
    if file.get("rope.dimension_count", config["head_dim"]) != config["head_dim"]:
        raise _unsupported(file, "RoPE on a part of each head")
    if (factors := _rope_factors(file)) is not None and factors.max() > 1:
        rope |= _llama3_scaling(file, factors, rope["rope_theta"])
    return config | {
        "model_type": "llama",
        "rope_parameters": rope,
        "attention_bias": "blk.0.attn_output.bias" in file.tensors,
        "mlp_bias": "blk.0.ffn_down.bias" in file.tensors,
    }


def _llama3_scaling(file: Gguf, factors: np.ndarray, base: float) -> Config:
    """The file has only each frequency's divisor. Their reciprocals lie on a clipped line."""
    factor, context, low, high = float(factors.max()), 8192, 1.0, 4.0
    turns = context / (2 * np.pi * base ** (np.arange(len(factors)) / len(factors)))
    kept = (factor / factors - 1) / (factor - 1)
    between = (factors > 1) & (factors < factor)
    if len(set(kept[between])) > 1:  # or they give no line
        span, low = (round(float(n), 4) for n in np.polyfit(kept[between], turns[between], 1))
        high = low + span
    if not np.allclose(kept, ((turns - low) / (high - low)).clip(0, 1), atol=1e-3):
        raise _unsupported(file, "RoPE factors other than Llama 3's")
    return {
        "rope_type": "llama3",
        "factor": factor,
        "low_freq_factor": low,
        "high_freq_factor": high,
        "original_max_position_embeddings": context,
    }


def _qwen(file: Gguf) -> Config:
    text, layers = _common(file), range(num_layers(file))
    interval, heads = file.get("full_attention_interval", 4), file["ssm.time_step_rank"]
    recurrent = file.get("attention.recurrent_layers") or [(n + 1) % interval for n in layers]
    part = file["rope.dimension_count"] / text["head_dim"]
    text |= {
        "layer_types": [LINEAR if recurrent[n] else FULL for n in layers],
        "linear_conv_kernel_dim": file["ssm.conv_kernel"],
        "linear_key_head_dim": file["ssm.state_size"],
        "linear_num_key_heads": file["ssm.group_count"],
        "linear_value_head_dim": file["ssm.inner_size"] // heads,
        "linear_num_value_heads": heads,
        "rope_parameters": _rope(file) | {"partial_rotary_factor": part},
        "mtp_num_hidden_layers": 1,  # every model of the family has one, even if this file does not
    }
    kind = "qwen3_5"
    if file.architecture == "qwen35moe":
        kind = "qwen3_5_moe"
        text |= {
            "num_experts": file["expert_count"],
            "num_experts_per_tok": file["expert_used_count"],
            "moe_intermediate_size": file["expert_feed_forward_length"],
            "shared_expert_intermediate_size": file["expert_shared_feed_forward_length"],
        }
    return {"model_type": kind, "text_config": text | {"model_type": f"{kind}_text"}}


def _gemma(file: Gguf) -> Config:
    text, slides = _common(file), file["attention.sliding_window_pattern"]
    full, size = slides.index(False), file["attention.key_length"]
    heads, factors = file["attention.head_count_kv"], _rope_factors(file)
    assistant, per_layer = (
        file.architecture == ASSISTANT,
        file.tensors.get("per_layer_token_embd.weight"),
    )
    own_values = any(f"blk.{full}.attn_{part}.weight" in file.tensors for part in ("v", "qkv"))
    rotated = 0.25 if factors is None else float((factors < UNROTATED).mean())
    text |= {
        "model_type": "gemma4_text",
        "layer_types": [SLIDING if slide else FULL for slide in slides],
        "sliding_window": file["attention.sliding_window"],
        "head_dim": file["attention.key_length_swa"],
        "global_head_dim": size,
        "num_global_key_value_heads": _first(heads, full),
        "attention_k_eq_v": not own_values,
        "num_kv_shared_layers": len(slides)
        if assistant
        else file.get("attention.shared_kv_layers", 0),
        "use_double_wide_mlp": _first(file["feed_forward_length"], -1) > text["intermediate_size"],
        "hidden_size_per_layer_input": file.get("embedding_length_per_layer_input", 0),
        "vocab_size_per_layer_input": per_layer.shape[0] if per_layer else 0,
        "final_logit_softcapping": file.get("final_logit_softcapping"),
        "enable_moe_block": "blk.0.ffn_gate_inp.weight" in file.tensors,
        "num_experts": file.get("expert_count"),
        "top_k_experts": file.get("expert_used_count"),
        "moe_intermediate_size": file.get("expert_feed_forward_length"),
        "rope_parameters": {
            SLIDING: {
                "rope_type": "default",
                "rope_theta": file.get("rope.freq_base_swa", 10_000.0),
            },
            FULL: {
                "rope_type": "proportional",
                "rope_theta": file["rope.freq_base"],
                "partial_rotary_factor": rotated,
            },
        },
    }
    if assistant:
        width = file["embedding_length_out"]
        return {
            "model_type": "gemma4_assistant",
            "backbone_hidden_size": width,
            "text_config": text,
        }
    return {"model_type": "gemma4", "text_config": text}


_ARCHITECTURES = {
    "llama": _llama,
    "qwen35": _qwen,
    "qwen35moe": _qwen,
    "gemma4": _gemma,
    ASSISTANT: _gemma,
}
