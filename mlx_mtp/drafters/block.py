"""Drafts with DFlash, DFlash 2 or DSpark: one small pass gives a whole block of drafts."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import mlx.core as mx
import numpy as np

from ..cache import DrafterCache, detached
from ..checkpoints import BlockConfig, Config, StoredHead, read_block_config
from ..estimates import DraftCost
from ..models import BlockModel, Hidden, Target, build_block
from ..models.block import BLOCK, BlockContext
from ..sampling import Sampler
from .backlog import Backlog
from .base import Drafter, DraftRequest, Format, TreeBudget
from .draft import Branches, Draft, Path
from .trees import CANDIDATES, grow, top_candidates


class _State(NamedTuple):
    context: BlockContext  # entry `i` comes from the model's states at `i`, and from no token
    backlog: Backlog


class BlockDrafter(Drafter):
    name = "block"
    cost = DraftCost(per_step=0.15, per_token=0.005)
    can_branch = True

    def __init__(self, model: BlockModel) -> None:
        self._model, self.layers, self.max_depth = model, model.config.taps, model.config.max_drafts
        self._selector, self._markov = model.get("candidate_selector"), model.get("markov_head")

    @property
    def owner(self) -> object:
        return self._model

    def start(self, request: DraftRequest) -> None:
        request.state[self.name] = _State(self._model.new_context(), Backlog())

    def update(self, request: DraftRequest, hidden: Hidden) -> None:
        backlog = request.state[self.name].backlog
        backlog.add(mx.concatenate([hidden[layer] for layer in self.layers], axis=-1))
        if backlog.full:
            mx.async_eval(self.catch_up(request))

    def propose(self, requests: Sequence[DraftRequest], depths: Sequence[int]) -> list[Draft]:
        pairs = zip(requests, self._run(requests, depths), strict=True)
        return [Draft.chain(self._sample(r.sampler, r.tokens[-1], *own)) for r, own in pairs]

    def branches(self, request: DraftRequest, budget: TreeBudget) -> Branches:
        """One pass scores each position's candidates after each candidate of the one before."""
        depth = min(len(budget.prices), self._model.config.max_drafts)
        [(states, logits)], sampler = self._run([request], [depth]), request.sampler
        logits = sampler.penalised(logits, ids := self._model.token_ids, [])
        count = self._model.config.selector_top_k if self._selector else CANDIDATES
        columns, logits = top_candidates(logits, None, count)
        tokens = columns if ids is None else ids[columns]
        last = mx.full(tokens[:1].shape, request.tokens[-1], tokens.dtype)
        previous = mx.concatenate([last, tokens[:-1]])
        scores = sampler.with_noise(logits, tokens, range(depth))[:, None]
        if self._selector is not None:
            successors = self._selector.successors(states, tokens)
            scores = scores + self._selector(previous[..., None], successors[:, None])
        elif self._markov is not None:
            scores = scores + self._markov.between(previous, columns)
        mx.eval(scores := mx.broadcast_to(scores, (*tokens.shape, tokens.shape[1])), tokens)
        table, candidates = np.array(scores), np.array(tokens)  # [position, previous, next]

        def children(paths: list[Path]) -> tuple[list[np.ndarray], list[np.ndarray]]:
            before = [(candidates[len(p) - 1] == p[-1]).argmax() if p else 0 for p in paths]
            rows = [table[len(path), index] for path, index in zip(paths, before, strict=True)]
            return [candidates[len(path)] for path in paths], rows

        return grow(children, budget, depth)

    def catch_up(self, request: DraftRequest) -> list[Any]:
        self._read([request])
        return [cache.state for cache in request.state[self.name].context.caches]

    def snapshot(self, request: DraftRequest) -> DrafterCache:
        self._read([request])
        caches = [*map(detached, request.state[self.name].context.caches)]
        return DrafterCache(self._model, request.offset + request.position, caches, [])

    def restore(self, request: DraftRequest, cache: DrafterCache) -> None:
        request.state[self.name].context.caches = cache.kv

    def _run(
        self, requests: Sequence[DraftRequest], depths: Sequence[int]
    ) -> list[tuple[mx.array, mx.array]]:
        """Each request's states and logits. The block is whole at any depth, as in training."""
        target, model = requests[0].target, self._model
        self._read(requests)
        last = mx.array([request.tokens[-1] for request in requests], mx.uint32)
        embeddings = model.embed_tokens(last) if "embed_tokens" in model else target.embed(last)[0]
        contexts = [request.state[self.name].context for request in requests]
        blocks = model(embeddings[:, None], contexts, target.kernels)
        states = [blocks[index, :depth] for index, depth in enumerate(depths)]
        joined, own = mx.concatenate(states), model.get("lm_head")
        logits = model.final_logits(
            own(joined) if own else target.logits(joined.astype(target.dtype))
        )
        return [*zip(states, mx.split(logits, np.cumsum(depths[:-1]).tolist()), strict=True)]

    def _sample(self, sampler: Sampler, last: int, states: mx.array, logits: mx.array) -> mx.array:
        """A chain. DFlash 2 and DSpark add a term for the draft before each one."""
        selector, markov, ids = self._selector, self._markov, self._model.token_ids
        if selector is None and markov is None:
            return sampler.draft_tokens_from(logits, ids)
        if selector is not None:
            candidates, logits = top_candidates(logits, ids, self._model.config.selector_top_k)
            successors = selector.successors(states, candidates)
        previous, drafts = mx.array([last], mx.uint32), list[mx.array]()
        for at, scores in enumerate(mx.split(logits, len(logits))):
            if selector is not None:
                scores, ids = scores + selector(previous, successors[at]), candidates[at]
            elif markov is not None:
                scores = scores + markov(previous)
            drafts.append(previous := sampler.draft_token_from(scores, ids, drafts))
        return mx.concatenate(drafts)

    def _read(self, requests: Sequence[DraftRequest]) -> None:
        taps, contexts = [], []
        for request in requests:
            context, backlog = request.state[self.name]
            if backlog.rows:
                context.position = request.offset + request.position - backlog.rows
                taps.append(backlog.take())
                contexts.append(context)
        if taps:
            self._model.read(taps, contexts)


def _build(config: BlockConfig, stored: StoredHead, target: Target, model: Config) -> BlockModel:
    scale = config.width**0.5 if model["model_type"].startswith("gemma") else 1
    mask_row = target.embed(mx.array([config.mask_token], mx.uint32))
    return build_block(config, stored, mask_row, scale)


FORMAT = Format(lambda own, name, _: read_block_config(own, name), _build, BLOCK, BlockDrafter)
