"""Gives a loaded model a draft model."""

import mlx.nn as nn

from ..drafters import require_same_vocabulary
from ..models import Target, attach, quantise_head
from .memory import evaluate_gradually


def attach_draft_model(model: nn.Module, draft: nn.Module) -> None:
    """`draft` was loaded lazily, for this alone. Its 16-bit matrices become 8-bit ones.

    That nearly halves the time of a draft step, and no draft can change the text.
    """
    require_same_vocabulary(Target(model), Target(draft))
    loaded = draft.mtp
    quantise_head(draft)
    attached = attach(draft, loaded.kernels, loaded.context_size)
    attached.vocabulary, attached.check_tokens = loaded.vocabulary, loaded.check_tokens
    evaluate_gradually(draft)
    model.mtp.draft_model = draft
