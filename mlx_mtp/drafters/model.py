"""Drafts with a smaller model that has the same vocabulary."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, Self

import mlx.core as mx
from mlx.utils import tree_flatten

from ..cache import DrafterCache
from ..errors import MTPError
from ..models import Hidden, Segment, Target
from ..sampling import Sampler, Token
from .base import DraftCost, Drafter

CHUNK = 512  # tokens read in one pass
MAX_STEP_TOKENS = 8  # beyond this, the unread tokens get a pass of their own, without logits
MAX_CATCH_UP = 1024  # tokens; reading more would stall the batch, so those before are skipped
MAX_PADDING = 1024  # by which the output layers of models with one vocabulary may differ
MIN_AGREEMENT = 0.98  # of the ids compared; the last ones of a family's vocabulary vary


class ModelDrafter(Drafter):
    """Its caches hold only committed tokens. A chain of drafts runs on a fork that is dropped.

    So nothing rolls back, and any model can draft, even one whose state cannot be taken back.
    """

    name = "model"

    def __init__(
        self,
        target: Target,
        draft: Target,
        sampler: Sampler,
        prompt: Sequence[int],
        start: int,
        prompt_cache: list[Any] | None = None,
    ) -> None:
        """`prompt` begins at position `start`. A caller's `prompt_cache` holds what precedes it."""
        require_same_vocabulary(target, draft)
        self.cost = DraftCost(per_token=min(1.0, 0.02 + _size(draft) / _size(target)))
        self._draft, self._sampler, self._vocab_size = draft, sampler, target.vocab_size
        self._borrowed = bool(prompt_cache)
        self._caches = draft.caches(prompt_cache) if prompt_cache else draft.fresh_caches()
        self._text, self._start = list(prompt), start
        self._last: Token | None = None  # follows `_text`, and may still be on its way
        self._read = self._prefilled = 0  # tokens of the text in its caches, and in the target's

    def restore(self, cache: DrafterCache | None, position: int) -> None:
        self._prefilled = position - self._start
        if cache and cache.owner is self._draft.model and not self._borrowed:
            self._caches.restore(cache.kv, cache.states)
            self._read = max(0, cache.length - self._start)
        self._skip_towards(self._prefilled)

    def snapshot(self) -> DrafterCache | None:
        if self._borrowed:
            return None
        caches, length = self._caches, self._start + self._read
        return DrafterCache(self._draft.model, length, caches.kv(), caches.states())

    def close(self, tokens: list[int]) -> None:
        if self._borrowed:
            self._text = tokens
            self._read_to(len(tokens))
            self._caches.settle()

    def prefill(self, hidden: Hidden, following: list[int]) -> None:
        self._prefilled += len(following)
        self._read_to(self._prefilled)

    def update(self, hidden: Hidden, tokens: Sequence[Token]) -> None:
        self._text += [token.id for token in (self._last, *tokens[:-1]) if token]
        self._last = tokens[-1]

    @classmethod
    def propose(cls, drafters: Sequence[Self], depths: Sequence[int]) -> list[mx.array]:
        """Each step is one pass for all the requests that draft so deep, and none is waited for."""
        draft = drafters[0]._draft
        inputs = [drafter._unread() for drafter in drafters]
        caches = [drafter._caches for drafter in drafters]
        drafts: list[list[mx.array]] = [[] for _ in drafters]
        for step in range(max(depths)):
            active = [index for index, depth in enumerate(depths) if step < depth]
            for index in active:
                if step == 1:
                    caches[index] = caches[index].fork(draft.takes_tails)
                caches[index].begin(len(inputs[index]), provisional=False)
            outputs = draft.forward([Segment(inputs[index], caches[index]) for index in active])
            for index, (logits, _) in zip(active, outputs, strict=True):
                assert logits is not None
                caches[index].commit(len(logits))
                inputs[index] = drafters[index]._sample(logits, drafts[index])
                drafts[index].append(inputs[index])
            mx.async_eval([inputs[index] for index in active])  # it runs while the next is built
        return [mx.concatenate(tokens) for tokens in drafts]

    def _sample(self, logits: mx.array, drafts: list[mx.array]) -> mx.array:
        if logits.shape != (1, min(logits.shape[1], self._vocab_size)):
            logits = logits[-1:, : self._vocab_size]
        return self._sampler.draft_token_from(logits, None, drafts)

    def _unread(self) -> mx.array:
        """The tokens for the first draft's pass, which is to commit them."""
        assert self._last is not None
        self._text.append(self._last.id)
        self._last = None
        self._skip_towards(len(self._text))
        if len(self._text) - self._read > MAX_STEP_TOKENS:
            self._read_to(len(self._text) - 1)
        return self._take(len(self._text))

    def _skip_towards(self, end: int) -> None:
        if not self._borrowed:  # a caller's cache must hold every token
            self._read = max(self._read, end - MAX_CATCH_UP)

    def _read_to(self, end: int) -> None:
        while self._read < end:
            tokens = self._take(min(end, self._read + CHUNK))
            self._caches.begin(len(tokens), provisional=False)
            self._draft.forward([Segment(tokens, self._caches, needs_logits=False)])
            self._caches.commit(len(tokens))
            self._caches.evaluate()

    def _take(self, end: int) -> mx.array:
        ids, self._read = self._text[self._read : end], end
        last = self._draft.vocab_size - 1  # the target may have tokens that this model lacks
        return mx.array([min(token, last) for token in ids], mx.uint32)


def require_same_vocabulary(target: Target, draft: Target) -> None:
    ours, theirs = target.attachment.vocabulary, draft.attachment.vocabulary
    same = [a == b for a, b in zip(ours, theirs, strict=False)]
    padding = abs(target.vocab_size - draft.vocab_size)
    if padding > MAX_PADDING or sum(same) < MIN_AGREEMENT * len(same):
        raise MTPError(
            f"the draft model has another vocabulary than the model ({draft.vocab_size:,} tokens "
            f"against {target.vocab_size:,}); name a smaller model of the same family"
        )


@dataclass
class _Size:
    nbytes: int = 0


def _size(target: Target) -> int:
    size = target.attachment.shared(_Size)
    if not size.nbytes:
        size.nbytes = sum(a.nbytes for a in dict(tree_flatten(target.model.parameters())).values())
    return size.nbytes
