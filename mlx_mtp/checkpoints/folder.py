"""Reads the files of a checkpoint folder, and says plainly what is wrong with them."""

import glob
import json
import os
from abc import ABC, abstractmethod
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Self

import mlx.core as mx

from ..errors import MTPError, first_line
from .config import Config, section
from .header import Header, parse_header
from .holes import require_finished
from .names import INDEX, head_names, is_shard, repo_of, side_files, stays_inside


class Checkpoint(ABC):
    """A model's or a head's files: a `Folder` here, or a `Repo` on the Hub."""

    @property
    @abstractmethod
    def repo(self) -> str | None:
        """Its name on the Hub, if that is known."""

    @property
    @abstractmethod
    def parent(self) -> "Checkpoint": ...

    @abstractmethod
    def subfolder(self, name: str) -> Self: ...

    @abstractmethod
    def shards(self) -> list[str]: ...

    @abstractmethod
    def has(self, file: str) -> bool: ...

    @abstractmethod
    def size(self, file: str) -> int:
        """0 if the Hub does not say."""

    @abstractmethod
    def json(self, file: str) -> Config:
        """The object in `file`, or an empty one if there is no such file."""

    @abstractmethod
    def header(self, file: str) -> Header: ...


@dataclass(frozen=True)
class Folder(Checkpoint):
    path: Path

    def __str__(self) -> str:
        return str(self.path)

    @property
    def repo(self) -> str | None:
        return repo_of(self.path)

    @property
    def parent(self) -> "Folder":
        return Folder(self.path.absolute().parent)

    def subfolder(self, name: str) -> "Folder":
        return Folder(self.path / name)

    def shards(self) -> list[str]:
        return sorted(p.name for p in self.path.iterdir() if is_shard(p.name) and p.is_file())

    def has(self, file: str) -> bool:
        return os.path.isfile(self.path / file)  # noqa: PTH113 (Path's own raises on a long name)

    def size(self, file: str) -> int:
        return (self.path / file).stat().st_size

    def json(self, file: str) -> Config:
        path = self.path / file
        return parse_json(path.read_bytes(), str(path)) if self.has(file) else {}

    def header(self, file: str) -> Header:
        with (self.path / file).open("rb") as stream:
            try:
                return parse_header(lambda start, end: stream.read(end - start), self.size(file))
            except ValueError:
                raise _damaged(self.path / file) from None


def weight_map(checkpoint: Checkpoint) -> dict[str, str]:
    """The index's file for each tensor."""
    listed = section(checkpoint.json(INDEX), "weight_map")
    listed = {name: file for name, file in listed.items() if stays_inside(file)}
    # Some conversions carry their source's index, which names none of their own files.
    return listed if any(map(checkpoint.has, set(listed.values()))) else {}


def weight_files(checkpoint: Checkpoint) -> list[str]:
    """The files that the index names, so that none left by another run is read. Else all shards."""
    listed = set(weight_map(checkpoint).values())
    return sorted(filter(checkpoint.has, listed)) or checkpoint.shards()


def parse_json(text: bytes, where: str) -> Config:
    try:
        content = json.loads(text)
    except (ValueError, RecursionError) as error:
        raise MTPError(
            f"{where} is not JSON ({first_line(error)}); fix or fetch it again"
        ) from None
    if not isinstance(content, dict):
        raise MTPError(f"{where} does not hold a JSON object; fix or fetch it again")
    return content


def read_tensors(path: Path) -> dict[str, mx.array]:
    """A safetensors file's arrays, which are read only when used."""
    require_finished(path, Folder(path.parent).header(path.name).entries)
    try:
        return mx.load(str(path), format="safetensors")  # type: ignore[return-value]
    except (RuntimeError, ValueError):
        raise _damaged(path) from None


def check_model_folder(path: Path) -> None:
    folder = Folder(path)
    if not path.is_dir():
        raise MTPError(f"{path} is a file, but not a GGUF; name a GGUF, or a checkpoint's folder")
    if "model_type" not in folder.json("config.json"):
        raise MTPError(f"{path} has no config.json with a model_type; name a model's folder")
    check_weights(folder)
    for file in weight_files(folder):
        require_finished(path / file, folder.header(file).entries)


def check_weights(folder: Folder) -> None:
    path, config = folder.path, folder.json("config.json")
    if not folder.shards():
        raise MTPError(f"{path} has no model*.safetensors; download its weights")
    present = {name for file in weight_files(folder) for name in folder.header(file).entries}
    listed = weight_map(folder)
    wanted = listed.keys() - head_names(listed, config).keys() - present  # it runs without a head
    if missing := [file for file in {listed[name] for name in wanted} if not folder.has(file)]:
        raise MTPError(f"{path} lacks {min(missing)}; download the model again")


def target_tensors(path: Path) -> dict[str, mx.array]:
    """The model's own tensors, without its head's. They are read only when used."""
    folder = Folder(path)
    config, listed = folder.json("config.json"), weight_map(folder)
    tensors: dict[str, mx.array] = {}
    origins: dict[str, str] = {}
    for file in weight_files(folder):
        held = read_tensors(path / file)
        for name in held.keys() - head_names(held, config, file in side_files(config)).keys():
            if name in origins and listed.get(name) not in (file, origins[name]):
                raise MTPError(
                    f"{origins[name]} and {file} in {path} both hold {name}, and no index says "
                    "which is the model's; move the other away"
                )
            if name not in origins or listed[name] == file:
                tensors[name], origins[name] = held[name], file
    return tensors


@contextmanager
def literally(folder: Path) -> Iterator[Path]:
    """A path to `folder` for mlx-lm, which would take `run[1]` for a pattern that means `run1`."""
    if glob.escape(str(folder)) == str(folder):
        yield folder
        return
    with TemporaryDirectory() as scratch:
        (link := Path(scratch, "model")).symlink_to(folder.absolute())
        yield link


def _damaged(path: Path) -> MTPError:
    return MTPError(f"{path} is cut off or damaged; delete {path.resolve()} and download it again")
