"""The tokens that a drafter scores: part of the model's output matrix, or a matrix of its own."""

from collections.abc import Callable
from typing import Any, NamedTuple

import mlx.core as mx
import mlx.nn as nn

from ..kernels import Weight
from .head import BITS, GROUP_SIZE
from .layers import weight_of


class DraftOutput(NamedTuple):
    weight: Weight
    ids: mx.array | None = None  # each row's token, if that is not its index


class DraftNetwork(nn.Module):
    """Of a drafter with a checkpoint of its own. It may bring an embedding and an output matrix."""

    def __init__(self, config: Any, width: int, own_embedding: bool, own_output: bool) -> None:
        """`config` has the model's `vocab_size`, and the `output_size` of the tokens drafted."""
        super().__init__()
        self.config, few_tokens = config, config.output_size < config.vocab_size
        if own_embedding:
            self.embed_tokens = nn.Embedding(config.vocab_size, width)
        if own_output or few_tokens:
            self.lm_head = nn.Linear(width, config.output_size, bias=False)
        if few_tokens:
            self.d2t = mx.zeros(config.output_size, mx.int32)  # each output's token, less its index

    @property
    def token_ids(self) -> mx.array | None:
        """The token of each output, or None if that is its index."""
        return (self.d2t + mx.arange(len(self.d2t))).astype(mx.uint32) if "d2t" in self else None

    def embed(self, tokens: mx.array, as_model: Callable[[mx.array], mx.array]) -> mx.array:
        """`[1, tokens, width]`."""
        return self.embed_tokens(tokens[None]) if "embed_tokens" in self else as_model(tokens)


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
