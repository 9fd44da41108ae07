"""Samples the model's tokens, and lets a drafter guess them with the same noise."""

from .sampler import Sampler, Token
from .settings import ONLY_THE_BEST, Settings, make_settings
from .xtc import spared_by_xtc

__all__ = ["ONLY_THE_BEST", "Sampler", "Settings", "Token", "make_settings", "spared_by_xtc"]
