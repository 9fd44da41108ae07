"""What the names of paths, repos, files and tensors tell."""

import os
import re
from collections.abc import Collection
from fnmatch import fnmatchcase
from pathlib import Path, PurePosixPath

from huggingface_hub.errors import HFValidationError
from huggingface_hub.utils import validate_repo_id

from ..errors import MTPError
from .config import Config, is_head_only, section, text_config

INDEX = "model.safetensors.index.json"
SIDE_FILES = (
    "mtp.safetensors",
    "mtp/weights.safetensors",
    "mtp/model.safetensors",
    "model-mtp.safetensors",
    "optiq/mtp.safetensors",
)
# A next-token layer's copies of the model's own embedding and output matrices.
COPIES = ("embed_tokens.", "shared_head.head.")
# mlx-vlm's prefixes for the parts of GLM's next-token layer, and the publisher's.
_SPLIT_PREFIXES = {
    "model.mtp_block.": "",
    "model.shared_head_norm.": "shared_head.norm.",
    "lm_head.": "shared_head.head.",
    "model.": "",
}


def expanded(name: str | Path) -> Path:
    return Path(os.path.expanduser(name))  # noqa: PTH111 (Path's own raises on an unknown user)


def local_path(name: str | Path) -> Path | None:
    """`name` if it exists here, and None if it is a Hub name."""
    name, path = str(name), expanded(name)
    if name and path.exists():
        return path
    if not is_repo_name(name):
        raise MTPError(
            f"{name!r} is neither a folder nor a Hub name; check the path, or write owner/model"
        )
    return None


def is_repo_name(name: str) -> bool:
    try:
        validate_repo_id(name)
    except HFValidationError:
        return False
    return True


def repo_of(folder: Path) -> str | None:
    """The repo that a folder in the Hub's cache is a copy of."""
    parent = folder.absolute().parent
    kind, _, name = parent.parent.name.partition("--")
    name = name.replace("--", "/")
    return name if (kind, parent.name) == ("models", "snapshots") and is_repo_name(name) else None


def folder_of(model: Path) -> Path:
    """A model's folder. For a GGUF in a subfolder of a downloaded repo, that of the whole repo."""
    return model if model.is_dir() else next(filter(repo_of, model.parents[:2]), model.parent)


def stays_inside(file: object) -> bool:
    """Whether a name from a config, an index or a listing is a path within its checkpoint."""
    if not isinstance(file, str) or not file.isprintable():
        return False
    path = PurePosixPath(file)
    return bool(path.parts) and not path.is_absolute() and ".." not in path.parts


def is_shard(file: str) -> bool:
    """Whether mlx-lm reads this file as weights."""
    return "/" not in file and fnmatchcase(file, "model*.safetensors")


def named_side_file(config: Config) -> str | None:
    named = section(config, "mlx_lm_extra_tensors").get("mtp_file")
    return named if stays_inside(named) else None


def side_files(config: Config) -> list[str]:
    return list(dict.fromkeys(filter(None, (named_side_file(config), *SIDE_FILES))))


def head_names(names: Collection[str], config: Config, bare: bool = False) -> dict[str, str | None]:
    """Those of `names` that are not the model's, each with its name in the head if it is used.

    With `bare`, they are a file's that may hold a head alone, without any prefix.
    """
    marked = {name: match[1] for name in names if (match := re.search(r"(?:^|\.)mtp\.(.+)", name))}
    if found := marked or _next_token_layers(names, config):
        return dict(found)
    if "model.shared_head_norm.weight" in names and (bare or is_head_only(config)):
        return {name: _unsplit(name) for name in names}
    inputs = ("fc.weight", "eh_proj.weight", "layers.0.eh_proj.weight")
    alone = is_head_only(config) or (bare and any(name in names for name in inputs))
    return {name: name for name in names} if alone else {}


def _unsplit(name: str) -> str | None:
    prefix = next(filter(name.startswith, _SPLIT_PREFIXES), "")
    published = _SPLIT_PREFIXES.get(prefix, "") + name.removeprefix(prefix)
    return None if published.startswith(COPIES) else published


def _next_token_layers(names: Collection[str], config: Config) -> dict[str, str | None]:
    """GLM and DeepSeek number theirs on from the model's layers. Only the first is used."""
    pattern = re.compile(
        r"(?:language_)?model\.(?:language_model\.|model\.)?layers\.(\d{1,6})\.(.+)"
    )
    text = text_config(config)
    layers = {name: (int(m[1]), m[2]) for name in names if (m := pattern.fullmatch(name))}
    first = min((n for n, rest in layers.values() if rest == "eh_proj.weight"), default=None)
    if text.get("num_nextn_predict_layers") and not is_head_only(config):
        first = text.get("num_hidden_layers")
    return {
        name: rest if n == first and not rest.startswith(COPIES) else None
        for name, (n, rest) in layers.items()
        if isinstance(first, int) and n >= first
    }
