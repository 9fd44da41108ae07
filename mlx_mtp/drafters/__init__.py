"""Where drafts come from."""

from .assistant import AssistantDrafter
from .base import DraftCost, Drafter, MtpDrafter
from .mtp import HeadDrafter
from .ngram import NgramDrafter
from .select import DRAFTERS, mtp_drafter, select_drafters

__all__ = [
    "DRAFTERS",
    "AssistantDrafter",
    "DraftCost",
    "Drafter",
    "HeadDrafter",
    "MtpDrafter",
    "NgramDrafter",
    "mtp_drafter",
    "select_drafters",
]
