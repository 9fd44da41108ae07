"""Drafts with the model's MTP head."""

from collections.abc import Sequence
from itertools import accumulate
from typing import Any, Self

import mlx.core as mx
from mlx_lm.models.cache import KVCache

from ..cache import Caches, DrafterCache, detached
from ..checkpoints import COPY_ROWS
from ..kernels import PackedCache, TailCache
from ..models import FINAL, DraftOutput, Head, Hidden, Target, weight_of
from ..sampling import Sampler, Token
from .base import MtpDrafter
from .copying import Copier, Offers

MAX_BACKLOG = 256  # passes held unread while nothing is drafted
MAX_STEP_TOKENS = 4  # beyond this, only the last token goes through the whole layer

# Token ids run roughly from common to rare, so the start of a large output matrix serves most text
# at a fraction of the cost. Text that strays beyond it more often gets the whole matrix.
COMMON_TOKENS = 65536
MAX_RARE_SHARE, RARE_SHARE_MEMORY = 0.05, 64


class HeadDrafter(MtpDrafter):
    """Entry `i` of its cache comes from the model's state at `i` and the token at `i + 1`."""

    def __init__(
        self, target: Target, sampler: Sampler, caches: Caches, prompt: Sequence[int]
    ) -> None:
        super().__init__(target, sampler, caches, prompt)
        assert isinstance(target.attachment.head, Head)
        self._head = target.attachment.head
        self._cache, self._position = KVCache(), 0
        self._states: list[mx.array] = []
        # The token after each of those states. Only the last may still be on its way, and the rest
        # are kept as ids, since a token holds a whole vocabulary's log-probabilities.
        self._ids: list[int] = []
        self._last: Token | None = None
        self._rare_share = 0.0
        self._copier = _copier(target, self._head, prompt)

    def restore(self, cache: DrafterCache | None, position: int) -> None:
        if cache and cache.owner is self._head:
            [self._cache] = cache.kv
        self._position = position

    def snapshot(self) -> DrafterCache:
        cache, length = detached(self._cache), self._position
        if self._states:
            tokens, states = self._backlog()
            self._head(self._target.embed(tokens), states, cache)
            length += len(tokens)
        return DrafterCache(self._head, length, [cache], [])

    def prefill(self, hidden: Hidden, following: list[int]) -> None:
        self._read(mx.array(following, mx.uint32), hidden[FINAL])
        mx.async_eval(self._cache.state)
        self._note(following[-RARE_SHARE_MEMORY:])

    def update(self, hidden: Hidden, tokens: Sequence[Token]) -> None:
        if len(self._states) >= MAX_BACKLOG:
            self._read(*self._take_backlog())
            mx.async_eval(self._cache.state)
        states = hidden[FINAL]
        self._states.append(states if states.shape[1] == len(tokens) else states[:, : len(tokens)])
        self._ids += [token.id for token in (self._last, *tokens[:-1]) if token]
        self._last = tokens[-1]

    @classmethod
    def propose(cls, drafters: Sequence[Self], depths: Sequence[int]) -> list[mx.array]:
        """Each step runs the head once, for all the requests that draft so deep."""
        target, head = drafters[0]._target, drafters[0]._head
        inputs = [drafter._first_step() for drafter in drafters]
        output = _output(target, common=all(d._rare_share < MAX_RARE_SHARE for d in drafters))
        offers = [
            drafter._copier.offers(output, depth) if drafter._copier and output else None
            for drafter, depth in zip(drafters, depths, strict=True)
        ]
        tails = [TailCache(drafter._cache) for drafter in drafters]
        drafts: list[list[mx.array]] = [[] for _ in drafters]
        for step in range(max(depths)):
            active = [index for index, depth in enumerate(depths) if step < depth]
            states = _run_head(target, head, [inputs[index] for index in active])
            logits: Any = [None]
            if len(active) > 1:
                joined = _logits(target, mx.concatenate(states, axis=1)[0], output)
                logits = mx.split(joined, len(active))
            for index, state, own in zip(active, states, logits, strict=True):
                token = drafters[index]._sample(state[0], own, output, offers[index], drafts[index])
                drafts[index].append(token)
                inputs[index] = token, state, tails[index]
        return [mx.concatenate(tokens) for tokens in drafts]

    def _first_step(self) -> "_Step":
        tokens, states = self._take_backlog()
        if len(tokens) > MAX_STEP_TOKENS:
            self._read(tokens[:-1], states[:, :-1])
            tokens, states = tokens[-1:], states[:, -1:]
        self._position += len(tokens)
        return tokens, states, self._cache

    def _sample(
        self,
        state: mx.array,
        logits: mx.array | None,
        output: DraftOutput | None,
        offers: Offers | None,
        drafts: list[mx.array],
    ) -> mx.array:
        logits = _logits(self._target, state, output) if logits is None else logits
        ids = output.ids if output else None
        if offers:
            logits, ids = offers.scores(state, logits, drafts)
        return self._sampler.draft_token_from(logits, ids, drafts)

    def _read(self, tokens: mx.array, states: mx.array) -> None:
        """Append to the head's cache. As the result is not used, only keys and values are made."""
        self._position += len(tokens)
        self._head(self._target.embed(tokens), states, self._cache)

    def _backlog(self) -> tuple[mx.array, mx.array]:
        ids, last = self._ids, self._last
        assert last is not None
        tokens = mx.concatenate([mx.array(ids, mx.uint32), last.array]) if ids else last.array
        return tokens, mx.concatenate(self._states, axis=1)

    def _take_backlog(self) -> tuple[mx.array, mx.array]:
        backlog, ids, last = self._backlog(), self._ids, self._last
        self._ids, self._last, self._states = [], None, []
        assert last is not None
        self._note(ids if last.known_id is None else [*ids, last.id])
        if self._copier:
            self._copier.read([*ids, last.id])
        return backlog

    def _note(self, tokens: list[int]) -> None:
        for token in tokens:
            self._rare_share += ((token >= COMMON_TOKENS) - self._rare_share) / RARE_SHARE_MEMORY


