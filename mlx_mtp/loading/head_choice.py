"""Where the files leave a head's norms or its source in doubt, measures which drafts best."""

from collections.abc import Callable
from contextlib import suppress
from typing import Any

import mlx.core as mx
import mlx.nn as nn
from mlx.utils import tree_flatten

from ..checkpoints import Found, Layout, check_made_for, head_of_repo, read_layout
from ..errors import MTPError
from ..models import Head, Target, attach_head
from ..models.head import other_readings

TEXT = """\
Why does ice float? Water expands as it freezes, so a block of ice weighs less than the water that
it displaces. A lake therefore freezes from the top down, and fish can live through the winter.

def mean(values):
    if not values:
        raise ValueError("values must not be empty")
    return sum(values) / len(values)

The mean of 2, 4 and 9 is (2 + 4 + 9) / 3 = 5.
"""
MAX_TOKENS = 128
# A reading or a head replaces the present one only if it wins by so many standard errors.
SIGNIFICANCE = 3.0

Meter = Callable[[], mx.array]


def settle_head(model: nn.Module, tokenizer: Any, config: dict[str, Any], found: Found) -> None:
    """Keep the best of the attached head and its rivals, each with its best reading."""
    attachment = model.mtp
    if not isinstance(attachment.head, Head):
        return
    if not (found.rivals or _norms_in_doubt(model, found.layout)):
        return
    measure = _acceptance_meter(model, tokenizer.encode(TEXT)[:MAX_TOKENS])
    best = _settle_norms(model, found.layout, measure)
    for repo in found.rivals:
        held = attachment.head, attachment.draft_output
        with suppress(MTPError):  # a rival that cannot be had, or does not fit, has lost
            if layout := head_of_repo(repo):
                check_made_for(layout, config)
                attach_head(model, read_layout(layout))
                if _is_better(scores := _settle_norms(model, layout, measure), best):
                    best = scores
                    continue
        attachment.head, attachment.draft_output = held


def _norms_in_doubt(model: nn.Module, layout: Layout) -> bool:
    return layout.facts.shifted is None and bool(model.mtp.family.unshifted_below)


def _acceptance_meter(model: nn.Module, ids: list[int]) -> Meter:
    """The meter gives, for each position, the chance that the attached head's draft is accepted.

    Unlike a count of greedy matches, that also shows a wrong gain in the head's last norm.
    """
    target, decoder = Target(model), model.mtp.family.text_model(model).model
    tokens = mx.array([ids])

    def probabilities(hidden: mx.array) -> mx.array:
        return mx.softmax(target.logits(hidden[0]).astype(mx.float32), axis=-1)

    hidden, embeddings = decoder(tokens), decoder.embed_tokens(tokens[:, 1:])
    wanted = probabilities(hidden[:, 1:])

    def measure() -> mx.array:
        drafted = probabilities(model.mtp.head(embeddings, hidden[:, :-1]))
        scores = mx.minimum(wanted, drafted).sum(axis=-1)
        mx.eval(scores)
        return scores

    return measure


def _settle_norms(model: nn.Module, layout: Layout, measure: Meter) -> mx.array:
    """Switch norms to their other reading while that helps. Returns the head's acceptance."""
    head, best = model.mtp.head, measure()
    if not _norms_in_doubt(model, layout):
        return best
    others = other_readings(model.mtp.family, read_layout(layout), Target(model).dtype)
    guessed = dict(tree_flatten(head.parameters()))

    def trial(names: list[str]) -> mx.array:
        head.load_weights([(name, others[name]) for name in names], strict=False)
        scores = measure()
        head.load_weights([(name, guessed[name]) for name in names], strict=False)
        return scores

    while others:
        # Several wrong norms can hide the gain from mending one, so all are tried together too.
        results = [(trial(names), names) for names in ([*others], *([name] for name in others))]
        # The last norm's mean is weak evidence, so there any gain outweighs it.
        wins = [
            (scores, names)
            for scores, names in results
            if _is_better(scores, best, 0 if names == ["norm.weight"] else SIGNIFICANCE)
        ]
        if not wins:
            break
        scores, names = max(wins, key=lambda result: float(result[0].mean()))
        head.load_weights([(name, others.pop(name)) for name in names], strict=False)
        best = scores
    return best


def _is_better(scores: mx.array, baseline: mx.array, margin: float = SIGNIFICANCE) -> bool:
    gains = scores - baseline
    return bool(gains.mean() > margin * gains.std() / len(gains) ** 0.5)
