"""The simulated model's text, and drafts that are right as often as published ones are."""

import random
from typing import Any

import mlx.core as mx
from mlx_lm.tokenizer_utils import TokenizerWrapper
from tokenizers import Tokenizer, decoders, models
from transformers import PreTrainedTokenizerFast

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


def word(position: int) -> int:
    """The text repeats nothing, so no draft is a copy."""
    return random.Random(position).randrange(1, WORDS - 1)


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

    def _drafts(self, sampler: Any, ahead: int, tokens: mx.array) -> mx.array:
        first = sampler._position + ahead
        return scripted(
            [word(at) + self._misses(at) for at in range(first, first + len(tokens))], tokens
        )

    def _misses(self, position: int) -> bool:
        """Any 32 positions in turn have their share of misses, so a short text is a fair one."""
        order = random.Random(position // 32).sample(range(32), 32)
        return (order[position % 32] + position // 32 * 0.618 % 1) / 32 >= self.acceptance
