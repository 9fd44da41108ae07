"""The decode loop and what hangs off it. It knows no family and no device."""

from .drafting import Drafting
from .loop import decode
from .options import Options
from .prefix_cache import PrefixCache
from .sequence import Sequence
from .stats import Stats
from .text import TextStream

__all__ = ["Drafting", "Options", "PrefixCache", "Sequence", "Stats", "TextStream", "decode"]
