"""mlx-lm's caches during a generation, where they roll back, and after it."""

from .copies import HeadCache, arrays_of, detached, first_rows
from .delta import DeltaCache
from .rollback import Caches
from .window import WindowCache

__all__ = [
    "Caches",
    "DeltaCache",
    "HeadCache",
    "WindowCache",
    "arrays_of",
    "detached",
    "first_rows",
]
