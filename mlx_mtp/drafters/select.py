"""Says which drafters a request gets."""

from collections.abc import Iterator
from typing import Any

from ..errors import MTPError
from ..models import Assistant, Target
from . import block, eagle
from .assistant import AssistantDrafter
from .base import Drafter, DraftRequest
from .forced import ForcedDrafter, Forcing
from .model import ModelDrafter
from .mtp import HeadDrafter
from .ngram import NgramDrafter
from .user import UserDrafter

# A drafter's checkpoint is of the first of these that knows it. The last refuses what none does.
FORMATS = {own.drafter.name: own for own in (eagle.FORMAT, block.FORMAT)}
LONG_MATCH = 6  # tokens; under `auto`, shorter n-gram matches are left alone


def select_drafters(
    request: DraftRequest, wanted: Any, depth: int | str, draft_model: Any, draft_caches: list[Any]
) -> tuple[list[Drafter], str | None]:
    """The drafters to use, and why the head is not among them if it is not."""
    target, attachment = request.target, request.target.attachment
    draft_model = draft_model or attachment.draft_model
    if depth == 0:
        return [], "the depth is 0"
    if target.has_user_code and wanted == depth == "auto":
        # Such code may count its calls or treat a pass's last token apart, and so change the text.
        why = "the model runs code of yours, which would see the drafts; set a depth to allow that"
        return [], _said_once(target, why)
    if kind := request.caches.without_rollback:
        why = f"this model's {kind} cannot be rolled back"
        if (wanted, draft_model) != ("auto", None):
            raise MTPError(f"cannot draft: {why}; use depth 0")
        return [], _said_once(target, "; ".join(filter(None, (attachment.why_no_head, why))))
    if not isinstance(wanted, str):
        return [UserDrafter(wanted, target)], "the drafter is your own"
    if wanted == "ngram":
        return [NgramDrafter()], "the drafter is ngram"

    networks = [
        *_networks(target, draft_model if wanted in ("auto", "model") else None, draft_caches)
    ]
    why_no_head = attachment.why_no_head if attachment.head is None else None
    if not target.shows_states and any(drafter.layers for drafter in networks):
        networks = [drafter for drafter in networks if not drafter.layers]
        why_no_head = "code of yours lies around the model's layers, and hides their states"
    if wanted != "auto":
        if not (named := [drafter for drafter in networks if drafter.name == wanted]):
            raise MTPError(_MISSING[wanted].format(why_no_head))
        return named, None if wanted == "mtp" else f"the drafter is {wanted}"
    if not networks:
        _said_once(target, why_no_head or "")
    elif depth != "auto" and networks[0].name != "mtp":  # with no timing to choose by
        networks, why_no_head = networks[:1], why_no_head or f"the drafter is {networks[0].name}"
    forced = [ForcedDrafter(own) for own in request.sampler.processors if isinstance(own, Forcing)]
    return [*networks, *forced, NgramDrafter(LONG_MATCH)], why_no_head


def _networks(target: Target, draft_model: Any, draft_caches: list[Any]) -> Iterator[Drafter]:
    """The model's drafters that have weights. One that the user had to name comes first."""
    attachment = target.attachment
    if draft_model is not None:
        yield ModelDrafter(target, Target(draft_model), draft_caches)
    for name, network in attachment.drafters.items():
        if max(network.config.taps) < len(target.model.layers):  # the user may have removed some
            yield FORMATS[name].drafter(network)
    if (head := attachment.head) is not None:
        yield AssistantDrafter(head) if isinstance(head, Assistant) else HeadDrafter(head)


_MISSING = {
    "mtp": "cannot draft with MTP: {}",
    **{
        name: f"no {name} drafter is loaded that can read this model; name one with --draft-model"
        for name in FORMATS
    },
    "model": "cannot draft with a model, since none is given; name one with --draft-model",
}


def _said_once(target: Target, why: str) -> str:
    target.warn_once(f"MTP is off: {why}.")
    return why
