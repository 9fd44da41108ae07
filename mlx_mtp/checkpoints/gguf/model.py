"""A GGUF, seen as the checkpoint that it was converted from."""

from dataclasses import dataclass
from functools import cached_property
from pathlib import Path

import mlx.core as mx

from ..config import Config
from ..names import folder_of, repo_of
from .config import config_of, generation_config_of
from .file import Gguf
from .tensors import Plan, plan, planned_bytes, read_planned


@dataclass(frozen=True, eq=False)
class GgufModel:
    file: Gguf
    # For a model on the Hub, the head's file. A local one's is looked for beside it.
    remote_head: Gguf | None = None

    def __str__(self) -> str:
        return str(self.file)

    @property
    def path(self) -> Path:
        return self.file.path

    @property
    def repo(self) -> str | None:
        return repo_of(folder_of(self.path))

    @cached_property
    def config(self) -> Config:
        return config_of(self.file)

    def json(self, name: str) -> Config:
        """What a checkpoint's folder would hold under that name."""
        if name == "generation_config.json":
            return generation_config_of(self.file)
        return self.config if name == "config.json" else {}

    def plan(self, head: bool = False) -> Plan:
        return plan(self.file, self.config, head)

    def loaded_bytes(self, head: bool = False) -> int:
        """What the model, or its head, takes in memory."""
        return planned_bytes(self.plan(head), self.config)

    def read_head(self) -> dict[str, mx.array]:
        return read_planned(self.plan(head=True), self.config, "MTP head")
