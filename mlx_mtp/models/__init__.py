"""mlx-lm's models as the loop sees them: on our kernels, with a head and caches that roll back."""

from .assistant import Assistant
from .families import FAMILIES
from .head import COPY_LENGTHS, Head, quantise_head
from .layers import install, weight_of
from .output import DraftOutput
from .taps import EMBEDDING, FINAL
from .target import Forward, Hidden, Segment, Target, attach, attach_head, can_take_head

__all__ = [
    "COPY_LENGTHS",
    "EMBEDDING",
    "FAMILIES",
    "FINAL",
    "Assistant",
    "DraftOutput",
    "Forward",
    "Head",
    "Hidden",
    "Segment",
    "Target",
    "attach",
    "attach_head",
    "can_take_head",
    "install",
    "quantise_head",
    "weight_of",
]
