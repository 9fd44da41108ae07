"""Measurements of a loaded model and of this machine, and comparisons with other engines."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

from ..errors import require_extra, require_mlx

if TYPE_CHECKING:
    from .results.report import read_results
    from .sweep.calls import compare

__all__ = ["compare", "read_results"]

# Imported on first use, since `mlx_mtp --help` needs this package's prompts and none of the rest.
_HOMES = {"compare": ".sweep.calls", "read_results": ".results.report"}


def require_sweep() -> None:
    require_mlx()
    require_extra("bench", "markdown_it", "matplotlib", "psutil", "yaml", "starlette", "uvicorn")


def __getattr__(name: str) -> Any:
    if name not in _HOMES:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    if name == "compare":
        require_sweep()
    return getattr(import_module(_HOMES[name], __name__), name)
