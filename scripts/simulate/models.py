"""Builds the models of `shapes.py` and their drafters, in 4 bits. Every weight is zero."""

from importlib import import_module
from typing import Any

import mlx.core as mx
import mlx.nn as nn
from mlx.utils import tree_map

from mlx_mtp.checkpoints.block_config import read_block_config
from mlx_mtp.kernels import select_kernels
from mlx_mtp.loading.drafter import install_drafter, quantise_drafter
from mlx_mtp.models import Assistant, BlockModel, attach, quantise_head
from mlx_mtp.models.head import new_head
from mlx_mtp.models.target import put_on_kernels

from .shapes import ASSISTANT, SHAPES


def stock_model(name: str) -> nn.Module:
    """As `mlx_lm.convert -q` leaves it."""
    model_type, config, _, bits, _ = SHAPES[name]
    module = import_module(f"mlx_lm.models.{model_type}")
    model = module.Model(module.ModelArgs.from_dict(config | {"model_type": model_type}))
    model.set_dtype(mx.bfloat16)
    chosen = getattr(model, "quant_predicate", None) or (lambda path, layer: True)

    def packing(path: str, layer: nn.Module) -> Any:
        if own := (bits or {}).get(path.rpartition(".")[2]):
            return {"group_size": 64, "bits": own}
        return hasattr(layer, "to_quantized") and chosen(path, layer)

    nn.quantize(model, 64, 4, class_predicate=packing)
    return _zeroed(model)


def our_model(name: str, drafter: str = "") -> nn.Module:
    """As `load` leaves it, with any `"head"` or `"block"` drafter."""
    model = stock_model(name)
    attachment = attach(model, select_kernels(), 262144)
    family, text = attachment.family, attachment.family.text_model(model)
    if drafter == "block":
        block = BlockModel(read_block_config(SHAPES[name].block, name), False, False)
        block.set_dtype(mx.bfloat16)
        quantise_drafter(block, 4)
        install_drafter(model, "block", _zeroed(block))
    elif drafter:
        head = new_head(family, text) if family.head_layer else Assistant(ASSISTANT, text)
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
