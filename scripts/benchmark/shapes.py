"""Models at their published shapes in 4 bits. Each weight is one broadcast number."""

from typing import Any

import mlx.core as mx
import mlx.nn as nn
from mlx.utils import tree_map
from mlx_lm.models import gemma4_text, qwen3_5, qwen3_5_moe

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
SHAPES: dict[str, tuple[Any, dict[str, Any]]] = {
    "27B": (qwen3_5, {"model_type": "qwen3_5", "text_config": _QWEN_27B}),
    "35B-A3B": (qwen3_5_moe, {"model_type": "qwen3_5_moe", "text_config": _QWEN_35B}),
    "Gemma 4 31B": (gemma4_text, _GEMMA_31B),
}


def build(name: str) -> nn.Module:
    """The model as `mlx_lm.convert -q` leaves it."""
    module, config = SHAPES[name]
    model = module.Model(module.ModelArgs.from_dict(config))
    model.set_dtype(mx.bfloat16)
    chosen = model.quant_predicate or (lambda path, layer: True)
    nn.quantize(
        model, 64, 4, class_predicate=lambda path, m: hasattr(m, "to_quantized") and chosen(path, m)
    )
    model.update(tree_map(_blank, model.parameters()))
    mx.eval(model.parameters())
    return model.eval()


def _blank(like: mx.array) -> mx.array:
    return mx.broadcast_to(mx.array(0, like.dtype), like.shape)
