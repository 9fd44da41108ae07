"""The folder of an unfinished run, from which a rerun resumes."""

import json
import shutil
import time
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any

import mlx.core as mx
from mlx.utils import tree_flatten, tree_unflatten

from ..errors import MTPError
from ..files import atomic_path, locked_folder
from .recipe import Recipe

FORMAT_VERSION = 1
SAVE_EVERY = 30.0  # seconds
RUN, CHECKPOINT = "run.json", "checkpoint.safetensors"
# A run may go on for longer or shorter than was first asked.
ADJUSTABLE = ("tokens", "epochs")


@dataclass
class Progress:
    prompts: int = 0
    answering_seconds: float = 0.0
    learning_seconds: float = 0.0
    updates: int = 0


class Workspace:
    def __init__(self, folder: Path, recipe: Recipe) -> None:
        self.folder, self._recipe = folder, recipe.record()
        self.progress, self._saved_at = Progress(), time.monotonic()
        if (folder / RUN).exists():
            self._resume()
        elif any(folder.iterdir()):
            raise MTPError(f"{folder} is in the way; move it, or give --out another name")
        self.save()

    @property
    def save_is_due(self) -> bool:
        return time.monotonic() - self._saved_at >= SAVE_EVERY

    def save(self, arrays: dict[str, Any] | None = None) -> None:
        if arrays:
            with atomic_path(self.folder / CHECKPOINT) as partial:
                mx.save_safetensors(str(partial), dict(tree_flatten(arrays)))
        run = {"format": FORMAT_VERSION, "recipe": self._recipe, "progress": asdict(self.progress)}
        with atomic_path(self.folder / RUN) as partial:
            partial.write_text(json.dumps(run, indent=2))
        self._saved_at = time.monotonic()

    def saved_arrays(self) -> dict[str, Any] | None:
        file = self.folder / CHECKPOINT
        return tree_unflatten(mx.load(str(file))) if file.exists() else None  # type: ignore[arg-type]

    def _resume(self) -> None:
        afresh = "delete that folder to start afresh"
        try:
            run = json.loads((self.folder / RUN).read_text())
            if run["format"] != FORMAT_VERSION:
                raise MTPError(f"{self.folder} is in a newer format; upgrade mlx-mtp, or {afresh}")
            self.progress, began = Progress(**run["progress"]), dict(run["recipe"])
        except (json.JSONDecodeError, UnicodeError, KeyError, TypeError):
            raise MTPError(f"{self.folder / RUN} is damaged; {afresh}") from None
        for key, value in self._recipe.items():
            if key not in ADJUSTABLE and began.get(key) != value:
                raise MTPError(
                    f"the run in {self.folder} began with --{key.replace('_', '-')} "
                    f"{began.get(key)}, not {value}; use the same, or {afresh}"
                )
        for leftover in self.folder.glob(".*.safetensors"):  # of a kill while it was being written
            leftover.unlink()


@contextmanager
def workspace(out: Path, recipe: Recipe) -> Iterator[Workspace]:
    """Beside `out`. It is deleted if the block ends well, or before there is any work in it."""
    folder = out.with_name(f"{out.name}.partial")
    with locked_folder(folder):
        opened = Workspace(folder, recipe)
        try:
            yield opened
        except BaseException:
            if not any(folder.glob("*.safetensors")):
                shutil.rmtree(folder)
            raise
        shutil.rmtree(folder)
