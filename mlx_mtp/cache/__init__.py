"""mlx-lm's caches during a request, where they roll back, and after it, as prefixes to reuse."""

from .copies import CacheNote, DrafterCache, arrays_in, arrays_of, detached
from .delta import DeltaCache
from .entry import MIN_HIT, Prefix, shared_length
from .prefix import PrefixCache, PrefixTracker
from .rollback import Caches
from .vlm import VlmCache
from .weights import Weights, digest_of
from .window import WindowCache

__all__ = [
    "MIN_HIT",
    "CacheNote",
    "Caches",
    "DeltaCache",
    "DrafterCache",
    "Prefix",
    "PrefixCache",
    "PrefixTracker",
    "VlmCache",
    "Weights",
    "WindowCache",
    "arrays_in",
    "arrays_of",
    "detached",
    "digest_of",
    "shared_length",
]
