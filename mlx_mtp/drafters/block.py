"""Drafts with DFlash, DFlash 2 or DSpark: one small pass gives a whole block of drafts."""

from collections.abc import Sequence
from typing import Self

import mlx.core as mx

from ..cache import DrafterCache, detached
from ..models import BlockModel, Hidden, Target
from ..sampling import Sampler, Token
from .base import DraftCost, Drafter

MAX_BACKLOG = 64  # passes held unread while nothing is drafted


class BlockDrafter(Drafter):
    """Entry `i` of its caches comes from the target's states at `i`, and from no token."""

    name = "block"
    cost = DraftCost(per_step=0.15, per_token=0.005)

    def __init__(self, target: Target, sampler: Sampler) -> None:
        assert target.attachment.block is not None
        self._target, self._sampler, self._model = target, sampler, target.attachment.block
        self.layers = self._model.config.taps
        self._context = self._model.new_context()
        self._backlog: list[
            tuple[Hidden, int]
        ] = []  # each pass's states, and how many are committed

    @property
    def max_depth(self) -> int:
        return self._model.config.max_drafts

    def restore(self, cache: DrafterCache | None, position: int) -> None:
        if cache and cache.owner is self._model:
            self._context.caches = cache.kv
        self._context.position = position

    def snapshot(self) -> DrafterCache:
        self._read([self])
        caches = [*map(detached, self._context.caches)]
        return DrafterCache(self._model, self._context.position, caches, [])

    def prefill(self, hidden: Hidden, following: list[int]) -> None:
        self._backlog.append((hidden, len(following)))
        self._catch_up()

    def update(self, hidden: Hidden, tokens: Sequence[Token]) -> None:
        if len(self._backlog) >= MAX_BACKLOG:
            self._catch_up()
        self._backlog.append(({layer: hidden[layer] for layer in self.layers}, len(tokens)))
        self._last = tokens[-1]

    @classmethod
    def propose(cls, drafters: Sequence[Self], depths: Sequence[int]) -> list[mx.array]:
        """One pass for all requests. The block is whole at any depth, as it was in training."""
        target, model = drafters[0]._target, drafters[0]._model
        cls._read(drafters)
        last = mx.concatenate([drafter._last.array for drafter in drafters])
        embeddings = model.embed_tokens(last) if "embed_tokens" in model else target.embed(last)[0]
        contexts = [drafter._context for drafter in drafters]
        states = model(embeddings[:, None], contexts, target.kernels)
        wanted = [states[index, :depth] for index, depth in enumerate(depths)]
        logits, start, drafts = _logits(target, model, mx.concatenate(wanted)), 0, []
        for drafter, own in zip(drafters, wanted, strict=True):
            drafts.append(drafter._sample(own, logits[start : start + len(own)]))
            start += len(own)
        return drafts

    def _sample(self, states: mx.array, logits: mx.array) -> mx.array:
        """The drafts, each with the noise that the target will use at its position."""
        model, sampler, ids = self._model, self._sampler, self._model.token_ids
        selector, markov = model.get("candidate_selector"), model.get("markov_head")
        if selector is None and markov is None:
            return sampler.draft_tokens_from(logits, ids)
        if selector is not None:
            count = model.config.selector_top_k
            best = mx.argpartition(logits, -count)[:, -count:]
            logits = mx.take_along_axis(logits, best, axis=-1)
            candidates = best if ids is None else ids[best]
            successors = selector.successors(states, candidates)
        previous, drafts = self._last.array, list[mx.array]()
        for at, scores in enumerate(mx.split(logits, len(logits))):
            if selector is not None:
                scores, ids = scores + selector(previous, successors[at]), candidates[at]
            elif markov is not None:
                scores = scores + markov(previous)
            previous = sampler.draft_token_from(scores, ids, drafts)
            drafts.append(previous)
        return mx.concatenate(drafts)

    def _catch_up(self) -> None:
        self._read([self])
        mx.async_eval([cache.state for cache in self._context.caches])

    @staticmethod
    def _read(drafters: Sequence["BlockDrafter"]) -> None:
        if behind := [drafter for drafter in drafters if drafter._backlog]:
            taps = [drafter._take_backlog() for drafter in behind]
            behind[0]._model.read(taps, [drafter._context for drafter in behind])

    def _take_backlog(self) -> mx.array:
        backlog, self._backlog = self._backlog, []
        passes = [
            mx.concatenate([hidden[layer] for layer in self.layers], axis=-1)[:, :committed]
            for hidden, committed in backlog
        ]
        return mx.concatenate(passes, axis=1)


def _logits(target: Target, model: BlockModel, states: mx.array) -> mx.array:
    own = model.get("lm_head")
    return model.final_logits(own(states) if own else target.logits(states.astype(target.dtype)))
