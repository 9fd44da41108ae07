"""MTPLX's files: the contract that may rewire a Qwen head, and the bundle of a Gemma pair."""

from typing import TypeVar

from ..errors import MTPError
from .config import Config, section
from .folder import Checkpoint
from .names import stays_inside

AnyCheckpoint = TypeVar("AnyCheckpoint", bound=Checkpoint)

PAIR = "mtplx_pair.json"
WIRING = {
    "base_hidden_variant": ("post_norm",),
    "hidden_variant": ("post_norm",),
    "concat_order": ("embedding_hidden",),
    "mtp_position_mode": ("cache", "local"),  # two names for one behaviour
}
# These describe the quantisation, which is read from the tensors' shapes.
QUANTISATION = ("mtp_quant", "mtp_prequantized")


def check_contract(config: Config, runtime: Config, where: str) -> None:
    """A miswired head raises no error and only drafts badly, so unknown terms are refused too."""
    contract = config.get("mtplx_mtp_contract") or {}
    terms = [
        *(contract.items() if isinstance(contract, dict) else [("mtplx_mtp_contract", contract)]),
        *(term for term in section(runtime, "mtp_contract").items() if term[0] in WIRING),
    ]
    for key, value in terms:
        if not key.startswith(QUANTISATION) and value not in (None, *WIRING.get(key, ())):
            raise MTPError(
                f"the MTPLX contract of {where} sets {key!r} to {value!r}, which mlx_mtp does not "
                "run; name the original checkpoint with --head"
            )


def bundled_part(bundle: AnyCheckpoint, role: str) -> AnyCheckpoint | None:
    """The folder of a bundle's "target" or "assistant". None if this is no bundle."""
    if not bundle.has(PAIR):
        return None
    named = section(bundle.json(PAIR), "layout").get(role)
    part = bundle.subfolder(str(named).rstrip("/") if stays_inside(named) else role)
    return part if part.has("config.json") else None


def model_in(checkpoint: AnyCheckpoint) -> AnyCheckpoint:
    return bundled_part(checkpoint, "target") or checkpoint
