"""Multi-token-prediction speculative decoding on MLX, in place of mlx-lm's functions."""

import sys
from importlib import import_module, metadata
from types import ModuleType
from typing import TYPE_CHECKING, Any

from .errors import MTPError, require_mlx

if TYPE_CHECKING:
    from .api import generate, stream_generate
    from .batch import batch_generate
    from .cache import PrefixCache
    from .converting import convert
    from .drafters import Drafter
    from .loading.load import load
    from .tokenizing import encode_chat

    __version__: str

__all__ = [
    "Drafter",
    "MTPError",
    "PrefixCache",
    "__version__",
    "batch_generate",
    "convert",
    "encode_chat",
    "generate",
    "load",
    "stream_generate",
]

# Imported on first use: mlx-lm takes seconds, and `mlx_mtp --help` does not need it.
_HOMES = {
    "Drafter": ".drafters",
    "PrefixCache": ".cache",
    "batch_generate": ".batch",
    "convert": ".converting",
    "generate": ".api",
    "stream_generate": ".api",
    "load": ".loading.load",
    "encode_chat": ".tokenizing",
}


class _Package(ModuleType):
    def __setattr__(self, name: str, value: Any) -> None:
        """As in mlx-lm, importing the module `generate` must not hide the function of that name."""
        if name not in _HOMES or not isinstance(value, ModuleType):
            super().__setattr__(name, value)


sys.modules[__name__].__class__ = _Package


def __getattr__(name: str) -> Any:
    if name == "__version__":
        return metadata.version("mlx-mtp")
    if name not in _HOMES:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    require_mlx()
    return getattr(import_module(_HOMES[name], __name__), name)


def __dir__() -> list[str]:
    return __all__
