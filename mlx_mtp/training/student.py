"""The head as it is trained, in float32, and as it is then stored."""

import mlx.core as mx
import mlx.nn as nn
from mlx_lm.utils import dequantize_model

from ..checkpoints import StoredHead
from ..models import Head, Target, put_on_kernels, weight_of
from ..models.fitting import cast, stored_tensors
from ..models.head import build_head, new_head, quantise_head
from ..models.plain import with_head_layer
from .gradients import WithGradients


def student(target: Target, start: StoredHead | None) -> Head:
    """A copy of `start`, or a new head. It stays in the mode in which it decodes."""
    assert target.attachment.family is not None
    family = with_head_layer(target.attachment.family)
    text = family.text_model(target.model)
    if start is None:
        head = new_head(family, text)
        head.norm.weight = _output_gain(target, text.model.norm)
    else:
        head = dequantize_model(build_head(family, text, start, mx.float32))
    if weight_of(target.output_layer):
        head.let_copy()
    put_on_kernels(head, WithGradients(target.kernels), family, ours=True)
    return head.eval()


def stored(head: Head, target: Target, vocab: mx.array, source: str, small: bool) -> StoredHead:
    """This uses `head` up."""
    assert target.attachment.family is not None
    cast(head, target.dtype)
    if small:
        quantise_head(head)
    tensors = stored_tensors(head, target.attachment.family.stored_prefixes)
    return StoredHead(source, tensors, vocab if len(vocab) < target.vocab_size else None, True)


def _output_gain(target: Target, norm: nn.Module) -> mx.array:
    """The gain of the model's last norm, which some families store less 1."""
    return norm(mx.ones(norm.weight.shape, target.dtype)).astype(mx.float32)
