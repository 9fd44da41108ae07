"""A model to try the kernels on when none is named: a few layers of Qwen3.5-4B, in 4 bits."""

import mlx.core as mx
import mlx.nn as nn
from mlx.utils import tree_map
from mlx_lm.models import qwen3_5

from ..kernels import select_kernels
from ..kernels.examples import noise
from ..models import FAMILIES, attach, put_on_kernels
from ..models.head import new_head

CONFIG = {
    "model_type": "qwen3_5",
    "hidden_size": 2560,
    "intermediate_size": 9216,
    "num_hidden_layers": 4,
    "num_attention_heads": 16,
    "num_key_value_heads": 4,
    "head_dim": 256,
    "linear_num_key_heads": 16,
    "linear_num_value_heads": 32,
    "linear_key_head_dim": 128,
    "linear_value_head_dim": 128,
    "vocab_size": 16384,
    "tie_word_embeddings": True,
}


def stand_in_model() -> nn.Module:
    model = qwen3_5.Model(qwen3_5.ModelArgs.from_dict(CONFIG))
    family = FAMILIES[type(model)]
    head = new_head(family, model.language_model)
    for module in (model, head):
        nn.quantize(module, group_size=64, bits=4)  # lazily: only the shapes are used
        module.update(tree_map(random_like, module.parameters()))
        mx.eval(module.eval().state)
    attachment = attach(model, select_kernels(), None)
    put_on_kernels(head, attachment.kernels, family, ours=True)
    attachment.head = head
    return model


def random_like(parameter: mx.array) -> mx.array:
    if parameter.dtype == mx.uint32:
        return noise(parameter.shape, mx.float32).view(mx.uint32)
    return noise(parameter.shape, mx.bfloat16) * (1 if parameter.ndim == 1 else 0.002)
