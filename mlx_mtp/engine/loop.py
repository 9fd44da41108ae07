"""The one decode loop."""

from collections.abc import Generator

from ..sampling import Pick, Sampler
from .drafting import Drafting
from .sequence import Sequence


def decode(sequence: Sequence, sampler: Sampler, drafting: Drafting) -> Generator[Pick, None, None]:
    """Yield the model's tokens until the sequence ends or the generator is closed.

    A pass runs over the anchor, which is the model's latest pick, and the drafts that follow it.
    The anchor is yielded only once its pass is queued. So the device works while the host handles
    text, as in mlx-lm, and every token yielded is a row of the current pass: stopping at any of
    them is a rollback.
    """
    with sequence.settled_on_exit(drafting.leave):
        logits, hidden = sequence.prefill(drafting.prefill)
        anchor = next(sampler.pick(logits, None))
        sequence.start(anchor)
        drafts = drafting.propose(hidden, [anchor], sequence.max_depth(1))

        while not sequence.ends_at(anchor):
            logits, hidden = sequence.verify(anchor, drafts)
            picks = sampler.pick(logits, drafts)
            yield sequence.keep(anchor)

            kept, held = [], []
            for anchor in picks:  # the accepted drafts, then the model's own next token
                kept.append(anchor)
                if anchor.from_draft and sampler.stateful:
                    yield sequence.keep(anchor)  # its callables must not run ahead of the consumer
                elif anchor.from_draft:
                    held.append(anchor)
            drafts = drafting.propose(hidden, kept, sequence.max_depth(len(held) + 1))
            yield from map(sequence.keep, held)

        yield sequence.keep_last(anchor)
