"""Drafts with the model's MTP head."""

from collections.abc import Sequence
from typing import Any
from weakref import WeakKeyDictionary

import mlx.core as mx
from mlx_lm.models.cache import KVCache

from ..cache import Caches, HeadCache
from ..checkpoints import COPY_ROWS
from ..kernels import SamplingParams, TailCache
from ..models import DraftOutput, Head, Target, weight_of
from ..sampling import Pick, Sampler
from .base import MtpDrafter
from .copying import Copier

MAX_BACKLOG = 256  # passes held unread while nothing is drafted
MAX_STEP_ROWS = 4  # beyond this, only the last row goes through the whole layer

# Token ids run roughly from common to rare, so the first rows of a large output matrix serve most
# text at a fraction of the cost. Text that strays beyond them more often gets the whole matrix.
COMMON_TOKENS = 65536
MAX_RARE_SHARE, RARE_SHARE_MEMORY = 0.05, 64

# The head and its cache, by the last cache of a caller's prompt_cache.
_left_behind: WeakKeyDictionary[Any, tuple[Head, HeadCache]] = WeakKeyDictionary()


class HeadDrafter(MtpDrafter):
    """Row `i` of the head's cache comes from the model's state at `i` and the token at `i + 1`."""

    def __init__(
        self, target: Target, sampler: Sampler, caches: Caches, prompt: Sequence[int]
    ) -> None:
        super().__init__(target, sampler, caches, prompt)
        assert isinstance(target.attachment.head, Head)
        self._head = target.attachment.head
        head, cache = _left_behind.pop(caches.layers[-1], (None, caches.head))
        if head is self._head:
            caches.head = cache.at(caches.length)
        self._states: list[mx.array] = []
        # The token after each of those states. Only the last may still be on its way, and the rest
        # are kept as ids, since a pick holds a whole vocabulary's log-probabilities.
        self._ids: list[int] = []
        self._last: Pick | None = None
        self._rare_share = 0.0
        self._copier = _copier(target, self._head, prompt)

    @property
    def _cache(self) -> KVCache:
        return self._caches.head.rows

    @staticmethod
    def rehearse(
        target: Target, caches: Caches, hidden: mx.array
    ) -> tuple[mx.array, list[DraftOutput]]:
        head = target.attachment.head
        assert isinstance(head, Head)
        embeddings = target.embed(mx.zeros(hidden.shape[1], mx.uint32))
        state = head(embeddings, hidden, KVCache())[:, -1]
        outputs = list(filter(None, (_output(target, common) for common in (False, True))))
        if copier := _copier(target, head, [0, 0]):
            for offers in filter(None, (copier.offers(output, 1) for output in outputs)):
                logits, ids = offers.scores(state, [])
                target.kernels.sample(logits, SamplingParams(1.0), [0], ids)
        return state, outputs

    def prefill(self, hidden: mx.array | None, following: list[int]) -> None:
        assert hidden is not None
        self._run(mx.array(following, mx.uint32), hidden)
        mx.async_eval(self._cache.state)
        self._note(following[-RARE_SHARE_MEMORY:])

    def read(self, hidden: mx.array | None, picks: Sequence[Pick]) -> None:
        assert hidden is not None
        if len(self._states) >= MAX_BACKLOG:
            self._run(*self._take_backlog())
            mx.async_eval(self._cache.state)
        self._states.append(hidden if hidden.shape[1] == len(picks) else hidden[:, : len(picks)])
        self._ids += [pick.id for pick in (self._last, *picks[:-1]) if pick]
        self._last = picks[-1]

    def propose(self, depth: int) -> mx.array:
        tokens, states = self._take_backlog()
        if len(tokens) > MAX_STEP_ROWS:
            self._run(tokens[:-1], states[:, :-1])
            tokens, states = tokens[-1:], states[:, -1:]
        state = self._run(tokens, states)[:, -1:]
        output = _output(self._target, common=self._rare_share < MAX_RARE_SHARE)
        offers = self._copier.offers(output, depth) if self._copier and output else None
        tail = TailCache(self._cache)
        drafts: list[mx.array] = []
        while True:
            if offers:
                drafts.append(self._sampler.guess_from(*offers.scores(state[0], drafts), drafts))
            elif output is None:
                drafts.append(self._sampler.guess_from(self._target.logits(state[0]), None, drafts))
            else:
                drafts.append(self._sampler.guess(state[0], *output, drafts))
            if len(drafts) == depth:
                return mx.concatenate(drafts)
            state = self._head(self._target.embed(drafts[-1]), state, tail)

    def leave(self, caches: Caches) -> None:
        if self._states:
            self._run(*self._take_backlog())
        mx.eval(self._cache.state)
        _left_behind[caches.layers[-1]] = self._head, caches.head

    def _run(self, tokens: mx.array, states: mx.array) -> mx.array:
        """Append to the head's cache. Unless the result is used, only keys and values are made."""
        self._caches.head.length += len(tokens)
        return self._head(self._target.embed(tokens), states, self._cache)

    def _take_backlog(self) -> tuple[mx.array, mx.array]:
        ids, last, states = self._ids, self._last, self._states
        self._ids, self._last, self._states = [], None, []
        assert last is not None
        self._note(ids if last.known_id is None else [*ids, last.id])
        if self._copier:
            self._copier.read([*ids, last.id])
        tokens = mx.concatenate([mx.array(ids, mx.uint32), last.token]) if ids else last.token
        return tokens, mx.concatenate(states, axis=1)

    def _note(self, tokens: list[int]) -> None:
        for token in tokens:
            self._rare_share += ((token >= COMMON_TOKENS) - self._rare_share) / RARE_SHARE_MEMORY


def _copier(target: Target, head: Head, prompt: Sequence[int]) -> Copier | None:
    output = weight_of(target.output_layer)
    if output is None or COPY_ROWS not in head:
        return None
    return Copier(target, output, head[COPY_ROWS], prompt)


def _output(target: Target, common: bool) -> DraftOutput | None:
    """The rows to score, or None if the output layer is not a plain matrix."""
    if trimmed := target.attachment.draft_output:
        return trimmed
    weight = weight_of(target.output_layer)
    if weight and common and len(weight.matrix) > COMMON_TOKENS:
        weight = weight.rows(slice(COMMON_TOKENS))
    return DraftOutput(weight) if weight else None
