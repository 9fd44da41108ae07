"""Reads the parts of a GGUF's metadata that architectures share, as keys of a config.json."""

from collections.abc import Mapping
from typing import Any

import numpy as np

from ...errors import MTPError
from ..config import Config
from .file import ASSISTANT, Gguf

# For each key of config.json: the GGUF's key, with llama.cpp's default if it may be left out.
Keys = Mapping[str, str | tuple[str, Any]]

MAX_LAYERS = 10_000
UNROTATED = 1e29  # Gemma's `rope_freqs` divides the frequency of a pair that stays still by 1e30

# These change the arithmetic, though no tensor's name or shape. Each has its harmless value.
_UNREAD = {
    "pooling_type": 0,
    "attention.temperature_scale": 0,
    "attention.value_scale": 1,
    "attention.rope_pattern": None,
    "rope.scaling.attn_factor": 1,
    "rope.scaling.yarn_ext_factor": 1,
}
_YARN: Keys = {
    "attention_factor": ("rope.scaling.yarn_attn_factor", None),
    "beta_fast": ("rope.scaling.yarn_beta_fast", None),
    "beta_slow": ("rope.scaling.yarn_beta_slow", None),
    "truncate": ("rope.scaling.yarn_truncate", None),
}
_SAMPLING = {
    "temperature": "temp",
    "top_k": "top_k",
    "top_p": "top_p",
    "min_p": "min_p",
    "repetition_penalty": "penalty_repeat",
}


def unsupported(file: Gguf, what: str) -> MTPError:
    return MTPError(f"{file} needs {what}, which is not supported; name the model's MLX conversion")


def read_keys(file: Gguf, keys: Keys) -> Config:
    config = {}
    for ours, key in keys.items():
        value = file[key] if isinstance(key, str) else file.get(*key)
        if isinstance(value, list):  # a value for each layer, and 0 where a layer has no use for it
            if len(set(value) - {0}) > 1:
                raise unsupported(file, f"a different {ours} in each layer")
            value = max(value)
        if value is not None:
            config[ours] = _short(value)
    return config


def generation_config(file: Gguf) -> Config:
    found = {ours: file.metadata.get(f"general.sampling.{key}") for ours, key in _SAMPLING.items()}
    return {key: _short(value) for key, value in found.items() if value is not None}


def common_config(file: Gguf) -> Config:
    """Where a size differs between layers, this has the first layer's that is not 0."""

    def first(value: Any) -> int:
        return next(filter(None, value), 0) if isinstance(value, list) else value

    unread = [key for key, harmless in _UNREAD.items() if file.get(key, harmless) != harmless]
    unread += [key for key in file.metadata if ".hadamard." in key]
    unread += ["attention.causal"] * (file.role == "model" and not file.get("attention.causal", 1))
    if unread:
        raise unsupported(file, unread[0])
    # A head is counted among its model's blocks, and an assistant's blocks all count as a head's.
    head = 0 if file.architecture == ASSISTANT else file.get("nextn_predict_layers", 0)
    if (layers := file["block_count"] - head) > MAX_LAYERS:
        raise ValueError("it has too many blocks")
    width, heads = file["embedding_length"], first(file["attention.head_count"])
    embedding = file.tensors.get("token_embd.weight")
    eps = file.get("attention.layer_norm_epsilon")
    return {
        "hidden_size": width,
        "vocab_size": embedding.shape[0] if embedding else len(file.tokenizer["tokens"]),
        "num_hidden_layers": layers,
        "intermediate_size": first(file.get("feed_forward_length", 0)),
        "num_attention_heads": heads,
        "num_key_value_heads": first(file.get("attention.head_count_kv", heads)),
        "head_dim": file.get("attention.key_length", width // heads),
        "max_position_embeddings": file["context_length"],
        "rms_norm_eps": _short(
            file.get("attention.layer_norm_rms_epsilon", eps)
            or file["attention.layer_norm_rms_epsilon"]
        ),
        "tie_word_embeddings": "output.weight" not in file.tensors,
        "rope_parameters": _rope(file),
    }


def _short(value: Any) -> Any:
    """The decimal that a float32 was written from: 1e-05, not 9.99999974e-06."""
    return float(str(np.float32(value))) if isinstance(value, float) else value


def _rope(file: Gguf) -> Config:
    rope = {"rope_type": "default", "rope_theta": _short(file.get("rope.freq_base", 10_000.0))}
    kind = file.get("rope.scaling.type", "linear")
    factor = file.get("rope.scaling.factor") or file.get("rope.scale_linear")
    if kind not in ("none", "linear", "yarn"):
        raise unsupported(file, f"{kind} RoPE scaling")
    if kind == "none" or not factor:
        return rope
    if kind == "yarn":
        original = file.get("rope.scaling.original_context_length", file["context_length"])
        rope |= read_keys(file, _YARN) | {"original_max_position_embeddings": original}
    return rope | {"rope_type": kind, "factor": _short(factor)}


def _rope_factors(file: Gguf) -> np.ndarray | None:
    """Each frequency's divisor. The tables of a GGUF on the Hub come without its tensors."""
    tensor = file.tensors.get("rope_freqs.weight")
    return tensor.rows(0, 1).view(np.float32)[0] if tensor and tensor.file.exists() else None


def proportional_rope(file: Gguf) -> Config:
    """Gemma 4's full-attention layers turn only the first of their pairs."""
    factors = _rope_factors(file)
    return {
        "rope_type": "proportional",
        "rope_theta": file["rope.freq_base"],
        "partial_rotary_factor": 0.25 if factors is None else float((factors < UNROTATED).mean()),
    }


def llama3_rope(file: Gguf, base: float) -> Config:
    """The file has only each frequency's divisor. Their reciprocals lie on a clipped line."""
    if (factors := _rope_factors(file)) is None or (factors == 1).all():
        return {}
    factor, context, low, high = float(factors.max()), 8192, 1.0, 4.0
    turns = context / (2 * np.pi * base ** (np.arange(len(factors)) / len(factors)))
    kept = (factor / factors - 1) / (factor - 1 or 1)
    between = (factors > 1) & (factors < factor)
    if len(set(kept[between])) > 1:  # or they give no line
        span, low = (round(float(n), 4) for n in np.polyfit(kept[between], turns[between], 1))
        high = low + span
    if not np.allclose(kept, ((turns - low) / (high - low)).clip(0, 1), atol=1e-3):
        raise unsupported(file, "RoPE factors other than Llama 3's")
    return {
        "rope_type": "llama3",
        "factor": factor,
        "low_freq_factor": low,
        "high_freq_factor": high,
        "original_max_position_embeddings": context,
    }
