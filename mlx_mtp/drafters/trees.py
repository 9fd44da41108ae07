"""Grows a tree of drafts from a drafter's scores, and prunes it to what is worth verifying.

A node's chance is the product of the chances along its path. The sum of the chances is the number
of drafts that we expect to be accepted, so the best tree of any size is the likeliest nodes.
"""

from collections.abc import Callable, Sequence
from heapq import nlargest
from itertools import accumulate
from operator import mul

import mlx.core as mx
import numpy as np

from ..sampling import Sampler
from .base import Drafter, DraftRequest, TreeBudget
from .draft import Branches, Draft, Path

CANDIDATES, CHILDREN = 16, 5  # of a node: the tokens that are scored, and those that may join
FARTHEST = 7.0  # a candidate's logit, below the best one
WIDTH, MAX_EXPANDED = 4, 64  # the nodes that get children in one step, and in all
CHUNK = 128  # logits
BEST_CHILD = 0.8  # its usual chance, by which a node is judged if finding its children costs time
SURPRISE = 0.04  # the chance that the model takes none of the candidates, however sure the drafter

# For each path, the tokens that may follow it and their scores, both as `[paths, candidates]`.
Children = Callable[[list[Path]], tuple[Sequence[np.ndarray], Sequence[np.ndarray]]]


def top_candidates(logits: mx.array, ids: mx.array | None, count: int) -> list[mx.array]:
    """The best tokens of each row, in no order, and their logits."""
    rows, width = logits.shape
    if width % CHUNK == 0 and width > count * CHUNK:
        # A GPU partitions by sorting, so first narrow down to the chunks that have the best tokens.
        chunks, _ = top_candidates(logits.reshape(rows, -1, CHUNK).max(axis=-1), None, count)
        columns = (chunks[..., None] * CHUNK + mx.arange(CHUNK, dtype=mx.uint32)).flatten(1)
        best, _ = top_candidates(mx.take_along_axis(logits, columns, axis=-1), None, count)
        best = mx.take_along_axis(columns, best, axis=-1)
    else:
        best = mx.argpartition(logits, -min(count, width))[:, -count:]
    return [best if ids is None else ids[best], mx.take_along_axis(logits, best, axis=-1)]


def read_candidates(
    sampler: Sampler, logits: mx.array, ids: mx.array | None, paths: list[Path]
) -> tuple[list[np.ndarray], list[np.ndarray]]:
    """The children of `paths`, from a row of logits for each. This waits for the device."""
    if sampler.processors:
        rows = zip(mx.split(logits, len(paths)), paths, strict=True)
        logits = mx.concatenate([sampler.penalised(x, ids, [mx.array(path)]) for x, path in rows])
    mx.eval(logits := logits.astype(mx.float32), ids)
    tokens, scores = [], []
    for row, path in zip(np.asarray(logits), paths, strict=True):
        near = np.flatnonzero(~(row < row.max() - FARTHEST))  # far quicker than a partial sort
        best = near[np.argsort(-row[near])[:CANDIDATES]]
        # A head may score a token twice, and then the higher score counts.
        own, first = np.unique(best if ids is None else np.asarray(ids)[best], return_index=True)
        tokens.append(own)
        scores.append(row[best[first]])
        if sampler.temp:
            noisy = sampler.with_noise(mx.array(scores[-1]), mx.array(own, mx.uint32), [len(path)])
            scores[-1] = np.array(noisy)[0]
    return tokens, scores


def grow(
    children: Children, budget: TreeBudget, max_depth: int | None = None, one_path: bool = False
) -> Branches:
    """Give children to the likeliest nodes, for as long as those are likely to make the tree.

    With `one_path` only first choices get children, so the drafter runs as it does for a chain.
    """
    size = len(budget.prices)
    least_price = min(price / count for count, price in enumerate(budget.prices, 1))
    best_child = BEST_CHILD if budget.step_price else 1 - SURPRISE
    chances: Branches = {(): 1.0}
    leaves, chosen, expanded = set[Path](), list[Path]([()]), 0
    while expanded < MAX_EXPANDED:
        for path, tokens, scores in zip(chosen, *children(chosen), strict=True):
            shares = np.exp(budget.sharpness * (scores - scores.max()))
            shares = np.nan_to_num(shares * chances[path] * (1 - SURPRISE) / shares.sum())
            for rank, index in enumerate(np.argsort(-shares)[:CHILDREN].tolist()):
                chances[child := (*path, int(tokens[index]))] = float(shares[index])
                if len(child) < (max_depth or size) and not (one_path and rank):
                    leaves.add(child)
        expanded += len(chosen)
        floor = max([least_price, *nlargest(1 + size, chances.values())[size:]])
        gains = {path: gain for path in leaves if (gain := best_child * chances[path] - floor) > 0}
        chosen = nlargest(WIDTH, gains, key=lambda path: (gains[path], path))
        if sum(map(gains.__getitem__, chosen)) <= budget.step_price:
            break
        leaves -= {*chosen}
    del chances[()]
    return chances


def best_tree(drafter: Drafter, request: DraftRequest, budget: TreeBudget) -> Draft:
    """Of the drafter's branches, with a copy or any other guess that costs nothing as one more."""
    own, size = drafter.branches(request, budget), len(budget.prices)
    chances = dict(own)
    for other in request.drafters.values():
        if each := [*(other.chances(request) or ())][:size]:
            [guess] = other.propose([request], [len(each)])
            assert isinstance(guess, Draft)
            for end, chance in enumerate(accumulate(each[: len(guess)], mul), 1):
                path = tuple(guess.ids[:end])
                chances[path] = 1 - (1 - chance) * (1 - chances.get(path, 0))
    likeliest = sorted(chances, key=lambda path: (-chances[path], len(path)))[:size]
    profits = np.cumsum([chances[path] for path in likeliest]) - budget.prices[: len(likeliest)]
    draft = Draft.of(likeliest[: 1 + int(profits.argmax())])
    draft.branches = own
    return draft


def first_choices(branches: Branches, tokens: Sequence[int]) -> list[tuple[bool, float]]:
    """For each token that came: whether it was the first choice, and that one's chance."""
    best: dict[Path, Path] = {}
    for path in sorted(branches, key=branches.__getitem__):
        best[path[:-1]] = path
    outcomes = []
    for end, token in enumerate(tokens):
        if first := best.get(before := tuple(tokens[:end])):
            chance = branches[first] / (branches.get(before, 1.0) or 1.0)
            outcomes.append((first[-1] == token, chance))
    return outcomes
