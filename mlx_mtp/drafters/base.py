"""What the loop asks of a drafter."""

from collections.abc import Sequence

import mlx.core as mx

from ..cache import Caches
from ..models import DraftOutput, Target
from ..sampling import Pick, Sampler


class Drafter:
    """Guesses the tokens of one sequence. No guess, however wrong, can change the text."""

    name: str

    def prefill(self, hidden: mx.array | None, following: list[int]) -> None:
        """Take the model's states for a chunk of the prompt, and the token after each."""

    def read(self, hidden: mx.array | None, picks: Sequence[Pick]) -> None:
        """Take a pass's states, and the model's pick after each row that is kept."""
        raise NotImplementedError

    def odds(self) -> Sequence[float] | None:
        """For each draft it could make now, the chance of being right if those before it are.

        None from a drafter that can always draft, and whose odds only verifying shows.
        """
        return None

    def propose(self, depth: int) -> mx.array:
        """`depth` guesses at what follows the last pick, as uint32. They may be lazy."""
        raise NotImplementedError

    def leave(self, caches: Caches) -> None:
        """The sequence has ended, and its settled `caches` may begin another."""


class MtpDrafter(Drafter):
    """Drafts with the head that was loaded with the model."""

    name = "mtp"

    def __init__(
        self, target: Target, sampler: Sampler, caches: Caches, prompt: Sequence[int]
    ) -> None:
        self._target, self._sampler, self._caches = target, sampler, caches

    @staticmethod
    def rehearse(
        target: Target, caches: Caches, hidden: mx.array
    ) -> tuple[mx.array, list[DraftOutput]]:
        """Build a draft step's graph on a pass's `hidden`, so that its kernels can be checked.

        Returns the state that is scored, and a matrix of each shape that may score it.
        """
        raise NotImplementedError
