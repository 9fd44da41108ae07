"""Lists a folder of models, as llama.cpp, LM Studio or mlx-lm's conversions leave them."""

import logging
from collections.abc import Iterator
from pathlib import Path

from ..errors import MTPError, first_line
from .folder import Folder
from .gguf.file import PART
from .gguf.find import Shelf
from .mtplx import PAIR
from .opening import role_of

log = logging.getLogger("mlx_mtp")

MAX_DEPTH = 3  # LM Studio's publisher/model, and a folder for each quantisation below that


def list_models(root: Path) -> dict[str, Path]:
    """Each model under its path from `root`. A folder's only GGUF takes the folder's name."""
    models: dict[str, Path] = {}
    for name, path in _walk(root, MAX_DEPTH):
        for place in (name, path):  # a GGUF's name may be taken by a checkpoint beside it
            key = root.resolve().name if place == root else place.relative_to(root).as_posix()
            if models.setdefault(key, path) == path:
                break
    if not models:
        raise MTPError(f"{root} holds no model; name a folder of checkpoints or GGUF files")
    return dict(sorted(models.items()))


def _walk(folder: Path, depth: int) -> Iterator[tuple[Path, Path]]:
    """The path that names each model, and the one that loads it."""
    try:
        entries = sorted(path for path in folder.iterdir() if not path.name.startswith("."))
        checkpoint, shelf = Folder(folder), Shelf.of(folder)
        is_model = bool(checkpoint.shards()) and role_of(checkpoint) == "model"
    except (OSError, MTPError) as error:
        log.warning("warning: %s is left out: %s", folder, first_line(error))
        return
    if is_model or checkpoint.has(PAIR):
        yield folder, folder
    if checkpoint.has(PAIR):  # a model and its assistant, which load together
        return
    for entry in entries if depth else ():
        if entry.is_dir():
            yield from _walk(entry, depth - 1)
    files = shelf.models(shelf.names)
    for file in files:
        alone = len(files) == 1 and depth < MAX_DEPTH and not is_model
        yield folder if alone else folder / Path(PART.sub(".gguf", file)).stem, folder / file
