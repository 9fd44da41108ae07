"""mlx-lm's models as the loop sees them: on our kernels, with a head and caches that roll back."""

from .assistant import Assistant
from .caches import Caches
from .copies import HeadCache, arrays_of, detached, first_rows
from .families import FAMILIES
from .head import COPY_LENGTHS, Head
from .layers import install, weight_of
from .output import DraftOutput
from .target import Target, attach, attach_head, can_take_head

__all__ = [
    "COPY_LENGTHS",
    "FAMILIES",
    "Assistant",
    "Caches",
    "DraftOutput",
    "Head",
    "HeadCache",
    "Target",
    "arrays_of",
    "attach",
    "attach_head",
    "can_take_head",
    "detached",
    "first_rows",
    "install",
    "weight_of",
]
