"""Finds, fetches and reads the files of a drafter that has a checkpoint of its own."""

import re
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple, TypeVar

from ..errors import MTPError
from ..files import atomic_path, readable_size
from .config import Config
from .fetch import folder_for
from .folder import Folder, check_weights, read_tensors, target_tensors
from .gguf.architectures import config_of
from .gguf.file import read_gguf
from .gguf.find import find_gguf, model_name, names_gguf
from .gguf.model import GgufModel
from .heads import StoredHead
from .hub import downloaded, locate
from .layouts import Source
from .lineage import CARD, read_card
from .opening import weight_bytes
from .repo import Repo

MASK_FILE = "mask_embedding.safetensors"
T = TypeVar("T")

# By the name of the model that each was trained for. Where there are several, the one that is
# reported to accept the most.
PUBLISHED = {
    "Qwen3.8-27B": "z-lab/Qwen3.8-27B-DFlash2",
    **{name: f"incoai/{name}-DFlash2" for name in ("Qwen3.6-35B-A3B", "Qwen3.8-Flash-Next")},
    **{
        name: f"z-lab/{name}-DFlash"
        for name in (
            *(f"Qwen3.5-{size}" for size in ("4B", "9B", "27B", "35B-A3B", "122B-A10B")),
            *("Qwen3.6-27B", "Qwen3-Coder-Next", "gemma-4-26B-A4B-it", "gemma-4-31B-it"),
        )
    },
    **{f"Qwen3-{n}B": f"deepseek-ai/dspark_qwen3_{n}b_block7" for n in (4, 8, 14)},
    "Qwen3-Coder-30B-A3B-Instruct": "z-lab/Qwen3-Coder-30B-A3B-DFlash",
    "gemma-4-12B-it": "deepseek-ai/dspark_gemma4_12b_block7",
    "Llama-3.1-8B-Instruct": "z-lab/LLaMA3.1-8B-Instruct-DFlash-UltraChat",
    "MiniMax-M3": "Inferact/MiniMax-M3-EAGLE3",
    "MiniCPM5-2B": "openbmb/MiniCPM5-2B-DSpark",
}
# What a conversion adds to a model's name.
_GGUF_TYPE = r"i?q\d(_([01ksml]|nl|x+[sl]))*"
_FORMATS = rf"([-_.](mlx|\d+-?bits?|(b?f|fp|mxfp|nvfp)\d+|dwq|mtp|optiq|gguf|ud|{_GGUF_TYPE}))*"


@dataclass(frozen=True)
class StoredDrafter(StoredHead):
    kind, flag = "drafter", "--draft-model"


class Published(NamedTuple):
    repo: str

    @property
    def folder(self) -> Path | None:
        """Its download in the Hub's cache, if that is whole."""
        with suppress(MTPError):
            if folder := downloaded(self.repo):
                check_weights(Folder(folder))
                return folder
        return None

    @property
    def size(self) -> int | None:
        """Of its weights, or None if the Hub cannot say. The Hub is asked only once."""
        if folder := self.folder:
            return weight_bytes(Folder(folder))
        note = folder_for(self.repo) / "size"
        with suppress(OSError, ValueError):
            return int(note.read_text())
        size = None
        with suppress(MTPError, OSError):
            if size := weight_bytes(Repo(self.repo)) or None:
                note.parent.mkdir(parents=True, exist_ok=True)
                with atomic_path(note) as partial:
                    partial.write_text(str(size))
        return size

    def __str__(self) -> str:
        return f"{self.repo} ({readable_size(size)})" if (size := self.size) else self.repo


def published_drafter(model: Source) -> Published | None:
    """By name, since models of one shape differ only in their weights."""
    if isinstance(model, Folder):
        names = [model.repo or model.path.resolve().name, *read_card(model.path / CARD).sources]
    else:
        names = [model_name(model.path.name) if isinstance(model, GgufModel) else str(model)]
    for name in names:
        for trained_for, repo in PUBLISHED.items():
            if re.search(rf"(^|/|Meta-){re.escape(trained_for)}{_FORMATS}$", name, re.I):
                return Published(repo)
    return None


def read_drafter(name: str | Path, vet: Callable[[Config], T]) -> tuple[T, StoredDrafter]:
    """What `vet` makes of its config, and its lazy tensors. `vet` can refuse before a download."""
    if names_gguf(name):
        gguf = GgufModel(read_gguf(find_gguf(name, None, lambda remote: vet(config_of(remote)))))
        return vet(gguf.config), StoredDrafter(name, gguf.tensors(), None, None)
    files = ["config.json", "model*.safetensors", MASK_FILE]
    path = locate(name, files, None, lambda own, _: vet(own))
    folder = Folder(path.parent if path.is_file() else path)
    config = vet(folder.json("config.json"))
    check_weights(folder)
    tensors = {k.removeprefix("model."): t for k, t in target_tensors(folder.path).items()}
    if folder.has(MASK_FILE):  # its one tensor has no agreed name
        for row in read_tensors(folder.path / MASK_FILE).values():
            tensors["mask_embedding"] = row
    return config, StoredDrafter(name, tensors, None, None)
