"""The one decode step, for every model, drafter, device and front end."""

from collections.abc import Iterator, Sequence

from ..models import Target
from ..sampling import Token
from .request import Request
from .speculator import Draft, Speculator
from .stats import Response


def step(
    target: Target, speculator: Speculator, requests: Sequence[Request]
) -> Iterator[tuple[Request, Response]]:
    """Advance a batch by one pass, and yield each token as it is committed.

    A request's part of the pass is its last token and the drafts after it, or else a chunk of its
    prompt. What is not committed leaves the caches, so a request can end at any token.
    """
    # Draft. Everything here and in the verify pass is queued on the device, and not waited for.
    drafts = speculator.draft(requests)
    batch = list(zip(requests, drafts, strict=True))

    # Verify: one pass over the weights scores every request's drafts.
    segments = [request.begin_pass(draft.tokens) for request, draft in batch]
    outputs = target.forward(segments, {layer for request in requests for layer in request.layers})
    samples = [r.sample(output, d.tokens) for (r, d), output in zip(batch, outputs, strict=True)]

    # While the device works, hand over the tokens that the step before this one sampled.
    for request in requests:
        with request.isolated():
            yield from request.commit_last()

    # Accept and commit. The first token that is not its draft is the next step's last token.
    for (request, draft), sampled in zip(batch, samples, strict=True):
        with request.isolated():
            for token in () if request.finished else accept(draft, sampled):
                yield from request.commit(token) if token.from_draft else request.advance(token)
                if request.finished:
                    break
            request.commit_chunk()
    speculator.observe()


def accept(draft: Draft, sampled: Iterator[Token]) -> Iterator[Token]:
    """The model's own tokens, up to the first that differs from its draft."""
    for position, token in enumerate(sampled):
        token.from_draft = position < draft.depth and token.id == draft.ids[position]
        draft.accepted += token.from_draft
        yield token
        if not token.from_draft:
            return
