"""One model over the processes of `mlx.launch`. Rank 0 decides, and the others follow."""

from .lockstep import in_lockstep
from .ranks import launched
from .split import group_of, output_head, scoring_on, split

__all__ = [
    "group_of",
    "in_lockstep",
    "launched",
    "output_head",
    "scoring_on",
    "split",
]
