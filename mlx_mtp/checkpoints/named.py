"""The head that the user named."""

from contextlib import suppress
from pathlib import Path

from ..errors import MTPError
from .folder import Folder
from .gguf.find import find_gguf, names_gguf
from .heads import StoredHead, read_layout
from .layouts import Layout, in_file, in_gguf_file
from .names import is_shard, local_path, side_files
from .search import first_in, head_of_repo


def named_head(name: str | Path) -> Layout:
    """The head in a file, a folder or a Hub repo."""
    if names_gguf(name):
        layout = in_gguf_file(find_gguf(name))
    elif (path := local_path(name)) is None:
        layout = head_of_repo(str(name))
    else:
        layout = first_in(Folder(path)) if path.is_dir() else _in_named_file(path.absolute())
    if layout is None:
        raise MTPError(f"{name} holds no MTP head; name a head's file, folder or repo with --head")
    return layout


def read_head(name: str | Path) -> StoredHead:
    return read_layout(named_head(name))


def _in_named_file(path: Path) -> Layout | None:
    """If it is one of a checkpoint's own files, that checkpoint's config applies to it."""
    for folder in map(Folder, path.parents[:2]):
        file, config = path.relative_to(folder.path).as_posix(), {}
        with suppress(MTPError, OSError):  # it may be any program's config.json
            config = folder.json("config.json")
        if "model_type" in config and (is_shard(file) or file in side_files(config)):
            return in_file(folder, file, config)
    return in_file(Folder(path.parent), path.name, {})
