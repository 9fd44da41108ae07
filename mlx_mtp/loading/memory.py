"""Keeps a load within the size of the weights, and warns when those are too large."""

import logging
from dataclasses import dataclass
from pathlib import Path

import mlx.core as mx
import mlx.nn as nn
from mlx.utils import tree_flatten

from .. import machine
from ..files import readable_size
from .huge_pages import use_huge_pages

log = logging.getLogger("mlx_mtp")

USABLE_SHARE = 0.9  # of the device's memory, unless a limit is given


def usable_bytes() -> int:
    """What the device may hold: on a Mac, less than the machine has."""
    info = mx.device_info() if mx.default_device() == mx.gpu else {}
    limit = info.get("max_recommended_working_set_size") or info.get("total_memory")
    return int(limit or machine.memory_bytes())


def default_memory_limit() -> int:
    """A Mac's recommended working set leaves room for everything else already."""
    on_metal = mx.default_device() == mx.gpu and mx.metal.is_available()
    return int((1 if on_metal else USABLE_SHARE) * usable_bytes())


def weight_bytes(model: nn.Module) -> int:
    return sum(array.nbytes for array in dict(tree_flatten(model.parameters())).values())


def too_large(name: str | Path, needed: int) -> str | None:
    if needed <= (usable := usable_bytes()):
        return None
    return (
        f"{name} is too large for this machine: its weights take {readable_size(needed)}, and "
        f"{readable_size(usable)} of memory can be used; choose a smaller model or fewer bits"
    )


@dataclass
class MemoryWatch:
    """Warns once, as soon as a size is known that does not fit."""

    name: str | Path
    warned: bool = False

    def expect(self, needed: int) -> None:
        if not self.warned and (warning := too_large(self.name, needed)):
            log.warning("warning: %s", warning)
            self.warned = True


def evaluate_gradually(model: nn.Module) -> None:
    """All at once, every tensor that is stacked or decoded on load would be held in both forms."""
    mx.clear_cache()  # or MLX would keep the buffers that the head's conversion has freed
    for module in model.modules():
        mx.eval([value for value in module.values() if isinstance(value, mx.array)])
    # The state, unlike the parameters, has arrays such as rope's, which other threads need too.
    mx.eval(model.state)
    use_huge_pages(model)
