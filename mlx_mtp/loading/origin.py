"""Remembers how a model was loaded, so that another process can load it too."""

from pathlib import Path
from typing import Any, NamedTuple

import mlx.nn as nn
from mlx.utils import tree_flatten

from ..errors import MTPError


class _Origin(NamedTuple):
    keywords: dict[str, Any]
    layout: list[Any]


def record_origin(model: nn.Module, path: Path, **keywords: Any) -> None:
    """`keywords` are those of `load`. Paths become absolute, in case the working folder changes."""

    def absolute(value: Any) -> Any:
        is_path = isinstance(value, str | Path) and Path(value).exists()
        return str(Path(value).absolute()) if is_path else value or None

    keywords = {key: absolute(value) for key, value in ({"model": path} | keywords).items()}
    model.mtp.origin = _Origin(keywords, _layout(model))


def origin_of(model: Any) -> dict[str, Any]:
    """The model's path and the keywords that it was loaded with."""
    origin = model.mtp.origin if hasattr(model, "mtp") else None
    if origin is None:
        raise MTPError("this is not a model from mlx_mtp.load; pass one, or a model's name")
    if origin.layout != _layout(model):
        raise MTPError("the model is no longer as its files describe it; save it, and name them")
    return origin.keywords


def _layout(model: nn.Module) -> list[Any]:
    """It changes when a model is quantised, cast or given adapters."""
    arrays = dict(tree_flatten(model.parameters()))
    return [(name, array.shape, str(array.dtype)) for name, array in arrays.items()]
