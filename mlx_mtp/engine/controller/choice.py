"""What the controller chooses between."""

from typing import NamedTuple


class Choice(NamedTuple):
    drafter: str | None
    depth: int


PLAIN = Choice(None, 0)
