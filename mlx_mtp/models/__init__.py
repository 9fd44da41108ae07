"""mlx-lm's models as the loop sees them: on our kernels, with a head and caches that roll back."""

from .caches import Caches
from .layers import weight_of
from .output import DraftOutput, rows_of
from .target import FAMILIES, Target, attach, attach_head

__all__ = [
    "FAMILIES",
    "Caches",
    "DraftOutput",
    "Target",
    "attach",
    "attach_head",
    "rows_of",
    "weight_of",
]
