"""Where drafts come from."""

from .base import Drafter
from .mtp import HeadDrafter
from .ngram import NgramDrafter

__all__ = ["Drafter", "HeadDrafter", "NgramDrafter"]
