"""Drafts by copying from earlier text, which the reply may be writing in another form."""

from .drafter import NgramDrafter

__all__ = ["NgramDrafter"]
