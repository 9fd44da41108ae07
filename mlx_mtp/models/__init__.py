"""mlx-lm's models as the loop sees them: on our kernels, with a head and caches that roll back."""

from .assistant import Assistant
from .batch import Forward, Hidden, Segment
from .block import BlockModel
from .block_weights import build_block
from .families import FAMILIES
from .head import COPY_LENGTHS, Head, quantise_head
from .layers import weight_of
from .output import DraftNetwork, DraftOutput
from .taps import EMBEDDING, FINAL
from .target import (
    Target,
    attach,
    attach_head,
    can_take_head,
    put_on_kernels,
    resident_bytes,
)

__all__ = [
    "COPY_LENGTHS",
    "EMBEDDING",
    "FAMILIES",
    "FINAL",
    "Assistant",
    "BlockModel",
    "DraftNetwork",
    "DraftOutput",
    "Forward",
    "Head",
    "Hidden",
    "Segment",
    "Target",
    "attach",
    "attach_head",
    "build_block",
    "can_take_head",
    "put_on_kernels",
    "quantise_head",
    "resident_bytes",
    "weight_of",
]
