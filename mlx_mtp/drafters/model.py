"""Drafts with a smaller model that has the same vocabulary."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import mlx.core as mx

from ..cache import Caches, DrafterCache
from ..errors import MTPError
from ..estimates import DraftCost
from ..kernels import Tree
from ..models import Segment, Target, resident_bytes
from .base import Drafter, DraftRequest, TreeBudget
from .draft import Branches, Draft, Path
from .trees import grow, read_candidates

MAX_STEP_TOKENS = 8  # beyond this, the unread tokens get a pass of their own, without logits
LEAD_IN = 16  # tokens that are read before those that are scored
MAX_CATCH_UP = 1024  # tokens; reading more would stall the batch, so those before are skipped
MAX_PADDING = 1024  # by which the output layers of models with one vocabulary may differ
MIN_AGREEMENT = 0.98  # of the ids compared; the last ones of a family's vocabulary vary


@dataclass
class _State:
    caches: Caches
    borrowed: bool  # from the caller's `prompt_cache`, which must hold every token
    read: int = 0  # tokens of the request


class ModelDrafter(Drafter):
    """Between cycles its caches hold no draft. A chain of drafts runs on a fork that is dropped.

    So any model can draft, even one whose state cannot be rolled back.
    """

    name = "model"
    can_score = True

    def __init__(self, target: Target, draft: Target, prompt_cache: list[Any]) -> None:
        require_same_vocabulary(target, draft)
        self._draft, self._prompt_cache = draft, prompt_cache
        # The target may have tokens that this model lacks, and the other way round.
        self._vocab_size = min(target.vocab_size, draft.vocab_size)
        share = (size := resident_bytes(draft.model)) / max(size, resident_bytes(target.model))
        self.cost = DraftCost(per_token=round(0.02 + share, 2))
        self.can_branch = (caches := draft.fresh_caches()).trimmable and draft.takes_trees(caches)

    @property
    def owner(self) -> object:
        return self._draft.model

    def start(self, request: DraftRequest) -> None:
        given = self._prompt_cache
        caches = self._draft.caches(given) if given else self._draft.fresh_caches()
        skipped = 0 if given else max(0, request.position - MAX_CATCH_UP)
        request.state[self.name] = _State(caches, bool(given), skipped)

    def propose(self, requests: Sequence[DraftRequest], depths: Sequence[int]) -> list[Draft]:
        """Each step is one pass for all the requests that draft so deep, and none is waited for."""
        segments = [*map(self._first_step, requests)]
        drafts: list[list[mx.array]] = [[] for _ in requests]
        for step in range(max(depths)):
            active = [index for index, depth in enumerate(depths) if step < depth]
            for index, logits in zip(active, self._run([segments[i] for i in active]), strict=True):
                last = logits if len(logits) == 1 else logits[-1:]
                token = requests[index].sampler.draft_token_from(last, None, drafts[index])
                drafts[index].append(token)
                caches = segments[index].caches
                if step == 0 and depths[index] > 1:
                    caches = caches.fork(self._draft.takes_tails)
                segments[index] = Segment(token, caches)
            mx.async_eval([drafts[i][-1] for i in active])  # it runs while the next is built
        return [Draft.chain(mx.concatenate(tokens)) for tokens in drafts]

    def branches(self, request: DraftRequest, budget: TreeBudget) -> Branches:
        """Each step is one pass for a few nodes, which join the tree's rows in the caches."""
        first = self._first_step(request)
        caches, rows = first.caches, dict[Path, int]()
        length = caches.length + len(first.tokens)

        def children(paths: list[Path]) -> Any:
            if paths == [()]:
                logits = self._run([first])[0][-1:]
            else:
                rows.update(zip(paths, range(len(rows), len(rows) + len(paths)), strict=True))
                tree = Tree(tuple(rows.get(path[:-1], -1) for path in rows))
                tokens = mx.array([path[-1] for path in paths], mx.uint32)
                [logits] = self._run([Segment(tokens, caches, tree)])
            return read_candidates(request.sampler, logits, None, paths)

        try:
            return grow(children, budget)
        finally:
            caches.cut(min(length, caches.length))

    def guesses(self, request: DraftRequest, count: int) -> mx.array:
        """Catching up may cost more than the answer is worth, so a fork reads only the end."""
        own, end = request.state[self.name], len(request.tokens) - 1
        if own.read >= end:
            return mx.array([])
        if end - own.read > count + LEAD_IN:
            own = _State(own.caches.fork(False), False, end - count - LEAD_IN)
        self._read(request, own, end - count)
        [logits] = self._run([self._unread(request, own, end)])
        return request.sampler.guesses(logits, None, -len(logits))

    def catch_up(self, request: DraftRequest) -> list[Any]:
        self._read(request, own := request.state[self.name], request.position)
        return own.caches.state

    def snapshot(self, request: DraftRequest) -> DrafterCache | None:
        own = request.state[self.name]
        if own.borrowed:
            return None
        length = request.offset + own.read
        return DrafterCache(self.owner, length, own.caches.kv(), own.caches.states())

    def restore(self, request: DraftRequest, cache: DrafterCache) -> None:
        if not (own := request.state[self.name]).borrowed:
            own.caches.restore(cache.kv, cache.states, max((c.offset for c in cache.kv), default=0))
            own.read = max(own.read, cache.length - request.offset)

    def close(self, request: DraftRequest) -> None:
        if (own := request.state[self.name]).borrowed:
            self._read(request, own, request.position)
            own.caches.settle()

    def _run(self, segments: Sequence[Segment]) -> list[mx.array]:
        outputs: Any = [logits for logits, _ in self._draft.forward(segments)]
        return [x if x.shape[1] == self._vocab_size else x[:, : self._vocab_size] for x in outputs]

    def _first_step(self, request: DraftRequest) -> Segment:
        """The pass that gives the first draft."""
        own, end = request.state[self.name], len(request.tokens)
        if not own.borrowed:
            own.read = max(own.read, end - MAX_CATCH_UP)
        if end - own.read > MAX_STEP_TOKENS:
            self._read(request, own, end - 1)
        return self._unread(request, own, end)

    def _read(self, request: DraftRequest, own: _State, end: int) -> None:
        if own.read < end:
            self._draft.forward([self._unread(request, own, end)], logits=False)

    def _unread(self, request: DraftRequest, own: _State, end: int) -> Segment:
        """The pass that brings the caches up to `end`."""
        ids, own.read = request.known_tokens[own.read : end], end
        return Segment(mx.array([min(i, self._vocab_size - 1) for i in ids], mx.uint32), own.caches)


def require_same_vocabulary(target: Target, draft: Target) -> None:
    ours, theirs = target.attachment.vocabulary, draft.attachment.vocabulary
    same = [a == b for a, b in zip(ours, theirs, strict=False)]
    padding = abs(target.vocab_size - draft.vocab_size)
    if padding > MAX_PADDING or sum(same) < MIN_AGREEMENT * len(same):
        raise MTPError(
            f"the draft model has another vocabulary than the model ({draft.vocab_size:,} tokens "
            f"against {target.vocab_size:,}); name a smaller model of the same family"
        )
