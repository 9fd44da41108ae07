"""Where drafts come from."""

from ..models import Assistant, Head, Target
from .assistant import AssistantDrafter
from .base import Drafter, MtpDrafter
from .mtp import HeadDrafter
from .ngram import NgramDrafter

_BY_HEAD: dict[type, type[MtpDrafter]] = {Head: HeadDrafter, Assistant: AssistantDrafter}


def mtp_drafter(target: Target) -> type[MtpDrafter]:
    """The drafter for a model that has a head."""
    return _BY_HEAD[type(target.attachment.head)]


__all__ = [
    "AssistantDrafter",
    "Drafter",
    "HeadDrafter",
    "MtpDrafter",
    "NgramDrafter",
    "mtp_drafter",
]
