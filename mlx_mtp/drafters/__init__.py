"""Where drafts come from."""

from .assistant import AssistantDrafter
from .base import DraftCost, Drafter, MtpDrafter
from .block import BlockDrafter
from .model import ModelDrafter, require_same_vocabulary
from .mtp import HeadDrafter
from .ngram import NgramDrafter
from .select import DRAFTERS, mtp_drafter, select_drafters

__all__ = [
    "DRAFTERS",
    "AssistantDrafter",
    "BlockDrafter",
    "DraftCost",
    "Drafter",
    "HeadDrafter",
    "ModelDrafter",
    "MtpDrafter",
    "NgramDrafter",
    "mtp_drafter",
    "require_same_vocabulary",
    "select_drafters",
]
