"""Gives a model a drafter that reads its layers: the one named, or the one published for it."""

import logging
from pathlib import Path
from typing import Any

import mlx.core as mx
import mlx.nn as nn

from ..checkpoints import Config, Published, StoredDrafter, read_drafter, target_sizes, text_config
from ..drafters import FORMATS
from ..engine import MemoryBudget, Options
from ..errors import MTPError, first_line
from ..models import Segment, Target, can_take_head, put_on_kernels, quantise_head
from ..models.head import GROUP_SIZE
from ..sharding import group_of
from .memory import default_memory_limit, evaluate_gradually, weight_bytes

log = logging.getLogger("mlx_mtp")

# A drafter that nobody asked for must leave room for so long a text.
CONTEXT = 32768
MIN_BITS = 4
_LARGE = ("self_attn", "mlp", "embed_tokens", "lm_head")


def attach_drafter(model: nn.Module, config: Config, name: str | Path) -> None:
    install_drafter(model, *_lazy_network(model, config, name))


def offer_published(
    model: nn.Module, config: Config, published: Published, memory_limit: int | None
) -> None:
    """Use it if it is downloaded and fits. In any case, one line says what became of it."""
    if (folder := published.folder) is None:
        if log.isEnabledFor(logging.INFO):  # its size may cost a request to the Hub
            log.info("A drafter is published: %s; --draft-model auto fetches it.", published)
        return
    try:
        kind, network = _lazy_network(model, config, folder)
    except MTPError as error:
        log.warning("%s is not used: %s.", published.repo, error)
        return
    if _needed(model, network) > (memory_limit or default_memory_limit()):
        why = "would leave little memory for the context; --draft-model auto uses it anyway"
        log.info("The drafter %s %s.", published, why)
        return
    install_drafter(model, kind, network)
    log.info("Drafting with %s, from the Hub's cache; --draft-model none leaves it out.", published)


def vet_drafter(own: Config, name: str | Path, model: Config) -> tuple[str, Any]:
    """The kind of drafter that the config `own` describes, and that config as it reads it."""
    readings = ((kind, form.read_config(own, str(name), model)) for kind, form in FORMATS.items())
    kind, config = next(reading for reading in readings if reading[1])
    sizes = target_sizes(model)
    for what, theirs, ours in (
        ("width", config.width, sizes.get("hidden_size")),
        ("vocabulary", config.vocab_size, sizes.get("vocab_size")),
        ("depth", own.get("num_target_layers"), text_config(model).get("num_hidden_layers")),
    ):
        if theirs and ours and theirs != ours:
            raise StoredDrafter.misfit_of(name, f"it is for a {what} of {theirs!r}, not {ours}")
    return kind, config


def _lazy_network(model: nn.Module, config: Config, name: str | Path) -> tuple[str, nn.Module]:
    if group_of(model):
        raise MTPError(
            "a model that is split among ranks cannot take a block drafter or EAGLE-3; "
            "leave it out, or run without mlx.launch"
        )
    if not can_take_head(model):
        family = config["model_type"]
        raise MTPError(f"this {family} model's layers cannot be read by a drafter; leave it out")
    (kind, own), stored = read_drafter(name, lambda own: vet_drafter(own, name, config))
    target, token = Target(model), mx.zeros(1, mx.uint32)
    try:  # on a graph that is never run
        [(_, hidden)] = target.forward([Segment(token, target.fresh_caches())], own.taps)
        if any(hidden[layer].shape != (1, 1, own.width) for layer in own.taps):
            raise ValueError("their states have another shape")
    except (LookupError, TypeError, ValueError) as error:
        raise stored.misfit(f"it reads the layers {list(own.taps)}: {first_line(error)}") from None
    stored.tensors.pop("t2d", None)  # a mask of the tokens that it drafts, which `d2t` lists
    if own.output_size == own.vocab_size:
        stored.tensors.pop("d2t", None)
    try:
        network = FORMATS[kind].build(own, stored, target, config).eval()
    except MTPError:
        raise
    except (LookupError, TypeError, ValueError) as error:
        raise stored.misfit(f"its position encoding is not known: {first_line(error)}") from None
    if (ids := network.token_ids) is not None and ids.max() >= own.vocab_size:
        raise stored.misfit("it drafts tokens outside this model's vocabulary")
    if bits := [module.bits for module in model.layers[-1].modules() if hasattr(module, "bits")]:
        quantise_drafter(network, min(bits))
    return kind, network


def quantise_drafter(network: nn.Module, bits: int) -> None:
    """Its large matrices get the model's `bits`, and the others those of a head."""

    def large(path: str, module: nn.Module) -> bool:
        plain = hasattr(module, "to_quantized") and not set(path.split(".")).isdisjoint(_LARGE)
        return plain and module.weight.shape[-1] % GROUP_SIZE == 0

    nn.quantize(network, GROUP_SIZE, max(bits, MIN_BITS), class_predicate=large)
    quantise_head(network)


def install_drafter(model: nn.Module, kind: str, network: nn.Module) -> None:
    put_on_kernels(network, model.mtp.kernels, FORMATS[kind].family, ours=True)
    evaluate_gradually(network)
    model.mtp.drafters[kind] = network


def _needed(model: nn.Module, network: nn.Module) -> int:
    """The bytes of all the weights, and of both models' caches for a long text."""
    tokens = min(CONTEXT, model.mtp.context_size or CONTEXT)
    own = 2 * network.config.kv_width * network.norm.weight.itemsize
    caches = MemoryBudget(Target(model), None, 0, 0).kv_bytes(tokens, Options()) + tokens * own
    return caches + sum(map(weight_bytes, filter(None, (model, model.mtp.head, network))))
