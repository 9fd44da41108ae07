"""Drafts with the model's MTP head."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from itertools import accumulate
from typing import Any

import mlx.core as mx
import mlx.nn as nn
from mlx_lm.models.cache import KVCache

from ..cache import DrafterCache, detached
from ..checkpoints import COPY_ROWS
from ..estimates import DraftCost
from ..kernels import PackedCache, TailCache
from ..models import FINAL, DraftOutput, Hidden, Target, weight_of
from ..models.frozen import as_it_stands
from .backlog import Backlog
from .base import Drafter, DraftRequest, TreeBudget
from .copying import Copier
from .draft import Branches, Draft, Path
from .trees import grow, read_candidates

MAX_STEP_TOKENS = 4  # beyond this, only the last token goes through the whole layer

# Token ids run roughly from common to rare, so the start of a large output matrix serves most text
# at a fraction of the cost. Text that strays beyond it more often gets the whole matrix.
COMMON_TOKENS = 65536
MAX_RARE_SHARE, RARE_SHARE_MEMORY = 0.05, 64


_Step = tuple[mx.array, mx.array, Any]  # one request's tokens, the states before them, and cache


@dataclass
class _State:
    copier: Copier | None
    # Entry `i` comes from the model's state at `i` and the token at `i + 1`.
    cache: KVCache = field(default_factory=KVCache)
    backlog: Backlog = field(default_factory=Backlog)
    rare_share: float = 0.0


class HeadDrafter(Drafter):
    name = "mtp"
    layers: Sequence[int] = (FINAL,)
    cost = DraftCost(per_token=0.06)
    can_score = can_branch = True

    def __init__(self, head: nn.Module) -> None:
        # Looking for changes in every step would slow a small model, and no head changes a text.
        self._owner, self._head = head, as_it_stands(head)

    @property
    def owner(self) -> object:
        return self._owner

    def start(self, request: DraftRequest) -> None:
        request.state[self.name] = _State(_copier(request.target, self._head, request.tokens))

    def update(self, request: DraftRequest, hidden: Hidden) -> None:
        own = request.state[self.name]
        own.backlog.add(mx.concatenate([hidden[layer] for layer in self.layers], axis=-1))
        if own.backlog.full:  # the newest two tokens may still be on their way
            self._read(request, leave=2)
            mx.async_eval(own.cache.state)

    def propose(self, requests: Sequence[DraftRequest], depths: Sequence[int]) -> list[Draft]:
        """Each step runs the head once, for all the requests that draft so deep."""
        target, owns = requests[0].target, [request.state[self.name] for request in requests]
        inputs = [*map(self._first_step, requests)]
        output = self._output(target, owns)
        offers = [
            own.copier.offers(request.tokens, output, depth) if own.copier and output else None
            for request, own, depth in zip(requests, owns, depths, strict=True)
        ]
        tails = [TailCache(own.cache) for own in owns]
        drafts: list[list[mx.array]] = [[] for _ in requests]
        for step in range(max(depths)):
            active = [index for index, depth in enumerate(depths) if step < depth]
            states = self._run(target, [inputs[index] for index in active], first=step == 0)
            joined = _logits(target, self._head.mixed(mx.concatenate(states, axis=1))[0], output)
            rows = mx.split(joined, len(active)) if len(active) > 1 else [joined]
            for index, state, logits in zip(active, states, rows, strict=True):
                ids = output.ids if output else None
                if offered := offers[index]:
                    logits, ids = offered.scores(state[0], logits, drafts[index])
                token = requests[index].sampler.draft_token_from(logits, ids, drafts[index])
                drafts[index].append(token)
                inputs[index] = token, state, tails[index]
        return [Draft.chain(mx.concatenate(tokens)) for tokens in drafts]

    def branches(self, request: DraftRequest, budget: TreeBudget) -> Branches:
        """A chain that ends where the head grows unsure, with its runners-up as leaves."""
        target, own, drafts = request.target, request.state[self.name], list[mx.array]()
        (tokens, state, cache), output = self._first_step(request), self._output(target, [own])
        tail, most = TailCache(cache), len(budget.prices)
        offers = own.copier.offers(request.tokens, output, most) if own.copier and output else None

        def children(paths: list[Path]) -> Any:
            nonlocal state
            drafts.extend(mx.array([token], mx.uint32) for token in paths[0][-1:])
            step = (drafts[-1], state, tail) if drafts else (tokens, state, cache)
            [state] = self._run(target, [step], first=not drafts)
            logits = _logits(target, self._head.mixed(state)[0], output)
            ids = output.ids if output else None
            if offers:
                logits, ids = offers.scores(state[0], logits, drafts)
            return read_candidates(request.sampler, logits, ids, paths)

        return grow(children, budget, one_path=True)

    def guesses(self, request: DraftRequest, count: int) -> mx.array:
        """The newest state is left, since it guesses the token that is yet to come."""
        own, target = request.state[self.name], request.target
        self._read(request, leave=count + 1)
        if (states := self._read(request, leave=1)) is None:
            return mx.array([])
        output = self._output(target, [own])
        logits = _logits(target, self._head.mixed(states)[0], output)
        return request.sampler.guesses(logits, output.ids if output else None, -len(logits))

    def catch_up(self, request: DraftRequest) -> list[Any]:
        self._read(request, leave=0)
        return [request.state[self.name].cache.state]

    def snapshot(self, request: DraftRequest) -> DrafterCache:
        own = request.state[self.name]
        # The last state waits for the token after it, which depends on who goes on from here.
        self._read(request, leave=max(1, request.position + 1 - len(request.known_tokens)))
        length = request.offset + request.position - own.backlog.rows
        return DrafterCache(self.owner, length, [detached(own.cache)], [])

    def restore(self, request: DraftRequest, cache: DrafterCache) -> None:
        [request.state[self.name].cache] = cache.kv

    def _first_step(self, request: DraftRequest) -> _Step:
        if request.state[self.name].backlog.rows > MAX_STEP_TOKENS:
            self._read(request, leave=1)
        return self._take(request, leave=0)

    def _read(self, request: DraftRequest, leave: int) -> mx.array | None:
        """Run the head on its backlog. If the result is not used, only keys and values are made."""
        if request.state[self.name].backlog.rows <= leave:
            return None
        tokens, states, cache = self._take(request, leave)
        return self._head(self._embed(request.target, tokens), self._project(states), cache)

    def _take(self, request: DraftRequest, leave: int) -> _Step:
        own, end = request.state[self.name], request.position + 1
        tokens = request.known_tokens[end - own.backlog.rows : end - leave]
        for token in tokens[-RARE_SHARE_MEMORY:]:
            own.rare_share += ((token >= COMMON_TOKENS) - own.rare_share) / RARE_SHARE_MEMORY
        return mx.array(tokens, mx.uint32), own.backlog.take(leave), own.cache

    def _run(self, target: Target, steps: Sequence[_Step], first: bool) -> list[mx.array]:
        """Each request's last state, as `[1, 1, width]`. The `first` step reads the model's."""
        if len(steps) > 1 and not target.packs:
            return [self._run(target, [step], first)[0] for step in steps]
        tokens, states, caches = zip(*steps, strict=True)
        embeddings = self._embed(target, mx.concatenate([*tokens]))
        joined = mx.concatenate([*states], axis=1)
        inputs = embeddings, self._project(joined) if first else joined
        if len(steps) == 1:
            out = self._head(*inputs, caches[0])
            return [out if out.shape[1] == 1 else out[:, -1:]]
        lengths = [*map(len, tokens)]
        masks = ["causal" if length > 1 else None for length in lengths]
        out = self._head(*inputs, PackedCache(caches, lengths), masks)
        parts = mx.split(out, out.shape[1], axis=1)
        return [parts[end - 1] for end in accumulate(lengths)]

    # What other heads of this kind do differently

    def _embed(self, target: Target, tokens: mx.array) -> mx.array:
        return target.embed(tokens)

    def _project(self, states: mx.array) -> mx.array:
        """From the model's states, those that the head's layer reads."""
        return states

    def _output(self, target: Target, owns: Sequence[_State]) -> DraftOutput | None:
        """The output features to score, or None if the output layer is not a plain matrix."""
        if trimmed := target.attachment.draft_output:
            return trimmed
        weight = weight_of(target.output_layer)
        common = all(own.rare_share < MAX_RARE_SHARE for own in owns)
        if weight and common and len(weight.matrix) > COMMON_TOKENS:
            weight = weight.rows(slice(COMMON_TOKENS))
        return DraftOutput(weight) if weight else None


def _logits(target: Target, states: mx.array, output: DraftOutput | None) -> mx.array:
    return target.kernels.matmul(states, output.weight) if output else target.logits(states)


def _copier(target: Target, head: nn.Module, prompt: Sequence[int]) -> Copier | None:
    output = weight_of(target.output_layer)
    if output is None or COPY_ROWS not in head:
        return None
    return Copier(target, output, head[COPY_ROWS], prompt)
