"""The one decode step, for every model, drafter, device and front end."""

from collections import defaultdict
from collections.abc import Callable, Sequence
from typing import cast

import mlx.core as mx

from ..drafters import Draft, best_tree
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

    # Verify: one pass over the weights scores each request's last token and its drafts.
    segments = [
        r.begin_pass(c.drafter, d) for r, c, d in zip(requests, choices, drafts, strict=True)
    ]
    outputs = target.forward(segments, {layer for r in requests for layer in r.layers})
    samplers = [
        request.sampler.sample(output.logits, draft.tokens, draft.tree)  # type: ignore[arg-type]
        for request, draft, output in zip(requests, drafts, outputs, strict=True)
    ]

    outcomes = []
    for request, draft, output, sample in zip(requests, drafts, outputs, samplers, strict=True):
        # Accept.
        path = accept(request, draft, sample)
        outcomes.append(Outcome(draft, accepted=len(path) - 1))
        # Roll back.
        request.keep(path)
        # Update the drafters, with the model's states for the tokens that stay.
        request.update_drafters(rows_of(output.hidden, path))
    return outcomes


def propose(requests: Sequence[Request], choices: Sequence[Choice]) -> list[Draft]:
    """Each drafter runs once, for all the requests that it was chosen for."""
    drafts, groups = dict.fromkeys(requests, Draft()), defaultdict[int, dict[Request, Choice]](dict)
    for request, choice in zip(requests, choices, strict=True):
        if choice.drafter and choice.tree:
            with request.isolated(after_its_tokens=True):
                drafts[request] = best_tree(request.drafters[choice.drafter], request, choice.tree)
        elif choice.drafter:
            groups[id(request.drafters[choice.drafter].owner)][request] = choice
    for group in groups.values():
        [(first, choice), *_], depths = group.items(), [choice.depth for choice in group.values()]
        try:
            proposed = first.drafters[choice.drafter or ""].propose([*group], depths)
            drafts.update(zip(group, cast(list[Draft], proposed), strict=True))
        except Exception as error:  # it ends these requests, and no others
            for request in group:
                request.fail_after_its_tokens(error)
    if queued := [draft.tokens for draft in drafts.values() if draft]:
        mx.async_eval(queued)  # the device drafts while the host builds the verify pass
    return [d if request.takes_trees else d.first_chain() for request, d in drafts.items()]


def accept(request: Request, draft: Draft, sample: Callable[[int], Token]) -> list[int]:
    """Walk down the draft for as long as it has the model's own token. Returns the rows passed."""
    path = [0]
    while token := request.next_token(sample, path[-1]):
        if (row := draft.child(path[-1], token)) is None:
            break
        token.from_draft = True
        path.append(row)
    return path


def rows_of(hidden: Hidden, path: list[int]) -> Hidden:
    rows = slice(len(path)) if path[-1] < len(path) else mx.array(path)
    return {
        layer: states if states.shape[1] == len(path) else states[:, rows]
        for layer, states in hidden.items()
    }
