"""Opens what a user has named, and tells from its content whether it is a model or what drafts."""

from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

from ..errors import MTPError
from ..files import fingerprint, weights_fingerprint
from .config import Config, is_head_only, text_config
from .drafter_config import is_drafter
from .folder import Folder, check_weights, weight_files
from .gguf.file import read_gguf
from .gguf.find import names_gguf, preview_gguf
from .gguf.model import GgufModel
from .heads import StoredHead, read_layout
from .hub import downloaded
from .layouts import Layout, Source, first_in, in_file
from .mtplx import model_in
from .names import expanded, is_repo_name, is_shard, local_path, side_files
from .ngram_table import ngram_table_bytes
from .repo import Repo
from .search import on_this_machine

Name = str | Path


def open_model(path: Path) -> Folder | GgufModel:
    return GgufModel(read_gguf(path)) if path.is_file() else Folder(path)


def preview(name: Name) -> Source | Path:
    """Its configs and headers, without a download. A file that is no GGUF stays a path."""
    if names_gguf(name):
        return GgufModel(*preview_gguf(name))
    if path := local_path(name):
        return model_in(Folder(path)) if path.is_dir() else path.absolute()
    if path := downloaded(str(name)):
        with suppress(MTPError):  # a download that was cut short
            check_weights(Folder(path))
            return Folder(path)
    return model_in(Repo(str(name)))


def role_of(source: Source | Path) -> str:
    """One of "model", "head", "drafter" (a block drafter or EAGLE-3) and "other"."""
    if isinstance(source, GgufModel):
        return source.file.role
    if isinstance(source, Path):
        if is_drafter(_owner(source)[2]):
            return "drafter"
        with source.open("rb") as file:  # a safetensors file has a length, and then JSON
            return "head" if file.read(9).endswith(b"{") else "other"
    if is_drafter(config := source.json("config.json")):
        return "drafter"
    if "model_type" in config:
        return "head" if is_head_only(config) else "model"
    return "head" if first_in(source) else "other"


def weight_bytes(source: Source) -> int:
    """About what a model will take in memory. 0 if the Hub does not say."""
    if isinstance(source, GgufModel):
        return source.loaded_bytes()
    sizes = list(map(source.size, weight_files(source)))
    return sum(sizes) - ngram_table_bytes(source) if all(sizes) else 0


def model_bytes(path: Path) -> int:
    return weight_bytes(open_model(path))


def model_fingerprint(path: Path) -> str:
    return fingerprint(read_gguf(path).parts) if path.is_file() else weights_fingerprint(path)


def named_head(name: Name) -> Layout:
    """The head in a file, a folder or a Hub repo."""
    if (layout := _head_in(name)) is None:
        raise MTPError(f"{name} holds no MTP head; name a head's file, folder or repo with --head")
    return layout


def read_head(name: Name) -> StoredHead:
    return read_layout(named_head(name))


class NamedDrafters(NamedTuple):
    head: Name | None = None
    drafter: Name | None = None
    model: Name | None = None


def sort_drafters(head: Name | None, draft_model: Name | None, target: Config) -> NamedDrafters:
    """Either option takes any kind of drafter."""
    kinds = {} if head is None else {_kind_of_head(head, target): head}
    if draft_model is not None:
        kind = role if (role := role_of(preview(draft_model))) != "other" else "model"
        if kind in kinds:
            raise MTPError("--head and --draft-model name the same kind of drafter; leave one out")
        kinds[kind] = draft_model
    return NamedDrafters(**kinds)


def _kind_of_head(name: Name, target: Config) -> str:
    """A whole checkpoint stands for its head. Only a smaller model with none is a draft model."""
    if _held_head(name):
        return "head"
    if (role := role_of(source := preview(name))) != "model" or isinstance(source, Path):
        return role if role == "drafter" else "head"
    smaller = (0, 0) < _sizes(source.json("config.json")) < _sizes(target)
    return "model" if smaller and not first_in(source) else "head"


def _sizes(config: Config) -> tuple[int, ...]:
    sizes = map(text_config(config).get, ("hidden_size", "num_hidden_layers"))
    return tuple(size if isinstance(size, int) else 0 for size in sizes)


def _head_in(name: Name) -> Layout | None:
    if layout := _held_head(name):
        return layout
    source = preview(name)
    return in_file(*_owner(source)) if isinstance(source, Path) else first_in(source)


def _held_head(name: Name) -> Layout | None:
    """A safetensors head in a folder, or of a repo that is on this machine already."""
    if (path := expanded(name)).is_dir():
        return None if role_of(Folder(path)) == "drafter" else first_in(Folder(path))
    return None if path.exists() or not is_repo_name(str(name)) else on_this_machine(str(name))


def _owner(path: Path) -> tuple[Folder, str, Config]:
    """The folder of a file, its name there, and the config of the checkpoint that it belongs to."""
    for folder in map(Folder, path.parents[:2]):
        file, config = path.relative_to(folder.path).as_posix(), {}
        with suppress(MTPError, OSError):  # it may be any program's config.json
            config = folder.json("config.json")
        describes = "model_type" in config or is_drafter(config)
        if describes and (is_shard(file) or file in side_files(config)):
            return folder, file, config
    return Folder(path.parent), path.name, {}
