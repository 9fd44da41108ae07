"""Fills a module with a stored head's tensors: all of them, and nothing else."""

from collections.abc import Mapping
from typing import Any

import mlx.core as mx
import mlx.nn as nn
from mlx.utils import tree_flatten, tree_map_with_path
from mlx_lm.utils import infer_quant_config

from ..checkpoints import StoredHead
from ..errors import MTPError

Tensors = dict[str, mx.array]


def fill(
    module: nn.Module, tensors: Tensors, stored: StoredHead, prefixes: Mapping[str, str]
) -> None:
    """Take on the tensors' quantisation and values. `prefixes` renames parameters to tensors."""

    def stored_format(path: str, layer: nn.Module) -> dict[str, Any] | bool:
        path = stored_name(f"{path}.", prefixes).removesuffix(".")
        whole = f"{path}.scales" in tensors and f"{path}.weight" in tensors
        return whole and hasattr(layer, "to_quantized") and format_of(path, layer, tensors)

    try:
        nn.quantize(module, class_predicate=stored_format)
    except (ValueError, IndexError, ZeroDivisionError):
        raise stored.misfit("its quantised matrices have other widths") from None
    _check_fit(stored_tensors(module, prefixes), tensors, stored)
    names = dict(tree_flatten(module.parameters()))
    module.load_weights([(name, tensors[stored_name(name, prefixes)]) for name in names])


def stored_name(name: str, prefixes: Mapping[str, str]) -> str:
    prefix = next((prefix for prefix in prefixes if name.startswith(prefix)), "")
    return prefixes.get(prefix, "") + name.removeprefix(prefix)


def stored_tensors(module: nn.Module, prefixes: Mapping[str, str]) -> Tensors:
    """The module's parameters, under the names by which `fill` finds them."""
    parameters = dict(tree_flatten(module.parameters()))
    return {stored_name(name, prefixes): tensor for name, tensor in parameters.items()}


def format_of(path: str, layer: nn.Module, tensors: Tensors) -> dict[str, Any]:
    """How the matrix of the unquantised `layer` is quantised in `tensors`."""
    found = infer_quant_config(path, layer, tensors)
    if not (found["bits"] and found["group_size"]):  # MLX would divide by them, and crash
        raise ValueError(path)
    return found


def cast(module: nn.Module, dtype: mx.Dtype) -> None:
    """`set_dtype`, but for a router's bias: rounding that would pick other experts."""

    def converted(name: str, tensor: mx.array) -> mx.array:
        if name.endswith("e_score_correction_bias"):
            return tensor.astype(mx.float32)
        return tensor.astype(dtype) if _is_float(tensor) else tensor

    module.update(tree_map_with_path(converted, module.parameters()))


def lacking(stored: StoredHead, name: str) -> MTPError:
    return MTPError(
        f"the {stored.kind} in {stored.source} lacks {name}; "
        f"download it again, or name a whole one with {stored.flag}"
    )


def _check_fit(expected: dict[str, Any], tensors: Tensors, stored: StoredHead) -> None:
    for name, tensor in tensors.items():
        if name not in expected:
            raise stored.misfit(f"it has a tensor {name}, which this family's {stored.kind} lacks")
        if tensor.dtype == mx.uint32 and _is_float(expected[name]):
            raise lacking(stored, f"the scales of {name}")
        if tensor.shape != expected[name].shape:
            raise stored.misfit(f"{name} is {tensor.shape}, not {expected[name].shape}")
        if _is_float(tensor) != _is_float(expected[name]):
            raise stored.misfit(f"{name} holds {tensor.dtype}, not {expected[name].dtype}")
    if missing := sorted(expected.keys() - tensors.keys()):
        raise lacking(stored, missing[0])


def _is_float(tensor: mx.array) -> bool:
    return mx.issubdtype(tensor.dtype, mx.floating)
