"""One generation, with all of its state. The loaded model is shared."""

import math
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from typing import Any

import mlx.core as mx

from ..cache import Caches, Prefix
from ..drafters import Draft, Drafter, select_drafters
from ..errors import MTPError
from ..estimates import MAX_DEPTH, Acceptance
from ..kernels import Tree
from ..models import Hidden, Segment, Target
from ..sampling import Sampler, Token, make_settings
from .options import Options
from .reply import NonFiniteLogits, Reply
from .reuse import Reuse
from .stats import Cycle, Response, Stats

# After these errors, what the caches hold cannot be trusted. MLX's own are the first two.
DEVICE_FAULTS = RuntimeError, MemoryError, NonFiniteLogits


class Request:
    """Between two steps, its caches hold every token but the newest, which the next pass reads.

    Making one checks the arguments, and computes nothing.
    """

    caches: Caches
    reuse: Reuse  # where the caches come from, and where they go in the end
    offset: int  # the tokens before the prompt, which the caller's `prompt_cache` holds
    position: int  # how many of this request's tokens the caches hold
    drafters: dict[str, Drafter]
    layers: set[int]  # whose states the drafters read
    state: dict[str, Any]  # each drafter's own
    _frozen_model: object  # the state of the model that the caches were made for

    def __init__(
        self,
        target: Target,
        tokenizer: Any,
        prompt: list[int],
        options: Options,
        **sampler_options: Any,
    ) -> None:
        self.target, self.tokenizer, self.prompt, self.options = target, tokenizer, prompt, options
        self.known_tokens = list(prompt)  # and the reply, less what the device is still computing
        self.stats = Stats(target.kernels.name)
        self._open_caches()
        self.reply = Reply(self.known_tokens, tokenizer, options, self._token_limit(), self.stats)
        settings = make_settings(options, target.vocab_size)
        self.sampler = Sampler(settings, target.kernels, prompt, self.offset, **sampler_options)
        self._choose_drafters()
        self.acceptance: dict[str, Acceptance] = {}  # the controller's estimates, by drafter
        self.cycle: Cycle | None = None  # the last pass, as the trace shows it
        self.finished = False
        self.error: Exception | None = None

    @property
    def tokens(self) -> list[int]:
        """The prompt and the reply so far. This waits for the device."""
        self.reply.wait()
        return self.known_tokens

    @property
    def ended(self) -> bool:
        return self.reply.ended

    # Reading the prompt, or after a preemption the reply so far too

    def start(self, others: Sequence[Prefix] = ()) -> None:
        """Join a batch. `others` are the caches of running requests with a prefix in common."""
        self._started = True
        self.reuse.resume(self, others)
        if not self.reply.sampled:
            self.reply.begin(cached_tokens=self.position)

    @property
    def prefill_left(self) -> int:
        """The last token is not counted, since `step` reads it."""
        return max(0, len(self.known_tokens) - 1 - self.position)

    def next_chunk(self, limit: int) -> int:
        """The size of the prefill's next chunk. It is 0 while an image is being encoded."""
        limits = limit, self.prefill_left, self.options.prefill_step_size
        end = self.position + int(min(*limits, self.reuse.room_in_chunk(self)))
        if images := self.options.images:
            end = images.chunk_end(self.position, end)
        return end - self.position

    def begin_chunk(self, size: int) -> Segment:
        segment = self._segment(mx.array(self.known_tokens[self.position :][:size], mx.uint32))
        if self.options.keeps_caches:
            self.caches.copy_before_pass()
        return segment

    def end_chunk(self) -> None:
        self.reuse.end_chunk(self)
        self.reply.report_progress(self.position)
        if self.reply.error and not self.reply.sampled:  # a drafter's; do not read on in vain
            raise self.reply.error

    # What `step` calls, in its order

    @property
    def max_depth(self) -> int:
        """The most drafts that the next pass may have. It also gives one token of its own."""
        room = min(self.reply.max_tokens - self.reply.sampled, self.reuse.room_in_pass(self))
        return max(0, int(min(MAX_DEPTH, room - 1))) if self._prompt_is_read else 0

    def begin_pass(self, drafter: str | None, draft: Draft) -> Segment:
        """This request's part of the pass: its newest token, and then the drafts."""
        sampled, tokens = self.reply.sampled, self.reply.newest.array
        self.cycle = Cycle(sampled, drafter if draft else None) if sampled else None
        if draft.tokens is not None:
            tokens = mx.concatenate([tokens, draft.tokens])
        return self._segment(tokens, draft.tree)

    def next_token(self, sample: Callable[[int], Token], row: int) -> Token | None:
        """Add the model's token after this row of the pass to the reply, unless that has ended."""
        with self.isolated(after_its_tokens=True):
            # The token before may have ended the text. Row 0 spares the wait, unless sampling calls
            # a user's code, which must not see a token beyond the end.
            if row or self.sampler.stateful:
                self.reply.wait()
            if not self.ended:
                self.reply.add(token := sample(row), None if row else self.cycle)
                self._prompt_is_read = True
                return token
        return None

    def keep(self, path: Sequence[int]) -> None:
        """Of the last pass, only these rows stay in the caches."""
        self.caches.keep(path)
        self.position += len(path)

    def update_drafters(self, hidden: Hidden) -> None:
        self.reuse.hidden = own = {layer: hidden[layer] for layer in self.layers}
        with self.isolated(after_its_tokens=True):
            for drafter in self.drafters.values():
                drafter.update(self, own)

    # Between steps

    def responses(self, overlap: bool) -> Iterator[Response]:
        """Wait for the tokens that can be sent now. Each counts as sent once it has been taken.

        With `overlap` the newest stays in flight, so the next pass is queued behind it.
        """
        reply = self.reply
        overlap = overlap and 1 < reply.sampled < reply.max_tokens  # the first and last go at once
        reply.wait(leave=1 if overlap else 0)
        # Then only tokens that a pass has read are sent, whether or not a drafter has waited for
        # more. So it is with a `prompt_cache`, which must hold every token that was sent.
        if overlap or self.options.prompt_cache is not None:
            return self._send(until=min(reply.known, self.position - len(self.prompt)))
        return self._send(until=reply.known)

    def _send(self, until: int) -> Iterator[Response]:
        while self.reply.sent < until and not self.finished:
            response = self.reply.send()
            if response.finish_reason:
                with self.isolated():
                    self.close()  # so the caches are settled for a consumer that stops here
            yield response
        if self.reply.error and not self.finished:
            self.fail(self.reply.error)

    def follow_model(self) -> None:
        """If the user has changed the model, go on with it, without drafts or a prefix cache."""
        if (now := self.target.refresh(only_if_due=True)) is not self._frozen_model:
            self.caches.settle()
            self._frozen_model, self.caches = now, self.target.caches(self.caches.layers)
            self.caches.length, self.reuse.tracker = self.offset + self.position, None
            self._close_drafters()

    def preempt(self) -> None:
        """Give up the caches. When it starts again, it reads the prompt and its reply so far."""
        self.reply.wait()
        self._release()
        self._open_caches()
        self._choose_drafters()

    # Ending

    def close(self) -> None:
        """End at the last token sent. Any number of calls may follow the first."""
        if not self.finished:
            self.finished = True
            self._release()

    def fail(self, error: Exception) -> None:
        """End with this error, which the scheduler hands over."""
        self.error, tracker = self.error or error, self.reuse.tracker
        # The prefix that it began from may be the cause, unless the error names one of the user's.
        suspect = not self.reply.sent and type(error) is not MTPError
        if (tracker and suspect and tracker.distrust()) or isinstance(error, DEVICE_FAULTS):
            self.reuse.tracker = None  # so the prefix cache gets nothing from it
        with suppress(Exception):  # a device that has failed may fail again
            self.close()

    @contextmanager
    def isolated(self, after_its_tokens: bool = False) -> Iterator[None]:
        """An error in this block ends this request, and leaves the rest of the batch alone.

        With `after_its_tokens`, those that it has sampled are sent first, as in plain decoding.
        """
        try:
            yield
        except Exception as error:
            (self.reply.fail if after_its_tokens else self.fail)(error)

    def _release(self) -> None:
        """Hand the caches on if anyone wants them, and free them, since a request may linger."""
        if self.options.images:
            self.options.images.close()
        self.reply.in_flight.clear()
        try:
            if self._started:
                self.reuse.close(self, end=min(self.position, len(self.prompt) + self.reply.sent))
                self._close_drafters()
        finally:
            self.caches.clear()
            self.reuse, self.state = Reuse(self.target, self.options), {}

    def _close_drafters(self) -> None:
        drafters, self.drafters, self.layers = self.drafters, {}, set()
        for drafter in drafters.values():
            drafter.close(self)

    def _open_caches(self) -> None:
        self._frozen_model = self.target.refresh(only_if_due=True)
        self.reuse = Reuse(self.target, self.options)
        self.caches = self.reuse.open(self.known_tokens, len(self.prompt))
        self.offset, self.position = self.caches.length, 0
        self._started = self._prompt_is_read = False

    def _choose_drafters(self) -> None:
        options, history = self.options, self.target.attachment.history
        drafters, self.stats.mtp_off = select_drafters(
            self, options.drafter, options.depth, options.draft_model, self.reuse.draft_caches
        )
        if options.drafter == options.depth == "auto" and not self.reuse.draft_caches:
            history.requests += 1
            drafters = [d for d in drafters if history.worth_prefill(d.name, d.owner)]
        self.drafters, self.state = {drafter.name: drafter for drafter in drafters}, {}
        self.layers = {layer for drafter in drafters for layer in drafter.layers}
        self.takes_trees = bool(drafters) and self.target.takes_trees(self.caches)

    def _segment(self, tokens: mx.array, tree: Tree | None = None) -> Segment:
        self.reuse.quantise_if_due(self)
        return self.options.overlay(Segment(tokens, self.caches, tree), self.position)

    def _token_limit(self) -> float:
        limit = math.inf if self.options.max_tokens == -1 else self.options.max_tokens
        size, used = self.target.attachment.context_size, self.offset + len(self.prompt)
        if size is None or self.options.max_kv_size is not None:
            return limit
        if used >= size:
            raise MTPError(
                f"the prompt has {used:,} tokens, which leaves no room in the model's context of "
                f"{size:,}; shorten it"
            )
        return min(limit, size - used)
