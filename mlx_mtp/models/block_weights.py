"""Builds a block drafter from its stored tensors, in the form that suits the model beside it."""

from dataclasses import replace

import mlx.core as mx
import mlx.nn as nn

from ..checkpoints import BlockConfig, StoredHead
from .block import BlockModel
from .fitting import Tensors, cast, fill

# The controller decides how much of a block to verify, so DSpark's own estimate is not read.
_UNUSED = "confidence_head."


def build_block(
    config: BlockConfig, stored: StoredHead, mask_row: mx.array, embedding_scale: float
) -> BlockModel:
    """`mask_row` and `embedding_scale` are the target's."""
    tensors = _arranged(config, stored, mask_row)
    if config.scales_as_target:
        config = replace(config, embedding_scale=config.embedding_scale * embedding_scale)
    model = BlockModel(config, "embed_tokens.weight" in tensors, "lm_head.weight" in tensors)
    fill(model, tensors, stored, {})
    for norm in model.modules() if config.style == "qwen3_5" else ():
        if isinstance(norm, nn.RMSNorm):
            norm.weight = norm.weight.astype(mx.float32) + 1
    # DFlash 2's activations overflow float16, after which no draft is accepted.
    cast(model, mx.bfloat16 if mask_row.dtype == mx.float16 else mask_row.dtype)
    return model


def _arranged(config: BlockConfig, stored: StoredHead, mask_row: mx.array) -> Tensors:
    """The tensors under the names of `BlockModel`'s parameters."""
    tensors = {
        name + ".weight" * name.endswith("_codebook"): tensor
        for name, tensor in stored.tensors.items()
        if not name.startswith(_UNUSED)
    }
    # Training never reaches the mask token's row of the target, which may then be so small that
    # quantising makes it zero. So an exact copy is preferred.
    table = tensors.get("embed_tokens.weight")
    if table is not None and table.shape == (config.vocab_size, config.width):
        mask_row = table[mx.array([config.mask_token])]
    tensors["mask_embedding"] = tensors.get("mask_embedding", mask_row).flatten()
    if config.has_frozen_copies:
        return {n: t for n, t in tensors.items() if not n.startswith(("embed_tokens.", "lm_head."))}
    return tensors
