"""Gives a loaded model a block drafter: the one that is named, or the one published for it."""

import logging
from pathlib import Path
from typing import Any

import mlx.core as mx
import mlx.nn as nn

from ..checkpoints import Published, read_block_drafter
from ..engine import MemoryBudget, Options
from ..errors import MTPError, first_line
from ..models import Segment, Target, build_block, can_take_head, put_on_kernels, quantise_block
from ..models.block import BLOCK
from ..sharding import group_of
from .memory import default_memory_limit, evaluate_gradually, weight_bytes

log = logging.getLogger("mlx_mtp")

# A drafter that nobody asked for must leave room for so long a text.
CONTEXT = 32768


def attach_block(model: nn.Module, config: dict[str, Any], name: str | Path) -> None:
    install_block(model, _lazy_block(model, config, name))


def offer_published(
    model: nn.Module, config: dict[str, Any], published: Published, memory_limit: int | None
) -> None:
    """Use it if it is downloaded and fits. In any case, one line says what became of it."""
    if (folder := published.folder) is None:
        if log.isEnabledFor(logging.INFO):  # its size may cost a request to the Hub
            log.info("A block drafter is published: %s; --draft-model auto fetches it.", published)
        return
    try:
        block = _lazy_block(model, config, folder)
    except MTPError as error:
        log.warning("%s is not used: %s.", published.repo, error)
        return
    if _needed(model, block) > (memory_limit or default_memory_limit()):
        why = "would leave little memory for the context; --draft-model auto uses it anyway"
        log.info("The block drafter %s %s.", published, why)
        return
    install_block(model, block)
    log.info("Drafting with %s, from the Hub's cache; --draft-model none leaves it out.", published)


def _lazy_block(model: nn.Module, config: dict[str, Any], name: str | Path) -> nn.Module:
    family = config["model_type"]
    if group_of(model):
        raise MTPError(
            "a model that is split among ranks cannot take a block drafter; "
            "leave it out, or run without mlx.launch"
        )
    if not can_take_head(model):
        raise MTPError(f"this {family} model's layers cannot be read by a drafter; leave it out")
    own, stored = read_block_drafter(name, config)
    target, token = Target(model), mx.array([own.mask_token], mx.uint32)
    try:  # on a graph that is never run
        [(_, hidden)] = target.forward([Segment(token, target.fresh_caches())], own.taps)
        if any(hidden[layer].shape != (1, 1, own.width) for layer in own.taps):
            raise ValueError("their states have another shape")
    except (LookupError, TypeError, ValueError) as error:
        raise stored.misfit(f"it reads the layers {list(own.taps)}: {first_line(error)}") from None
    scale = own.width**0.5 if family.startswith("gemma") else 1
    block = build_block(own, stored, target.embed(token), scale)
    if bits := [module.bits for module in model.layers[-1].modules() if hasattr(module, "bits")]:
        quantise_block(block, min(bits))
    return block


def install_block(model: nn.Module, block: nn.Module) -> None:
    put_on_kernels(block, model.mtp.kernels, BLOCK, ours=True)
    evaluate_gradually(block)
    model.mtp.block = block


def _needed(model: nn.Module, block: nn.Module) -> int:
    """The bytes of all the weights, and of both models' caches for a long text."""
    attachment, config = model.mtp, block.config
    tokens = min(CONTEXT, attachment.context_size or CONTEXT)
    own = 2 * len(block.layers) * config.kv_heads * config.head_size * block.dtype.size
    caches = MemoryBudget(Target(model), None, 0, 0).kv_bytes(tokens, Options()) + tokens * own
    return caches + sum(map(weight_bytes, filter(None, (model, attachment.head, block))))
