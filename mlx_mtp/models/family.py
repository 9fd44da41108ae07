"""What MTP needs to know about a family of models."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field

import mlx.nn as nn

from .frozen import Fusers


@dataclass(frozen=True)
class Family:
    # The module that has `args`, `model` (the decoder) and, unless tied, `lm_head`.
    text_model: Callable[[nn.Module], nn.Module]
    # Builds the head's decoder layer from that module's `args`. None if an assistant drafts.
    head_layer: Callable[..., nn.Module] | None
    # What runs its modules on the kernels. A fused decoder layer takes a `PackedCache`.
    fusers: Fusers
    # Builds a head of the family's own kind, from that module, the `StoredHead` and the dtype.
    own_head: Callable[..., nn.Module] | None = None
    # Whether the fused layers keep their recurrent state in a `DeltaCache`.
    gated_delta: bool = False
    # Whether the sliding layers can run on a `WindowCache`.
    windows: bool = False
    # Prefixes of the `Head`'s parameters, and what the checkpoints have in their place.
    stored_prefixes: Mapping[str, str] = field(default_factory=dict)
    # Whether the head's layer uses the model's RoPE, and not one of its own.
    shares_rope: bool = True
    # Where official files store a norm's gain minus 1: the mean below which one is likely so.
    unshifted_below: Mapping[str, float] = field(default_factory=dict)
