"""Reads a drafter's logits at chained steps, with a given text fed in place of its guesses."""

import mlx.core as mx
import numpy as np
from mlx_lm.models.cache import make_prompt_cache

from mlx_mtp.drafters import mtp_drafter
from mlx_mtp.models import FINAL, Target
from mlx_mtp.sampling import Token

STEPS = 3


class Teacher:
    """In a sampler's place. A token that the drafter does not score gets NaN.

    One that it scores twice gets the higher score, which is the one that can win.
    """

    def __init__(self, target, following):
        self.target, self.following, self.logits = target, following, []

    def draft_token(self, state, weight, ids, drafts):
        return self.draft_token_from(self.target.kernels.matmul(state, weight), ids, drafts)

    def draft_token_from(self, logits, ids, drafts):
        row = np.full(self.target.vocab_size, np.nan, np.float32)
        columns = np.arange(logits.shape[-1]) if ids is None else np.array(ids)
        np.fmax.at(row, columns, np.array(logits[0].astype(mx.float32)))
        self.logits.append(row)
        return mx.array([self.following[len(drafts)]], mx.uint32)


def target_logits(model, text):
    target = Target(model)
    return np.array(target(mx.array(text), target.caches(make_prompt_cache(model)))[0])


def draft_logits(model, text, last):
    """As in the engine: a prompt, then a pass to `last` whose rejected drafts are still cached."""
    target = Target(model)
    caches = target.caches(make_prompt_cache(model))
    teacher = Teacher(target, [*text[last + 2 :], 0])
    split = max(0, last - 2)
    drafter = mtp_drafter(target)(target, teacher, caches, text[: split + 1])
    if split:
        caches.begin(split, provisional=False)
        drafter.prefill({FINAL: target(mx.array(text[:split]), caches)[1]}, text[1 : split + 1])
        caches.commit(split)
    tokens = [*text[split : last + 1], 7, 8]
    caches.begin(len(tokens), provisional=True)
    sampled = [*map(Token.given, text[split + 1 : last + 2])]
    drafter.update({FINAL: target(mx.array(tokens), caches)[1]}, sampled)
    drafter.propose([drafter], [STEPS])
    return np.array(teacher.logits)
