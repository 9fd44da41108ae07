"""mlx-lm's caches during a request, where they roll back, and after it, as prefixes to reuse."""

from .copies import DrafterCache, arrays_of, detached
from .delta import DeltaCache
from .prefix import MIN_HIT, Prefix, PrefixCache, PrefixTracker, shared_length, snapshot_limit
from .rollback import Caches
from .window import WindowCache

__all__ = [
    "MIN_HIT",
    "Caches",
    "DeltaCache",
    "DrafterCache",
    "Prefix",
    "PrefixCache",
    "PrefixTracker",
    "WindowCache",
    "arrays_of",
    "detached",
    "shared_length",
    "snapshot_limit",
]
