"""What the engine asks of a drafter."""

from collections.abc import Sequence
from typing import ClassVar, NamedTuple, Self

import mlx.core as mx

from ..cache import Caches, DrafterCache
from ..models import FINAL, Hidden, Target
from ..sampling import Sampler, Token


class DraftCost(NamedTuple):
    """A first estimate, in plain passes of the target. The controller measures the real one."""

    per_step: float = 0.0
    per_token: float = 0.0


class Drafter:
    """Guesses the tokens of one request, whose drafting state it holds.

    No draft, however wrong, can change the text. Weights belong to the loaded model, not here.
    """

    name: ClassVar[str]
    layers: tuple[int, ...] = ()  # whose hidden states it reads from the target
    cost = DraftCost()

    def prefill(self, hidden: Hidden, following: list[int]) -> None:
        """Take the target's states for a chunk of the prompt, and the token after each."""

    def update(self, hidden: Hidden, tokens: Sequence[Token]) -> None:
        """Take a pass's states, and the target's token after each position that was committed.

        `hidden` may go on past them. The last token may still be on its way from the device, and
        waiting for it would stall plain decoding, so leave real work to `propose`.
        """
        raise NotImplementedError

    def acceptance(self) -> Sequence[float] | None:
        """For each token it could draft now, the chance of being right if those before it are.

        None from a drafter that can always draft, and whose acceptance only verifying shows.
        """
        return None

    @property
    def max_depth(self) -> int | None:
        """The most tokens that it drafts at a time, if it has a limit of its own."""
        return None

    @classmethod
    def propose(cls, drafters: Sequence[Self], depths: Sequence[int]) -> list[mx.array]:
        """For each request of a batch, so many tokens to follow its last one, as lazy uint32."""
        raise NotImplementedError

    def snapshot(self) -> DrafterCache | None:
        """What it has been given so far, for another request to go on from.

        It is called between passes, also in mid-text, and must leave the drafter able to go on.
        """
        return None

    def restore(self, cache: DrafterCache | None, position: int) -> None:
        """Start at `position` of the text, with a snapshot that ends there or before it."""

    def close(self, tokens: list[int]) -> None:
        """The request has ended, and left these `tokens` in the caller's `prompt_cache`."""


class MtpDrafter(Drafter):
    """Drafts with the head that was loaded with the model."""

    name = "mtp"
    layers = (FINAL,)
    cost = DraftCost(per_token=0.06)

    def __init__(
        self, target: Target, sampler: Sampler, caches: Caches, prompt: Sequence[int]
    ) -> None:
        self._target, self._sampler = target, sampler
