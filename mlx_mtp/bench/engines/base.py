"""What every engine is asked, and what it answers."""

from dataclasses import dataclass, field
from typing import Any, Protocol

from .child import Child


@dataclass(frozen=True)
class Job:
    prompts: list[list[int]]  # one for each client. They are all sent at once
    max_tokens: int
    ends: list[int]  # the model's end tokens
    options: dict[str, Any]  # sampling and cache keywords of `stream_generate`

    @property
    def context(self) -> int:
        """The most tokens that one request may hold."""
        return max(map(len, self.prompts)) + self.max_tokens


@dataclass
class Outcome:
    replies: list[list[int]]
    first_seconds: float  # until the caller has the first token, or a batch is prefilled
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
