"""Models and their drafters at the published shapes, in 4 bits. Every weight is zero."""

from typing import Any

import mlx.core as mx
import mlx.nn as nn
from mlx.utils import tree_map
from mlx_lm.models import gemma4_text, qwen3_5, qwen3_5_moe

from mlx_mtp.checkpoints.block_config import read_block_config
from mlx_mtp.kernels import select_kernels
from mlx_mtp.loading.block import install_block
from mlx_mtp.models import Assistant, BlockModel, attach, quantise_block, quantise_head
from mlx_mtp.models.head import new_head
from mlx_mtp.models.target import put_on_kernels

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
_ASSISTANT = {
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
MODELS: dict[str, tuple[Any, dict[str, Any], dict[str, Any]]] = {
    "27B": (qwen3_5, {"model_type": "qwen3_5", "text_config": _QWEN_27B}, _DFLASH_2),
    "35B-A3B": (
        qwen3_5_moe,
        {"model_type": "qwen3_5_moe", "text_config": _QWEN_35B},
        _DFLASH_2_35B,
    ),
    "Gemma 4 31B": (gemma4_text, _GEMMA_31B, _DFLASH_GEMMA),
}


def stock_model(name: str) -> nn.Module:
    """As `mlx_lm.convert -q` leaves it."""
    module, config, _ = MODELS[name]
    model = module.Model(module.ModelArgs.from_dict(config))
    model.set_dtype(mx.bfloat16)
    chosen = model.quant_predicate or (lambda path, layer: True)
    nn.quantize(
        model, 64, 4, class_predicate=lambda path, m: hasattr(m, "to_quantized") and chosen(path, m)
    )
    return _zeroed(model)


def our_model(name: str, drafter: str) -> nn.Module:
    """As `load` leaves it, with its `"head"` or its `"block"` drafter."""
    model = stock_model(name)
    attachment = attach(model, select_kernels(), 262144)
    family, text = attachment.family, attachment.family.text_model(model)
    if drafter == "block":
        block = BlockModel(read_block_config(MODELS[name][2], name), False, False)
        block.set_dtype(mx.bfloat16)
        quantise_block(block, 4)
        install_block(model, _zeroed(block))
    else:
        head = new_head(family, text) if family.head_layer else Assistant(_ASSISTANT, text)
        head.set_dtype(mx.bfloat16)
        quantise_head(head)
        put_on_kernels(_zeroed(head), attachment.kernels, family, ours=True)
        attachment.head = head
    mx.eval(model.state, attachment.head and attachment.head.state)
    return model


def _zeroed(module: nn.Module) -> nn.Module:
    module.update(tree_map(mx.zeros_like, module.parameters()))
    mx.eval(module.state)
    return module.eval()