_Step = tuple[mx.array, mx.array, Any]  # one request's tokens, the states before them, and cache


def _run_head(target: Target, head: Head, steps: Sequence[_Step]) -> list[mx.array]:
    """Each request's last state, as `[1, 1, width]`."""
    if len(steps) == 1 or not target.packs:
        outputs = [head(target.embed(tokens), states, cache) for tokens, states, cache in steps]
        return [out if out.shape[1] == 1 else out[:, -1:] for out in outputs]
    tokens, states, caches = zip(*steps, strict=True)
    lengths = [*map(len, tokens)]
    masks = ["causal" if length > 1 else None for length in lengths]
    embeddings, packed = target.embed(mx.concatenate([*tokens])), PackedCache(caches, lengths)
    out = head(embeddings, mx.concatenate([*states], axis=1), packed, masks)
    parts = mx.split(out, out.shape[1], axis=1)
    return [parts[end - 1] for end in accumulate(lengths)]


def _logits(target: Target, states: mx.array, output: DraftOutput | None) -> mx.array:
    return target.kernels.matmul(states, output.weight) if output else target.logits(states)


def _copier(target: Target, head: Head, prompt: Sequence[int]) -> Copier | None:
    output = weight_of(target.output_layer)
    if output is None or COPY_ROWS not in head:
        return None
    return Copier(target, output, head[COPY_ROWS], prompt)


def _output(target: Target, common: bool) -> DraftOutput | None:
    """The output features to score, or None if the output layer is not a plain matrix."""
    if trimmed := target.attachment.draft_output:
        return trimmed
    weight = weight_of(target.output_layer)
    if weight and common and len(weight.matrix) > COMMON_TOKENS:
        weight = weight.rows(slice(COMMON_TOKENS))
    return DraftOutput(weight) if weight else None
