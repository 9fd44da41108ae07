"""The simulated model's text, and drafts that are right as often as published ones are."""

import functools
import math
import random
from typing import Any

import mlx.core as mx
import numpy as np
from mlx_lm.tokenizer_utils import TokenizerWrapper
from tokenizers import Tokenizer, decoders, models
from transformers import PreTrainedTokenizerFast

from mlx_mtp.drafters import block, mtp
from mlx_mtp.sampling import Sampler

from .stand_ins import scripted

WORDS = 4096
# The chance of a draft, given that those before it are right. A head's are the middles of the
# ranges that users report. DFlash 2 on the 27B gives 5.09 tokens a cycle of 7 drafts on code
# (ARahim3/mlx-dspark), and 2.89 of 15 on a story (ashhart/TensorFold).
ACCEPTANCE = {
    ("head", "code"): 0.84,
    ("head", "prose"): 0.44,
    ("block", "code"): 0.865,
    ("block", "prose"): 0.655,
}
# A block drafter is either sure of a position and right, or each of its choices there has half the
# chance of the one before. Where chains give 4.35 and 2.89 tokens, trees of 15 then give 5.2 and
# 3.9, against 5.57 and 3.73 measured (ashhart/TensorFold).
CHOICES = 0.5 ** np.arange(1, 17)


@functools.cache
def word(position: int) -> int:
    """The text repeats nothing, so no draft is a copy."""
    return random.Random(position).randrange(1, WORDS - len(CHOICES))


def tokenizer() -> TokenizerWrapper:
    words = Tokenizer(models.BPE({f"Ġw{index}": index for index in range(WORDS)}, []))
    words.decoder = decoders.ByteLevel()
    return TokenizerWrapper(PreTrainedTokenizerFast(tokenizer_object=words), eos_token_ids=[WORDS])


class Script:
    """Replaces the values that every `Sampler` gives, and leaves its graphs as they are."""

    acceptance = 0.0

    def __init__(self) -> None:
        draw, one_from, many = (
            getattr(Sampler, name) for name in ("_draw", "draft_token_from", "guesses")
        )

        def own(sampler: Sampler, logits: mx.array, depths: Any) -> tuple[mx.array, mx.array]:
            tokens, logprobs = draw(sampler, logits, depths)
            first = sampler._position
            return scripted([word(first + at) for at in depths], tokens), logprobs

        Sampler._draw = own
        Sampler.draft_token_from = lambda s, *a: self._drafts(s, len(a[-1]), one_from(s, *a))
        Sampler.guesses = lambda s, *args: self._drafts(s, args[-1], many(s, *args))
        branches, grow = block.BlockDrafter.branches, block.grow

        def scripted_branches(drafter: Any, request: Any, budget: Any) -> Any:
            def children(paths: list[Any]) -> Any:
                first = request.sampler._position
                return [*zip(*(self._choices(first + len(path)) for path in paths), strict=True)]

            block.grow = lambda _, *limits: grow(children, *limits)
            return branches(drafter, request, budget)

        block.BlockDrafter.branches = scripted_branches
        mtp.HeadDrafter.can_branch = False  # no figures are published for how sure a head is

    def _drafts(self, sampler: Any, ahead: int, tokens: mx.array) -> mx.array:
        first = sampler._position + ahead
        ids = [int(self._choices(at)[0][0]) for at in range(first, first + len(tokens))]
        return scripted(ids, tokens)

    def _choices(self, position: int) -> tuple[np.ndarray, np.ndarray]:
        """A drafter's candidates, the best first, and their scores.

        Any 32 positions in turn have their share of misses, so a short text is a fair one.
        """
        order = random.Random(position // 32).sample(range(32), 32)
        luck = 1 - (order[position % 32] + position // 32 * 0.618 % 1) / 32
        halvings = math.log2(2 * (1 - self.acceptance) / luck)  # below 0 if it is sure
        tokens = word(position) + np.roll(np.arange(len(CHOICES)), max(0, int(halvings)))
        return tokens, np.log(CHOICES) * (20 if halvings < 0 else 1)
