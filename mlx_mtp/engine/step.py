"""The one decode step, for every model, drafter, device and front end."""

from collections.abc import Callable, Sequence
from typing import cast

import mlx.core as mx

from ..drafters import Draft, Drafter, best_tree
from ..models import Hidden, Target
from ..sampling import Token
from .controller import Choice, Outcome
from .request import Request


def step(target: Target, requests: Sequence[Request], choices: Sequence[Choice]) -> list[Outcome]:
    """Give each request one token of the model's, and any drafts that it would have chosen too.

    MLX is lazy, so the work is only queued until `accept` compares a token with a draft. A step
    without drafts compares nothing, and returns while the device is still computing its tokens.
    """
    # Draft.
    drafts = propose(requests, choices)

    # Verify: one pass over the weights scores each request's newest token and its drafts.
    segments = [
        request.begin_pass(choice.drafter, draft)
        for request, choice, draft in zip(requests, choices, drafts, strict=True)
    ]
    outputs = target.forward(segments, {layer for request in requests for layer in request.layers})
    # Sampling is queued for all requests before any is waited for. `sample(row)` gives a token.
    samples = [
        request.sampler.sample(cast(mx.array, output.logits), draft.tokens, draft.tree)
        for request, draft, output in zip(requests, drafts, outputs, strict=True)
    ]

    outcomes = []
    for request, draft, output, sample in zip(requests, drafts, outputs, samples, strict=True):
        # Accept.
        path = accept(request, draft, sample)
        outcomes.append(Outcome(draft, accepted=len(path) - 1))
        # Roll back.
        request.keep(path)
        # Update the drafters, with the model's states for the tokens that stay.
        request.update_drafters(rows_of(output.hidden, path))
    return outcomes


def propose(requests: Sequence[Request], choices: Sequence[Choice]) -> list[Draft]:
    """A tree is grown for one request. For chains, a drafter runs once for all that chose it."""
    drafts = dict.fromkeys(requests, Draft())
    groups: dict[int, tuple[Drafter, dict[Request, int]]] = {}  # by the drafter's weights
    for request, choice in zip(requests, choices, strict=True):
        if choice.drafter is None:
            continue
        drafter = request.drafters[choice.drafter]
        if choice.tree:
            with request.isolated(after_its_tokens=True):
                drafts[request] = best_tree(drafter, request, choice.tree)
        else:
            _, depths = groups.setdefault(id(drafter.owner), (drafter, {}))
            depths[request] = choice.depth
    for drafter, depths in groups.values():
        try:
            proposed = cast(list[Draft], drafter.propose([*depths], [*depths.values()]))
            drafts.update(zip(depths, proposed, strict=True))
        except Exception as error:  # it ends these requests, and no others
            for request in depths:
                request.reply.fail(error)
    if queued := [draft.tokens for draft in drafts.values() if draft]:
        mx.async_eval(queued)  # the device drafts while the host builds the verify pass
    return [d if request.takes_trees else d.first_chain() for request, d in drafts.items()]


def accept(request: Request, draft: Draft, sample: Callable[[int], Token]) -> list[int]:
    """Walk down the draft for as long as it has the model's own token. Returns the rows passed.

    Row 0 is the request's newest token, which is no draft, so it always stays.
    """
    path = [0]
    while (token := request.next_token(sample, path[-1])) is not None:
        if (row := draft.child(path[-1], token)) is None:
            break
        token.from_draft = True
        path.append(row)
    if request.cycle:
        request.cycle.set_drafts(draft)
    return path


def rows_of(hidden: Hidden, path: list[int]) -> Hidden:
    """A chain's accepted rows are its first ones, which a slice takes without a copy."""
    rows = slice(len(path)) if path[-1] == len(path) - 1 else mx.array(path)
    return {
        layer: states if states.shape[1] == len(path) else states[:, rows]
        for layer, states in hidden.items()
    }
