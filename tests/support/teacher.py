"""Reads a drafter's logits at chained steps, with a given text fed in place of its guesses."""

from types import SimpleNamespace

import mlx.core as mx
import numpy as np
from mlx_lm.models.cache import make_prompt_cache

from mlx_mtp.drafters import select_drafters
from mlx_mtp.kernels import Tree
from mlx_mtp.models import Segment, Target

STEPS = 3


class Teacher:
    """In a sampler's place. A token that the drafter does not score gets NaN.

    One that it scores twice gets the higher score, which is the one that can win.
    """

    def __init__(self, target, following):
        self.target, self.following, self.logits = target, following, []

    def draft_token_from(self, logits, ids, drafts):
        row = np.full(self.target.vocab_size, np.nan, np.float32)
        columns = np.arange(logits.shape[-1]) if ids is None else np.array(ids)
        np.fmax.at(row, columns, np.array(logits[0].astype(mx.float32)))
        self.logits.append(row)
        return mx.array([self.following[len(drafts)]], mx.uint32)


def target_logits(model, text):
    target = Target(model)
    return np.array(target(mx.array(text), target.caches(make_prompt_cache(model)))[0])


def draft_logits(model, text, last, drafter="mtp"):
    """As in the engine: a prompt, then a pass to `last` with two rejected drafts."""
    target, split = Target(model), max(0, last - 2)
    teacher, caches = Teacher(target, [*text[last + 2 :], 0]), target.fresh_caches()
    request = SimpleNamespace(target=target, sampler=teacher, caches=caches, state={}, offset=0)
    [drafter], _ = select_drafters(request, drafter, STEPS, None, [])
    request.tokens = request.known_tokens = text[: split + 1]
    drafter.start(request)
    for start, end, wrong in [(0, split, [])] * bool(split) + [(split, last + 1, [7, 8])]:
        tokens = mx.array([*text[start:end], *wrong])
        tree = Tree.chain(len(tokens)) if wrong else None
        [(_, hidden)] = target.forward([Segment(tokens, caches, tree)], drafter.layers)
        caches.keep(range(end - start))
        request.tokens = request.known_tokens = text[: end + 1]
        request.position = end
        drafter.update(request, {layer: x[:, : end - start] for layer, x in hidden.items()})
        if not wrong:
            drafter.catch_up(request)
    drafter.propose([request], [STEPS])
    return np.array(teacher.logits)
