"""Everything that decides what a run makes."""

from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any

from ..errors import require_number

MAX_CONTEXT, MAX_BATCH = 16_384, 1024
# Shares of a time budget. Training gets what these leave, and loading the model comes out of it.
DATA_SHARE, SCORING_SHARE, SPEEDUP_SHARE = 0.55, 0.02, 0.08


@dataclass(frozen=True)
class Recipe:
    model: str
    head: str | None = None  # the one to start from
    adapter_path: str | None = None
    data: tuple[Path, ...] = ()
    tokens: int = 2_000_000
    epochs: float = 4.0
    context: int = 512
    batch_size: int = 16
    draft_vocab: int | None = None
    seed: int = 0

    def __post_init__(self) -> None:
        require_number("--tokens", self.tokens, 1, whole=True)
        require_number("--epochs", self.epochs, 0.01, 1000)
        require_number("--context", self.context, 32, MAX_CONTEXT, whole=True)
        require_number("--batch-size", self.batch_size, 2, MAX_BATCH, whole=True)
        if self.draft_vocab is not None:
            require_number("--draft-vocab", self.draft_vocab, 2, whole=True)

    def record(self) -> dict[str, Any]:
        """For a folder that may be published, so a local path is given by its last name."""
        sources = {key: _named(getattr(self, key)) for key in ("model", "head", "adapter_path")}
        return asdict(self) | sources | {"data": [file.name for file in self.data]}


def _named(source: str | None) -> str | None:
    if source is None or not (path := Path(source).expanduser()).exists():
        return source
    return path.absolute().name
