"""Gemma 4: sliding and full attention, capped logits, and an assistant in place of a head."""

import mlx.core as mx
import mlx.nn as nn
from mlx_lm.models import gemma4_text

from .family import Family


def _soft_capped(text: nn.Module, logits: mx.array) -> mx.array:
    cap = text.final_logit_softcapping
    return logits if cap is None else gemma4_text.logit_softcap(cap, logits)


GEMMA4 = Family(
    text_model=lambda model: model.get("language_model", model),
    head_layer=None,
    subclasses={},
    windows=True,
    final_logits=_soft_capped,
)
