"""What the engine asks of a drafter, and what a drafter may use of a request."""

from collections.abc import Callable, Sequence
from enum import IntEnum
from typing import Any, NamedTuple, Protocol

import mlx.core as mx
import mlx.nn as nn

from ..cache import Caches, DrafterCache
from ..checkpoints import Config, StoredHead
from ..estimates import DraftCost
from ..models import EMBEDDING, FINAL, Hidden, Target
from ..models.family import Family
from ..sampling import Sampler
from .draft import Branches, Draft


class DraftRequest(Protocol):
    target: Target
    tokenizer: Any
    prompt: list[int]
    options: Any
    sampler: Sampler
    caches: Caches
    drafters: dict[str, "Drafter"]
    state: dict[str, Any]  # each drafter's own, by its name
    known_tokens: list[int]  # `tokens`, less any that the device is still computing
    position: int  # how many of the tokens the model has read
    offset: int  # the tokens before these, which the caller's `prompt_cache` holds

    @property
    def tokens(self) -> list[int]:
        """The prompt and the reply so far. This waits for the device."""


class TreeBudget(NamedTuple):
    """What a tree may spend. A price is the tokens that the time would give if spent otherwise."""

    prices: Sequence[float]  # of verifying 1, 2, ... drafts, up to the most that are allowed
    step_price: float  # of one more pass of the drafter
    sharpness: float  # multiplies the drafter's scores before their softmax


class NamedLayer(IntEnum):
    """States that leave no numbered layer."""

    EMBEDDING = EMBEDDING  # what enters the first one
    FINAL = FINAL  # what leaves the last norm


class Drafter:
    """Guesses how texts go on. No guess, however wrong, can change them.

    Only `propose` is required. A drafter serves many requests, so what it knows of one goes into
    `request.state[self.name]`.
    """

    EMBEDDING, FINAL = NamedLayer.EMBEDDING, NamedLayer.FINAL

    name = "custom"
    layers: Sequence[int] = ()  # whose hidden states it reads from the model
    max_depth: int | None = None
    cost = DraftCost(per_step=0.05)  # the controller measures the real one

    def start(self, request: DraftRequest) -> None:
        """The request is about to be read, from `request.position` on."""

    def update(self, request: DraftRequest, hidden: Hidden) -> None:
        """Take the model's states for the tokens that it has just read, up to `request.position`.

        This is called after every pass, also while nothing is drafted, so leave work to `propose`.
        """

    def propose(
        self, requests: Sequence[DraftRequest], depths: Sequence[int]
    ) -> Sequence[Draft | Sequence[int] | Sequence[Sequence[int]]]:
        """For each request, up to so many tokens to follow its text, or several such guesses."""
        raise NotImplementedError

    def close(self, request: DraftRequest) -> None:
        """The request has ended."""

    # The rest lets the controller choose better, and spares work. A user's drafter is not asked.

    can_score = can_branch = False

    @property
    def owner(self) -> object:
        """Its weights. Requests whose drafters have one owner are drafted for together."""
        return type(self)

    def chances(self, request: DraftRequest) -> Sequence[float] | None:
        """For each token that it could draft now, the chance of being right if those before are.

        None from a drafter that can always draft, and whose acceptance has to be learnt.
        """
        return None

    def guesses(self, request: DraftRequest, count: int) -> mx.array:
        """If it `can_score`: what it would have guessed for each of up to `count` last tokens."""
        raise NotImplementedError

    def branches(self, request: DraftRequest, budget: TreeBudget) -> Branches:
        """If it `can_branch`: the likeliest ways for the text to go on."""
        raise NotImplementedError

    def catch_up(self, request: DraftRequest) -> list[Any]:
        """Read a chunk of the prompt that the model has read. Returns what to evaluate, in turn."""
        return []

    def snapshot(self, request: DraftRequest) -> DrafterCache | None:
        """What it has read, for another request to go on from. It may be asked in mid-text."""
        return None

    def restore(self, request: DraftRequest, cache: DrafterCache) -> None:
        """After `start`: go on from a snapshot, which ends before the next `update`'s rows."""


class Format(NamedTuple):
    """How to load a kind of drafter that has a checkpoint of its own, and reads the model's layers.

    Its config has the `taps` that it reads, their `width`, the `vocab_size` and `output_size` of a
    `DraftNetwork`, and `kv_width`, the size of a token's keys in all its layers.
    """

    # From its config.json, its name and the model's config. None if it is of another kind.
    read_config: Callable[[Config, str, Config], Any]
    # From that config, its tensors, the model and the model's config: a lazy `DraftNetwork`.
    build: Callable[[Any, StoredHead, Target, Config], nn.Module]
    family: Family  # puts the network on the kernels
    drafter: Any  # a class of `Drafter`, which takes the network
