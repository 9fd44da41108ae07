"""Samples the model's tokens, and lets a drafter guess them with the same noise."""

from .sampler import Sampler, Token
from .settings import PROCESSOR_KEYWORDS, SAMPLER_KEYWORDS, Settings, make_settings
from .xtc import spared_by_xtc

__all__ = [
    "PROCESSOR_KEYWORDS",
    "SAMPLER_KEYWORDS",
    "Sampler",
    "Settings",
    "Token",
    "make_settings",
    "spared_by_xtc",
]
