"""mlx-lm's models as the loop sees them: on our kernels, with a head and caches that roll back."""

from .assistant import Assistant
from .caches import Caches
from .families import FAMILIES
from .head import Head
from .layers import weight_of
from .output import DraftOutput
from .target import Target, attach, attach_head

__all__ = [
    "FAMILIES",
    "Assistant",
    "Caches",
    "DraftOutput",
    "Head",
    "Target",
    "attach",
    "attach_head",
    "weight_of",
]
