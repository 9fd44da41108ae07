"""Our head format: a safetensors file of `mtp.*` tensors whose metadata says how to read them."""

import json
from dataclasses import dataclass, field

from ..errors import MTPError
from .config import Config
from .folder import parse_json

VERSION_KEY = "mlx_mtp_head"
VERSIONS = ("1", "2")  # the last is written; it added the copy rows
PREFIX, COPY_ROWS = "mtp.", "copy_rows"
_NORMS = {True: "shifted", False: "raw", None: "unknown"}


@dataclass(frozen=True)
class Facts:
    """What a head's tensors do not tell."""

    shifted: bool | None = None  # whether the norms hold whole gains; None if the files do not tell
    config: Config | None = None  # a Gemma assistant's own, or that of DeepSeek-V4's DSpark
    made_for: dict[str, int] = field(default_factory=dict)  # the sizes of its model

    def as_metadata(self, source: str, commit: str | None = None) -> dict[str, str]:
        metadata = {
            "format": "mlx",
            VERSION_KEY: VERSIONS[-1],
            "source": source,
            "commit": commit,
            "norms": _NORMS[self.shifted],
            "config": self.config and json.dumps(self.config),
            "made_for": json.dumps(self.made_for),
        }
        return {key: value for key, value in metadata.items() if isinstance(value, str)}


def read_facts(metadata: dict[str, str], where: str) -> Facts | None:
    """None for a file that is not in our format."""
    if VERSION_KEY not in metadata:
        return None
    if metadata[VERSION_KEY] not in VERSIONS:
        raise MTPError(f"{where} is in a newer head format; upgrade mlx-mtp")
    config, made_for = (
        parse_json(metadata.get(key, "{}").encode(), f"the {key} in {where}")
        for key in ("config", "made_for")
    )
    shifted = {word: state for state, word in _NORMS.items()}.get(metadata.get("norms", ""))
    return Facts(shifted, config or None, made_for)
