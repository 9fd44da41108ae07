"""What a config.json says about a model and its head. Anyone may have written it."""

from typing import Any

Config = dict[str, Any]

FULL, SLIDING, LINEAR = "full_attention", "sliding_attention", "linear_attention"


def section(config: Config, key: str) -> Config:
    value = config.get(key)
    return value if isinstance(value, dict) else {}


def text_config(config: Config) -> Config:
    return config | section(config, "text_config")


def is_assistant(config: Config) -> bool:
    return str(config.get("model_type")).endswith("_assistant")


def is_head_only(config: Config) -> bool:
    """A Gemma assistant, or a drafter as mlx-vlm writes one."""
    kind = str(config.get("model_type"))
    return is_assistant(config) or kind.endswith("_mtp") or kind == "deepseek_v4_dspark"


def takes_assistant(config: Config) -> bool:
    return str(config.get("model_type")).startswith("gemma4")


def declares_head(config: Config) -> bool:
    text = text_config(config)
    layers = text.get("mtp_num_hidden_layers") or text.get("num_nextn_predict_layers")
    # Qwen3-Next's config does not say, and Ternary Bonsai drafts with its base's head.
    return bool(layers) or config.get("model_type") in ("qwen3_next", "prism_hadamard_qwen35")


def target_sizes(config: Config) -> dict[str, int]:
    """The sizes of the model that `config` describes, or that its head was made for."""
    text = text_config(config)
    width = text.get("backbone_hidden_size" if is_assistant(config) else "hidden_size")
    sizes = {"hidden_size": width, "vocab_size": text.get("vocab_size")}
    return {key: size for key, size in sizes.items() if isinstance(size, int)}


def context_size(config: Config) -> int | None:
    """How many tokens the model can hold, if its config says."""
    text = config.get("text_config") or config
    size = config.get("max_position_embeddings") or text.get("max_position_embeddings")
    scaling = text.get("rope_scaling") or text.get("rope_parameters") or {}
    if size and scaling.get("factor") and scaling.get("rope_type") != "llama3":
        stretched = scaling["factor"] * scaling.get("original_max_position_embeddings", size)
        return max(size, int(stretched))
    return size
