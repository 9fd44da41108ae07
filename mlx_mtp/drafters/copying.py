"""Offers a trained head tokens from the text itself, which one layer is bad at copying.

One is the token that followed the longest earlier match of the text's end. The others are the
latest rare tokens, which the draft vocabulary lacks. Each is scored by its row of the output
matrix, plus the head's `copy_rows` for the reasons that it is offered.
"""

from bisect import bisect_right
from collections.abc import Iterable, Sequence

import mlx.core as mx
import numpy as np

from ..kernels import Kernels, Weight
from ..models import COPY_LENGTHS, DraftOutput, Target
from .matching import Matcher

# The kernels are checked for each shape, so there are always this many offers, some of them masked.
MATCH_OFFERS, RARE_OFFERS = 8, 24
PROMPT_TOKENS = 4096  # the most that are searched; the n-gram drafter finds what lies further back
MASKED = -10_000


def match_offers(matcher: Matcher, depth: int) -> list[tuple[int, int]]:
    """For each draft, a token and its copy row. It stands only if the drafts before took theirs."""
    tokens = matcher.following(min(depth, MATCH_OFFERS)) if matcher.length else []
    return [(t, bisect_right(COPY_LENGTHS, n)) for n, t in enumerate(tokens, matcher.length)]


class Offers:
    """Those of one cycle. Whether a draft took its offer is left to the device, to spare a wait."""

    def __init__(
        self,
        kernels: Kernels,
        own: DraftOutput,
        run: list[int],
        rare: list[int],
        output: Weight,
        copy_rows: mx.array,
    ) -> None:
        self._kernels, self._run = kernels, run
        tokens = mx.array(_padded(run, MATCH_OFFERS) + _padded(rare, RARE_OFFERS), mx.uint32)
        self._weights = output.rows(tokens), Weight(copy_rows)
        ids = mx.arange(len(own.weight.matrix), dtype=mx.uint32) if own.ids is None else own.ids
        self._ids = mx.concatenate([ids, tokens])
        self._no_match = [MASKED] * MATCH_OFFERS + _padded([0] * len(rare), RARE_OFFERS, MASKED)
        self._all_taken: mx.array | None = None

    def scores(
        self, state: mx.array, own: mx.array, drafts: Sequence[mx.array]
    ) -> tuple[mx.array, mx.array]:
        """The head's `own` logits, then the offers', and their tokens. One may come twice."""
        offered = self._mask(drafts, state.dtype)
        for weight in self._weights:
            [offered] = self._kernels.linear(state, (weight,), None, offered)
        return mx.concatenate([own, offered], axis=1), self._ids

    def _mask(self, drafts: Sequence[mx.array], dtype: mx.Dtype) -> mx.array:
        step, without = len(drafts), mx.array([self._no_match], dtype)
        if step >= len(self._run):
            return without
        with_match = mx.array([[*self._no_match[:step], 0, *self._no_match[step + 1 :]]], dtype)
        if not drafts:
            return with_match
        taken = mx.equal(drafts[-1], self._run[step - 1])
        self._all_taken = taken if self._all_taken is None else self._all_taken & taken
        return mx.where(self._all_taken, with_match, without)


class Copier:
    """Follows one text, on the host."""

    def __init__(
        self, target: Target, output: Weight, copy_rows: mx.array, prompt: Sequence[int]
    ) -> None:
        self._kernels, self._output = target.kernels, output
        self._copy_rows = mx.concatenate([copy_rows, copy_rows + copy_rows[:1]])  # then if rare too
        trimmed = target.attachment.draft_output
        self._is_rare = np.full(target.vocab_size, trimmed is not None)
        if trimmed:
            self._is_rare[np.array(trimmed.ids)] = False
        self._rare: dict[int, None] = {}  # the latest comes last
        self._matcher, self._read = Matcher(prompt[-PROMPT_TOKENS:]), len(prompt)
        self._note_rare(prompt[-PROMPT_TOKENS:])

    def offers(self, text: Sequence[int], own: DraftOutput, depth: int) -> Offers | None:
        """For the drafts that follow `text`, beside the head's `own` tokens."""
        unread, self._read = text[self._read :], len(text)
        for token in unread:
            self._matcher.append(token)
        self._note_rare(unread)
        matches = match_offers(self._matcher, depth)
        if not (matches or self._rare):
            return None
        if_rare = len(self._copy_rows) // 2
        rows = [row + if_rare * bool(self._is_rare[token]) for token, row in matches]
        copy_rows = self._copy_rows[mx.array(_padded(rows, MATCH_OFFERS + RARE_OFFERS))]
        run = [token for token, _ in matches]
        return Offers(self._kernels, own, run, [*self._rare], self._output, copy_rows)

    def _note_rare(self, tokens: Iterable[int]) -> None:
        for token in filter(self._is_rare.__getitem__, tokens):
            self._rare[token] = self._rare.pop(token, None)
            if len(self._rare) > RARE_OFFERS:
                del self._rare[next(iter(self._rare))]


def _padded(values: list[int], size: int, filler: int = 0) -> list[int]:
    return values + [filler] * (size - len(values))
