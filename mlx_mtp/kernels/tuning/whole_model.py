"""What the check needs of a model, and how near to stock MLX that model must come."""

import math
from typing import Protocol

import mlx.core as mx

# The relative error that rounding may cause in a deep model, by the type of its logits.
MODEL_TOLERANCE = {mx.bfloat16: 0.08, mx.float16: 0.02, mx.float32: 0.005}


class WholeModel(Protocol):
    """Runs a model on whichever kernels its backend chooses at the time."""

    key: str  # equal for models that are wired alike

    def seconds(self, tokens: int) -> float:
        """The time of one pass."""

    def plain(self) -> list[mx.array]:
        """The logits and caches for a text, as mlx-lm computes them."""

    def speculative(self) -> list[mx.array]:
        """The same, from passes of every length in which some drafts are rejected."""


def largest_error(found: list[mx.array], expected: list[mx.array]) -> float:
    """Of each array's distance from the expected one, as a share of that one's norm."""
    errors = []
    for ours, theirs in zip(found, expected, strict=True):
        theirs = theirs.astype(mx.float32).flatten()
        errors.append(mx.linalg.norm(ours.flatten() - theirs) / (mx.linalg.norm(theirs) + 1e-30))
    return float(mx.nan_to_num(mx.stack(errors), nan=math.inf).max())
