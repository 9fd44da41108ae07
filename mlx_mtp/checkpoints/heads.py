"""Finds an MTP head's tensors."""

import json
from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import mlx.core as mx
from mlx_lm.utils import DEFAULT_ALLOW_PATTERNS

from ..errors import MTPError
from .folder import INDEX, read_json, read_tensors, shards
from .hub import locate

# A head file of ours says so in its metadata. Files from elsewhere carry no version.
VERSION_KEY, FORMAT_VERSION = "mlx_mtp_head", "1"
BUNDLED = Path(__file__).parent / "bundled"
SIDE_FILES = ("mtp.safetensors", "mtp/weights.safetensors", "optiq/mtp.safetensors")


@dataclass(frozen=True)
class StoredHead:
    source: Path
    tensors: dict[str, mx.array]  # named as stored, less the prefix that marks them as the head's
    draft_vocab: mx.array | None
    shifted: bool | None  # whether the norms hold whole gains; None if the files do not tell
    config: dict[str, Any] | None = None  # a Gemma assistant's own

    def misfit(self, reason: str) -> MTPError:
        return MTPError(
            f"the MTP head in {self.source} belongs to another model ({reason}); "
            "name this model's own with --head"
        )


def model_files() -> list[str]:
    """What to download of a model's repo: what mlx-lm does, and the side files that it skips."""
    return [*DEFAULT_ALLOW_PATTERNS, *SIDE_FILES]


def find_head(folder: Path, config: dict[str, Any]) -> StoredHead | None:
    """The head inside the checkpoint, else in a side file, else one that ships with mlx_mtp."""
    return _in_folder(folder) or _bundled(config)


def read_head(name: str | Path) -> StoredHead:
    """The head in a file, a folder or a Hub repo that the user named."""
    path = locate(name, ["*.json", *SIDE_FILES])
    if path.is_file():
        head = _in_files([path], path, bare=True)
    elif not (head := _in_folder(path)):
        listed = read_json(path / INDEX).get("weight_map", {})
        files = {file for tensor, file in listed.items() if "mtp." in tensor}
        head = _in_folder(locate(name, ["config.json", *(files or ["model*.safetensors"])]))
    if head is None:
        raise MTPError(f"{name} holds no MTP head; name a head's file, folder or repo with --head")
    return head


def _in_folder(folder: Path) -> StoredHead | None:
    config = read_json(folder / "config.json")
    if str(config.get("model_type")).endswith("_mtp"):  # mlx-vlm's head-only layout
        return _in_files(shards(folder), folder, bare=True, shifted=True)
    if str(config.get("model_type")).endswith("_assistant"):
        tensors = {
            name: t for shard in shards(folder) for name, t in read_tensors(shard)[0].items()
        }
        return StoredHead(folder, tensors, None, None, config) if tensors else None
    named = (config.get("mlx_lm_extra_tensors") or {}).get("mtp_file")
    sides = [folder / name for name in (named, *SIDE_FILES) if name and (folder / name).is_file()]
    head = _in_files(shards(folder), folder, shifted=False if _official(folder) else None) or (
        _in_files(sides[:1], sides[0], bare=True) if sides else None
    )
    assistant = (config.get("text_config") or config).get("mtp_assistant_config")
    return replace(head, config=assistant) if head else None


def _official(folder: Path) -> bool:
    """By the index, since of a head's repo only the head's own shards are fetched."""
    listed = read_json(folder / INDEX).get("weight_map", {})
    # Conversions rename the trunk, and some carry their source's index over other files.
    named = any(name.startswith("model.language_model.") for name in listed)
    return named and {shard.name for shard in shards(folder)} <= set(listed.values())


def _in_files(
    files: Sequence[Path], source: Path, bare: bool = False, shifted: bool | None = None
) -> StoredHead | None:
    """With `bare`, the tensors' names may lack the `mtp.` prefix."""
    tensors: dict[str, mx.array] = {}
    for file in files:
        found, metadata = read_tensors(file)
        if metadata.get(VERSION_KEY, FORMAT_VERSION) != FORMAT_VERSION:
            raise MTPError(f"{file} is in a newer head format; upgrade mlx-mtp")
        # A head among an unconverted trunk's own tensors is as unconverted as they are.
        if any("conv1d.weight" in name and t.shape[-1] != 1 for name, t in found.items()):
            shifted = False
        tensors |= found
    head = {name.partition("mtp.")[2]: t for name, t in tensors.items() if "mtp." in name}
    if marks := sorted(name for name in tensors if name.endswith(".eh_proj.weight") and not head):
        prefix = marks[0].removesuffix("eh_proj.weight")  # GLM's and DeepSeek's next-token layer
        head = {n.removeprefix(prefix): t for n, t in tensors.items() if n.startswith(prefix)}
    if not head and bare and "fc.weight" in tensors:
        head = tensors
    draft_vocab = head.pop("draft_vocab", None)
    return StoredHead(source, head, draft_vocab, shifted) if head else None


def _bundled(config: dict[str, Any]) -> StoredHead | None:
    """Matched by config, not by name, so that local copies and conversions get it too."""
    config = (config.get("rope_parameters") or {}) | config
    for file in sorted(BUNDLED.glob("*.safetensors")):
        wanted = json.loads(read_tensors(file)[1]["base_config"])
        if all(config.get(key) == value for key, value in wanted.items()):
            return _in_files([file], file)
    return None
