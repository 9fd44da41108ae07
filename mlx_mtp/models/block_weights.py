"""Builds a block drafter from its stored tensors, in the form that suits the model beside it."""

from dataclasses import replace

import mlx.core as mx
import mlx.nn as nn

from ..checkpoints import BlockConfig, StoredHead
from ..errors import first_line
from .block import BlockModel
from .fitting import Tensors, cast, fill
from .head import GROUP_SIZE, quantise_head

MIN_BITS = 4
# The controller decides how much of a block to verify, so DSpark's own estimate is not read.
_UNUSED = ("confidence_head.", "t2d")
_LARGE = ("self_attn", "mlp", "embed_tokens", "lm_head")


def build_block(
    config: BlockConfig, stored: StoredHead, mask_row: mx.array, embedding_scale: float
) -> BlockModel:
    """`mask_row` and `embedding_scale` are the target's. This empties `stored`."""
    tensors = _arranged(config, stored, mask_row)
    if config.scales_as_target:
        config = replace(config, embedding_scale=config.embedding_scale * embedding_scale)
    own_output = "lm_head.weight" in tensors or config.output_size < config.vocab_size
    try:
        model = BlockModel(config, "embed_tokens.weight" in tensors, own_output)
    except (LookupError, TypeError, ValueError) as error:
        raise stored.misfit(f"its position encoding is not known: {first_line(error)}") from None
    fill(model, tensors, stored, {})
    stored.tensors.clear()
    if (ids := model.token_ids) is not None and ids.max() >= config.vocab_size:
        raise stored.misfit("it drafts tokens outside this model's vocabulary")
    for norm in model.modules() if config.style == "qwen3_5" else ():
        if isinstance(norm, nn.RMSNorm):
            norm.weight = norm.weight.astype(mx.float32) + 1
    # DFlash 2's activations overflow float16, after which no draft is accepted.
    cast(model, mx.bfloat16 if mask_row.dtype == mx.float16 else mask_row.dtype)
    return model.eval()


def quantise_block(model: BlockModel, bits: int) -> None:
    """Its large matrices get the target's `bits`, and the others those of a head."""

    def large(path: str, module: nn.Module) -> bool:
        plain = hasattr(module, "to_quantized") and not set(path.split(".")).isdisjoint(_LARGE)
        return plain and module.weight.shape[-1] % GROUP_SIZE == 0

    nn.quantize(model, GROUP_SIZE, max(bits, MIN_BITS), class_predicate=large)
    quantise_head(model)


def _arranged(config: BlockConfig, stored: StoredHead, mask_row: mx.array) -> Tensors:
    """The tensors under the names of `BlockModel`'s parameters."""
    tensors = {
        name + ".weight" * name.endswith("_codebook"): tensor
        for name, tensor in stored.tensors.items()
        if not name.startswith(_UNUSED)
    }
    if config.output_size == config.vocab_size:
        tensors.pop("d2t", None)
    # Training never reaches the mask token's row of the target, which may then be so small that
    # quantising makes it zero. So an exact copy is preferred.
    table = tensors.get("embed_tokens.weight")
    if table is not None and table.shape == (config.vocab_size, config.width):
        mask_row = table[mx.array([config.mask_token])]
    tensors["mask_embedding"] = tensors.get("mask_embedding", mask_row).flatten()
    if config.has_frozen_copies:
        return {n: t for n, t in tensors.items() if not n.startswith(("embed_tokens.", "lm_head."))}
    return tensors
