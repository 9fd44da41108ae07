"""Writes tiny checkpoints whose heads and widths divide by two, and some whose do not."""

from unittest.mock import patch

import command
import families
import mlx.core as mx
import tiny
import tiny_families
from mlx.utils import tree_flatten
from mlx_lm.utils import _get_classes

_HEADS = {"num_attention_heads": 4, "num_key_value_heads": 2, "head_dim": 32}
_WIDTHS = {"moe_intermediate_size": 128}
_EXPERTS = {"num_experts": 4, "num_local_experts": 4, "num_experts_per_tok": 2, **_WIDTHS}
_ROPE = {"rope_type": "default", "rope_theta": 10_000, "llama_4_scaling_beta": 0.1}
# Families that mlx-lm splits and that have no MTP head here.
_HEADLESS = {
    "qwen2": {},
    "qwen3": {},
    "qwen3_moe": {"decoder_sparse_step": 1, "mlp_only_layers": [], "norm_topk_prob": True},
    "gpt_oss": {"sliding_window": 8},
    "minimax": {"rotary_dim": 16, "shared_intermediate_size": 0},
    "ministral3": {"rope_parameters": _ROPE | {"original_max_position_embeddings": 1024}},
}
# MLX copies a share out of its tensor only if that frees more than 16 kB.
_WIDE = tiny_families.MOE_CONFIGS["glm4_moe_lite"] | {"num_hidden_layers": 8, "v_head_dim": 256}
WITH_MTP = [
    *("llama", "llama 4-bit", "qwen3_5", "qwen3_5 tied", "qwen3_5 4-bit", "qwen3_5_moe"),
    *("glm4_moe", "glm4_moe 4-bit", "glm4_moe_lite", "deepseek_v3", "llama that copies"),
]
SPLITTABLE = [*WITH_MTP, *_HEADLESS]


def write_llama(folder):
    return tiny.write_llama(folder, **_HEADS)


def write(root):
    """The folders, by name."""
    qwen = {"linear_num_key_heads": 2, "linear_key_head_dim": 32}
    with patch.dict(tiny_families.MOE_CONFIGS["glm4_moe"], _HEADS | _WIDTHS):
        glm, _ = tiny_families.write(root / "glm", "glm4_moe")
    folders = {
        "llama": write_llama(root / "llama"),
        "llama that copies": tiny.let_copy(write_llama(root / "copies")),
        "qwen3_5": tiny.write_qwen(root / "qwen", **qwen),
        "qwen3_5 tied": tiny.write_qwen(root / "tied", tied=True, **qwen),
        "glm4_moe": glm,
        "one kv head": tiny.write_llama(root / "one"),
        "odd groups": families.folders("qwen3_5_moe", 4)[0],
    }
    for name in ("llama", "qwen3_5"):
        folders[f"{name} 4-bit"] = tiny.convert(folders[name], root / f"{name}-4", bits=4)
    folders["glm4_moe 4-bit"] = root / "glm-4"
    command.mlx_mtp("convert", "--model", glm, "--mlx-path", root / "glm-4", "-q")
    for name in ("qwen3_5_moe", "glm4_moe_lite", "deepseek_v3", "qwen3_next"):
        folders[name] = families.folders(name)[0]
    folders |= {name: _write_random(root / name, name, _HEADLESS[name]) for name in _HEADLESS}
    folders["wide"] = _write_random(root / "wide", "glm4_moe_lite", _WIDE)
    return {name: str(folder) for name, folder in folders.items()}


def _write_random(folder, name, own):
    config = tiny.SHAPES | _HEADS | _EXPERTS | own
    config |= {"model_type": name, "rope_theta": 10_000, "tie_word_embeddings": False}
    model, args = _get_classes(config)
    mx.random.seed(0)
    tensors = dict(tree_flatten(model(args.from_dict(config)).parameters()))
    tensors["lm_head.weight"][2:] = 0  # so few tokens soon repeat, and none ends the text
    return tiny_families.save(folder, config, tensors)
