"""The part of the model's output matrix that a drafter scores."""

from typing import NamedTuple

import mlx.core as mx
import mlx.nn as nn

from ..kernels import Weight
from .head import BITS, GROUP_SIZE
from .layers import weight_of


class DraftOutput(NamedTuple):
    weight: Weight
    ids: mx.array | None = None  # each row's token, if that is not its index


def trimmed_output(layer: nn.Module, ids: mx.array, quantise: bool) -> DraftOutput | None:
    """A copy of the rows for `ids`, or None if the layer is not a plain matrix."""
    whole = weight_of(layer)
    if whole is None:
        return None
    weight = whole.rows(ids)
    if quantise and not weight.bits and weight.matrix.shape[1] % GROUP_SIZE == 0:
        matrix, scales, biases = mx.quantize(weight.matrix, GROUP_SIZE, BITS)
        weight = Weight(matrix, weight.bias, scales, biases, BITS, GROUP_SIZE)
    return DraftOutput(weight, ids.astype(mx.uint32))
