"""The folder of an unfinished run, from which a rerun resumes."""

import hashlib
import json
import shutil
import time
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import asdict, dataclass
from functools import lru_cache
from itertools import islice
from pathlib import Path
from typing import Any

import mlx.core as mx
from mlx.utils import tree_flatten, tree_unflatten

from ..checkpoints import Folder
from ..errors import MTPError
from ..files import atomic_path, locked_folder
from .dataset import save_arrays
from .prompts import read_prompts
from .recipe import Recipe

FORMAT_VERSION = 1
SAVE_EVERY = 30.0  # seconds
RUN, CHECKPOINT = "run.json", "checkpoint.safetensors"
# A run may go on for longer or shorter than was first asked.
ADJUSTABLE = ("tokens", "epochs")
AFRESH = "delete that folder to start afresh"


@dataclass
class Progress:
    prompts: int = 0
    answering_seconds: float = 0.0
    learning_seconds: float = 0.0
    updates: int = 0


class Workspace:
    def __init__(self, folder: Path, recipe: Recipe) -> None:
        self.folder, self._recipe = folder, recipe.record()
        self._inputs = dict[str, str]()
        self._data_digest = lru_cache(1)(lambda used: _digest(recipe.data, used))
        self.progress, self._saved_at = Progress(), time.monotonic()
        if (folder / RUN).exists():
            self._resume()
        elif any(folder.iterdir()):
            raise MTPError(f"{folder} is in the way; move it, or give --out another name")
        self.save()

    @property
    def save_is_due(self) -> bool:
        return time.monotonic() - self._saved_at >= SAVE_EVERY

    def require_same(self, **fingerprints: str) -> None:
        """The recipe has only names, and the files behind a name may have changed since."""
        for flag, now in fingerprints.items():
            if self._inputs.setdefault(flag, now) != now:
                raise MTPError(
                    f"what --{flag.replace('_', '-')} names has changed since the run in "
                    f"{self.folder} began; put it back, or {AFRESH}"
                )

    def save(self, arrays: dict[str, Any] | None = None) -> None:
        if arrays:
            save_arrays(self.folder / CHECKPOINT, dict(tree_flatten(arrays)))
        run = {"format": FORMAT_VERSION, "recipe": self._recipe, "progress": asdict(self.progress)}
        run["inputs"] = self._inputs | {"data": self._data_digest(self.progress.prompts)}
        with atomic_path(self.folder / RUN) as partial:
            partial.write_text(json.dumps(run, indent=2))
        self._saved_at = time.monotonic()

    def saved_arrays(self) -> dict[str, Any] | None:
        file = self.folder / CHECKPOINT
        return tree_unflatten(mx.load(str(file))) if file.exists() else None  # type: ignore[arg-type]

    def _resume(self) -> None:
        try:
            run = json.loads((self.folder / RUN).read_bytes())
            if run["format"] != FORMAT_VERSION:
                raise MTPError(f"{self.folder} is in a newer format; upgrade mlx-mtp, or {AFRESH}")
            self.progress, began = Progress(**run["progress"]), dict(run["recipe"])
            self._inputs = dict(run.get("inputs", {}))
        except (json.JSONDecodeError, UnicodeError, KeyError, TypeError):
            raise MTPError(f"{self.folder / RUN} is damaged; {AFRESH}") from None
        for key, value in self._recipe.items():
            if key not in ADJUSTABLE and began.get(key) != value:
                raise MTPError(
                    f"the run in {self.folder} began with --{key.replace('_', '-')} "
                    f"{began.get(key)}, not {value}; use the same, or {AFRESH}"
                )
        self.require_same(data=self._data_digest(self.progress.prompts))
        for file in sorted(self.folder.glob("[!.]*.safetensors")):
            try:
                Folder(self.folder).header(file.name)
            except MTPError:
                raise MTPError(
                    f"{file} is cut off; delete it, and its work is done again"
                ) from None
        if not (self.folder / CHECKPOINT).exists():
            self.progress.updates, self.progress.learning_seconds = 0, 0.0


def _digest(data: Sequence[Path], used: int) -> str:
    """Of only the prompts used so far, so that a later line which proves bad can be corrected."""
    digest = hashlib.sha256()
    for _, prompt in islice(read_prompts(data), used):
        digest.update(json.dumps(prompt).encode())
    return digest.hexdigest()[:16]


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
