"""Reads the files of a checkpoint folder, and says plainly what is wrong with them."""

import json
from pathlib import Path
from typing import Any

import mlx.core as mx

from ..errors import MTPError, first_line

INDEX = "model.safetensors.index.json"


def read_json(path: Path) -> dict[str, Any]:
    """The object in `path`, or an empty one if there is no such file."""
    if not path.is_file():
        return {}
    try:
        content = json.loads(path.read_bytes())
    except (ValueError, RecursionError) as error:
        raise MTPError(f"{path} is not JSON ({first_line(error)}); fix or fetch it again") from None
    if not isinstance(content, dict):
        raise MTPError(f"{path} does not hold a JSON object; fix or fetch it again")
    return content


def read_tensors(path: Path) -> tuple[dict[str, mx.array], dict[str, str]]:
    """A safetensors file's arrays, which are read only when used, and its metadata."""
    try:
        return mx.load(str(path), format="safetensors", return_metadata=True)  # type: ignore[return-value]
    except (RuntimeError, ValueError):
        raise MTPError(
            f"{path} is cut off or damaged; delete {path.resolve()} and download it again"
        ) from None


def shards(folder: Path) -> list[Path]:
    """The weight files that mlx-lm reads."""
    return sorted(folder.glob("model*.safetensors"))


def check_model_folder(folder: Path) -> None:
    if not folder.is_dir():
        raise MTPError(f"{folder} is a file; name the folder of a safetensors checkpoint")
    if "model_type" not in read_json(folder / "config.json"):
        raise MTPError(f"{folder} has no config.json with a model_type; name a model's folder")
    if not shards(folder):
        raise MTPError(f"{folder} has no model*.safetensors; download the model's weights")
    present = {name for shard in shards(folder) for name in read_tensors(shard)[0]}
    listed = read_json(folder / INDEX).get("weight_map", {})
    missing = {file for file in listed.values() if not (folder / file).exists()}
    # Some conversions carry their source's index, which names none of their own files.
    if missing and missing != set(listed.values()) and not listed.keys() <= present:
        raise MTPError(f"{folder} lacks {min(missing)}; download the model again")


def context_size(config: dict[str, Any]) -> int | None:
    """How many tokens the model can hold, if its config says."""
    text = config.get("text_config") or config
    size = config.get("max_position_embeddings") or text.get("max_position_embeddings")
    scaling = text.get("rope_scaling") or text.get("rope_parameters") or {}
    if size and scaling.get("factor") and scaling.get("rope_type") != "llama3":
        stretched = scaling["factor"] * scaling.get("original_max_position_embeddings", size)
        return max(size, int(stretched))
    return size
