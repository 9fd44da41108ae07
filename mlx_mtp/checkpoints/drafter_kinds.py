"""Tells a head, a block drafter and a draft model apart, whichever option names them."""

from pathlib import Path
from typing import NamedTuple

from ..errors import MTPError
from .block_config import is_block_drafter
from .config import Config, is_head_only, text_config
from .folder import Folder
from .gguf.find import names_gguf, preview_gguf
from .hub import downloaded
from .names import is_shard, local_path
from .repo import Repo
from .search import first_in, head_of_repo, on_this_machine

Name = str | Path


class NamedDrafters(NamedTuple):
    head: Name | None = None
    block: Name | None = None
    model: Name | None = None


def sort_drafters(head: Name | None, draft_model: Name | None, target: Config) -> NamedDrafters:
    kinds = {} if head is None else {_kind_of_head(head, target): head}
    if draft_model is not None:
        if (kind := _kind_of_draft_model(draft_model)) in kinds:
            raise MTPError("--head and --draft-model name the same kind of drafter; leave one out")
        kinds[kind] = draft_model
    return NamedDrafters(**kinds)


def _kind_of_head(name: Name, target: Config) -> str:
    """A whole checkpoint stands for its head. Only a smaller model with none is a draft model."""
    if names_gguf(name):
        file = preview_gguf(name)[0]
        smaller = file.get("embedding_length", 0) < _sizes(target)[0]
        return "model" if smaller and not file.has_head else "head"
    if is_block_drafter(config := _config_of(name)):
        return "block"
    if _is_model(config) and (0, 0) < _sizes(config) < _sizes(target):
        path = local_path(name)
        if path is None or path.is_dir():
            return (
                "head" if (first_in(Folder(path)) if path else head_of_repo(str(name))) else "model"
            )
    return "head"


def _kind_of_draft_model(name: Name) -> str:
    if names_gguf(name):
        return "head" if preview_gguf(name)[0].is_head_only else "model"
    if is_block_drafter(config := _config_of(name)):
        return "block"
    if is_head_only(config) or str(name).endswith(".safetensors"):
        return "head"
    path = local_path(name)
    bare = not _is_model(config) and path is not None and path.is_dir() and first_in(Folder(path))
    return "head" if bare else "model"


def _config_of(name: Name) -> Config:
    """The config.json that goes with a file, a folder or a repo, if there is one."""
    path = local_path(name) or downloaded(str(name))
    if path is None:
        cached = on_this_machine(str(name))
        return (cached.checkpoint if cached else Repo(str(name))).json("config.json")
    if path.is_dir():
        return Folder(path).json("config.json")
    return Folder(path.parent).json("config.json") if is_shard(path.name) else {}


def _is_model(config: Config) -> bool:
    return "model_type" in config and not is_head_only(config)


def _sizes(config: Config) -> tuple[int, ...]:
    sizes = map(text_config(config).get, ("hidden_size", "num_hidden_layers"))
    return tuple(size if isinstance(size, int) else 0 for size in sizes)
