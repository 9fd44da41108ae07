"""Says which drafters a request gets."""

from typing import Any

import mlx.nn as nn

from ..cache import Caches
from ..errors import MTPError
from ..models import Head, Target
from ..sampling import Sampler
from .assistant import AssistantDrafter
from .base import Drafter, MtpDrafter
from .block import BlockDrafter
from .forced import ForcedDrafter, Forcing
from .model import ModelDrafter
from .mtp import HeadDrafter
from .ngram import NgramDrafter

DRAFTERS = ("auto", "mtp", "block", "model", "ngram")
LONG_MATCH = 6  # tokens; under `auto`, shorter n-gram matches are left alone


def mtp_drafter(target: Target) -> type[MtpDrafter]:
    """The drafter for a model that has a head."""
    return HeadDrafter if isinstance(target.attachment.head, Head) else AssistantDrafter


def select_drafters(
    target: Target,
    sampler: Sampler,
    caches: Caches,
    prompt: list[int],
    name: str,
    depth: int | str,
    draft_model: nn.Module | None = None,
    draft_caches: list[Any] | None = None,
) -> tuple[list[Drafter], str | None]:
    """The drafters to use, and why the head is not among them if it is not."""
    attachment = target.attachment
    draft_model = draft_model or attachment.draft_model
    if depth == 0:
        return [], "the depth is 0"
    if name == "mtp" and attachment.head is None:
        raise MTPError(f"cannot draft with MTP: {attachment.why_no_head}")
    if name == "block" and attachment.block is None:
        raise MTPError("no block drafter is loaded; name one with --draft-model")
    if name == "model" and draft_model is None:
        raise MTPError(
            "cannot draft with a model, since none is given; name one with --draft-model"
        )
    if target.has_user_code and name == depth == "auto":
        # Such code may count its calls or treat a pass's last token apart, and so change the text.
        why = "the model runs code of yours, which would see the drafts; set a depth to allow that"
        return [], _said_once(target, why)
    if caches.obstacle:
        why = f"this model's {caches.obstacle} cannot be rolled back"
        if (name, draft_model) != ("auto", None):
            raise MTPError(f"cannot draft: {why}; use depth 0")
        return [], _said_once(target, "; ".join(filter(None, (attachment.why_no_head, why))))
    if name == "ngram":
        return [NgramDrafter(prompt)], "the drafter is ngram"
    if not target.shows_states and (attachment.head or attachment.block) and name != "model":
        why = "code of yours lies around the model's layers, and hides their states"
        if name != "auto":
            raise MTPError(f"cannot draft: {why}; use the ngram drafter")
        return [NgramDrafter(prompt, LONG_MATCH)], _said_once(target, why)
    drafters: list[Drafter] = []
    if name in ("auto", "mtp") and attachment.head is not None:
        drafters.append(mtp_drafter(target)(target, sampler, caches, prompt))
    block = attachment.block  # the user may have removed layers that it reads
    if name in ("auto", "block") and block and max(block.config.taps) < len(target.model.layers):
        drafters.append(BlockDrafter(target, sampler))
    if name in ("auto", "model") and draft_model is not None:
        draft = Target(draft_model)
        drafters.append(ModelDrafter(target, draft, sampler, prompt, caches.length, draft_caches))
    if name != "auto":
        return drafters, None if name == "mtp" else f"the drafter is {name}"
    if not drafters:
        _said_once(target, attachment.why_no_head)
    mtp_off = attachment.why_no_head if attachment.head is None else None
    forced = [ForcedDrafter(p, prompt) for p in sampler.processors if isinstance(p, Forcing)]
    return [*drafters, *forced, NgramDrafter(prompt, LONG_MATCH)], mtp_off


def _said_once(target: Target, why: str) -> str:
    target.warn_once(f"MTP is off: {why}.")
    return why
