"""The tokens that a head chooses among at each position of a text, as its drafter offers them."""

from typing import NamedTuple

import mlx.core as mx
import numpy as np

from ..drafters.copying import MASKED, match_offers
from ..drafters.matching import Matcher
from ..kernels import Kernels
from ..models import Target, weight_of
from .dataset import Sample


class DraftVocab(NamedTuple):
    ids: mx.array  # sorted
    matrix: mx.array  # their rows of the output layer, in float32


def draft_vocab(target: Target, like: mx.array, ids: mx.array) -> DraftVocab:
    """The rows are read off the output layer's answers, so that any format will do."""
    columns = []
    for start in range(0, len(like), 256):
        units = mx.eye(min(256, len(like) - start), len(like), start, target.dtype)
        columns.append(target.logits(units)[:, ids].astype(mx.float32))
        mx.eval(columns[-1])
    return DraftVocab(ids, mx.contiguous(mx.concatenate(columns).T))


class Candidates:
    """The draft vocabulary, for a head that does not copy."""

    def __init__(self, kernels: Kernels, vocab: DraftVocab) -> None:
        self._kernels, (self.ids, self._matrix) = kernels, vocab

    def model_logits(self, sample: Sample) -> mx.array:
        return self._logits(sample.states.astype(mx.float32), slice(None))

    def head_logits(self, states: mx.array, step: int, positions: slice) -> mx.array:
        return self._logits(states, positions)

    def surrogate_loss(
        self, grad: mx.array, states: mx.array, step: int, positions: slice
    ) -> mx.array:
        """A number with the gradient of `(head_logits * grad).sum()`, for a constant `grad`."""
        return (states * mx.stop_gradient(self._kernels.product(grad, self._matrix))).sum()

    def _logits(self, states: mx.array, positions: slice) -> mx.array:
        return self._kernels.product(states, self._matrix, transpose_b=True)


class CopyingCandidates(Candidates):
    """The draft vocabulary, then the sample's rare tokens, each masked until it has occurred."""

    def __init__(
        self, target: Target, vocab: DraftVocab, copy_rows: mx.array, sample: Sample, steps: int
    ) -> None:
        tokens, common = np.array(sample.tokens), np.array(vocab.ids)
        # With a spare column that stays masked, so that no array is empty.
        rare = np.append(np.setdiff1d(tokens, common), common[0])
        ids = np.concatenate([common, rare])
        matrix = mx.concatenate([vocab.matrix, _output_rows(target, mx.array(rare))])
        super().__init__(target.kernels, DraftVocab(mx.array(ids), matrix))
        self._copy_rows, self._first_rare = copy_rows, len(common)
        unseen = np.cumsum(tokens[:, None] == rare, axis=0) == 0
        unseen[:, -1] = True
        self._mask = mx.array(unseen * np.float32(MASKED))
        columns = {token: column for column, token in enumerate(ids[:-1].tolist())}
        self._columns, self._rows = map(mx.array, _matches(tokens.tolist(), columns, steps))

    def head_logits(self, states: mx.array, step: int, positions: slice) -> mx.array:
        rare, match = self._bonuses(states, step, positions)
        logits = self._logits(states, positions, rare)
        return logits.at[mx.arange(len(states)), self._columns[step, positions]].add(match[:, 0])

    def surrogate_loss(
        self, grad: mx.array, states: mx.array, step: int, positions: slice
    ) -> mx.array:
        grad = mx.stop_gradient(grad)
        rare, match = self._bonuses(states, step, positions)
        at_match = mx.take_along_axis(grad, self._columns[step, positions, None], axis=1)
        copied = (rare * grad[:, self._first_rare :]).sum() + (match * at_match).sum()
        return super().surrogate_loss(grad, states, step, positions) + copied

    def _bonuses(self, states: mx.array, step: int, positions: slice) -> tuple[mx.array, mx.array]:
        """For every rare token, and for the one that a match offers."""
        rows, bonuses = self._rows[step, positions, None], states @ self._copy_rows.T
        return bonuses[:, :1], mx.take_along_axis(bonuses, rows, axis=1) * (rows > 0)

    def _logits(self, states: mx.array, positions: slice, bonus: mx.array | int = 0) -> mx.array:
        common, rare = mx.split(super()._logits(states, positions), [self._first_rare], axis=1)
        return mx.concatenate([common, rare + self._mask[positions] + bonus], axis=1)


def _matches(tokens: list[int], columns: dict[int, int], steps: int) -> np.ndarray:
    """By step and position, the column that a match offers next, and its copy row or 0."""
    found, matcher = np.zeros((2, steps, len(tokens)), np.int32), Matcher([])
    for end, token in enumerate(tokens):
        matcher.append(token)
        for step, (offer, row) in enumerate(match_offers(matcher, min(steps, len(tokens) - end))):
            found[:, step, end + step] = columns[offer], row
            if tokens[end + step + 1 : end + step + 2] != [offer]:
                break
    return found


def _output_rows(target: Target, ids: mx.array) -> mx.array:
    weight = weight_of(target.output_layer)
    assert weight is not None
    matrix, _, scales, biases, bits, group_size, mode = weight.rows(ids)
    if scales is not None:
        matrix = mx.dequantize(matrix, scales, biases, group_size, bits, mode)
    return matrix.astype(mx.float32)
