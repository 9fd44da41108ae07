"""What every engine is asked, and what it answers."""

from dataclasses import dataclass, field
from typing import Any, Protocol

from .child import Child


@dataclass(frozen=True)
class Job:
    ids: list[int]
    max_tokens: int
    ends: list[int]  # the model's end tokens
    options: dict[str, Any]  # sampling and cache keywords of `stream_generate`


@dataclass
class Outcome:
    tokens: list[int]
    first_seconds: float  # until the caller has the first token
    rest_seconds: float  # from when that token is known, which may be sooner, until the last
    drafted: int = 0
    accepted: int = 0
    acceptance: list[tuple[int, int]] = field(
        default_factory=list
    )  # by position: accepted, drafted
    mlx_peak_bytes: int = 0


class Engine(Protocol):
    """Making one starts its process and loads the model."""

    child: Child
    weight_bytes: int
    notes: list[str]

    def run(self, job: Job) -> Outcome: ...
