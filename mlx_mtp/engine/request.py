"""One generation, with all of its state. The loaded model is shared."""

import math
import time
from collections import deque
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from typing import Any

import mlx.core as mx

from ..background import clear_cache
from ..cache import Caches, Prefix
from ..drafters import Draft, Drafter, select_drafters
from ..errors import ModelFault, MTPError
from ..estimates import MAX_DEPTH, Acceptance
from ..kernels import Tree
from ..models import Hidden, Segment, Target
from ..sampling import Sampler, Token, make_settings
from .options import Options
from .reuse import Reuse
from .stats import Cycle, Response, Stats
from .text import TextStream


class NonFiniteLogits(ModelFault):
    """The weights or the activations have overflowed."""


@dataclass(slots=True)
class _Output:
    token: Token
    cycle: Cycle | None  # set on a cycle's first token
    text: str = ""
    finish_reason: str | None = None


class Request:
    """Making one refuses what cannot be done, and computes nothing.

    A token is first sampled, which only queues work. It is *in flight* until the host has waited
    for its id, which makes it *known*. Then it is *sent*, as a response. The caches hold all the
    tokens but the newest, which the next pass reads.
    """

    caches: Caches
    reuse: Reuse
    offset: int  # the tokens before the prompt, which the caller's `prompt_cache` holds
    position: int  # how many of this request's tokens the caches hold
    drafters: dict[str, Drafter]
    layers: set[int]  # whose states the drafters read
    state: dict[str, Any]  # each drafter's own
    _frozen_model: object
    _hidden: Hidden  # of the rows that stayed of the last pass

    def __init__(
        self,
        target: Target,
        tokenizer: Any,
        prompt: list[int],
        options: Options,
        **sampler_options: Any,
    ) -> None:
        self.target, self.prompt, self.options = target, prompt, options
        self.known_tokens = list(prompt)
        self._newest = Token.given(prompt[-1])
        self._in_flight, self._unsent = deque[_Output](), deque[_Output]()
        self.generated = self._sampled = 0  # tokens of the reply that were sent, and sampled

        self._open_caches()
        self.max_tokens, self.end_ids = self._token_limit(), set(tokenizer.eos_token_ids)
        settings = make_settings(options, target.vocab_size)
        self.sampler = Sampler(settings, target.kernels, prompt, self.offset, **sampler_options)
        self._text = TextStream(tokenizer.detokenizer, options.stops)
        if options.keep_leading_space:
            self._text.follow(tokenizer.encode("a", add_special_tokens=False))
        self.stats = Stats(target.kernels.name)
        self.cycle: Cycle | None = None  # of the last pass
        self._choose_drafters()
        self.acceptance: dict[str, Acceptance] = {}  # the controller's estimates, by drafter

        self._text_ended = self.finished = False
        self.error: Exception | None = None
        self._coming_error: Exception | None = None
        self.cached_tokens, self._began, self._first_token_at = 0, 0.0, 0.0

    def start(self, others: Sequence[Prefix] = ()) -> None:
        """Join a batch. `others` are the caches of running requests with a prefix in common."""
        self._started = True
        self._hidden = self.reuse.resume(self, others)
        if self.caches.quantised and self.reuse.tracker:
            self._quantise_at = math.inf
        if not self._sampled:
            self._began, self.cached_tokens = time.perf_counter(), self.position
            self._report(self.position)

    # Reading the prompt, or after a preemption the reply so far too

    @property
    def prefill_left(self) -> int:
        return max(0, len(self.known_tokens) - 1 - self.position)

    def next_chunk(self, limit: int) -> int:
        """The size of the prefill's next chunk, which ends at any breakpoint on its way."""
        tracker, images = self.reuse.tracker, self.options.images
        ends = [self.position + min(limit, self.prefill_left, self.options.prefill_step_size)]
        ends += [self._quantise_at - self.offset] * (self._quantise_at > self.caches.length)  # type: ignore[list-item]
        end = int(min(*ends, tracker.next_breakpoint(self.position) if tracker else math.inf))
        return (images.chunk_end(self.position, end) if images else end) - self.position

    def begin_chunk(self, size: int) -> Segment:
        segment = self._segment(mx.array(self.known_tokens[self.position :][:size], mx.uint32))
        if self.options.keeps_caches:
            self.caches.copy_before_pass()
        return segment

    def end_chunk(self) -> None:
        self._quantise_if_due()
        if self.reuse.tracker:
            self.reuse.tracker.take_snapshot(self.position, self._last_states())
        if not self._sampled:
            self._report(self.position)

    # What `step` calls, in its order

    @property
    def max_depth(self) -> int:
        """The most drafts that the next pass may have."""
        # Plain decoding quantises the cache between two given tokens, so no pass may span them.
        room = self._quantise_at - self.caches.length - 1
        most = min(MAX_DEPTH, self.max_tokens - self._sampled - 1, room if room >= 0 else math.inf)
        return max(0, int(most)) if self._decoding else 0

    def begin_pass(self, drafter: str | None, draft: Draft) -> Segment:
        self.cycle = Cycle(self._sampled, drafter if draft else None) if self._sampled else None
        self._draft, tokens = draft, self._newest.array
        if draft.tokens is not None:
            tokens = mx.concatenate([tokens, draft.tokens])
        return self._segment(tokens, draft.tree)

    def next_token(self, sample: Callable[[int], Token], row: int) -> Token | None:
        """Append the model's token after this row of the pass, unless the text has ended."""
        with self.isolated(after_its_tokens=True):
            if row or self.sampler.stateful:  # a user's code must not be called beyond the end
                self.wait()
            if not self.ended:
                self._newest, cycle = sample(row), None if row else self.cycle
                if cycle:
                    cycle.set_drafts(self._draft)
                self._in_flight.append(_Output(self._newest, cycle))
                self._sampled, self._decoding = self._sampled + 1, True
                return self._newest
        return None

    def keep(self, path: Sequence[int]) -> None:
        """Of the last pass, only these rows stay in the caches."""
        self.caches.keep(path)
        self.position += len(path)

    def update_drafters(self, hidden: Hidden) -> None:
        self._hidden = {layer: hidden[layer] for layer in self.layers}
        with self.isolated(after_its_tokens=True):
            for drafter in self.drafters.values():
                drafter.update(self, self._hidden)

    # From sampled tokens to responses

    @property
    def tokens(self) -> list[int]:
        self.wait()
        return self.known_tokens

    @property
    def in_flight(self) -> bool:
        return bool(self._in_flight)

    @property
    def ended(self) -> bool:
        """Whether it is known to need no more tokens. Some may be unsent."""
        return bool(self._text_ended or self._coming_error or self._sampled >= self.max_tokens)

    def wait(self, leave: int = 0) -> None:
        """Make the tokens in flight known, but for the newest `leave`."""
        try:
            while len(self._in_flight) > leave and not self._text_ended:
                self._receive(self._in_flight[0])
        except Exception as error:
            self._text_ended = True
            self.fail_after_its_tokens(error)
        if self._text_ended:
            self._in_flight.clear()

    def _receive(self, output: _Output) -> None:
        token, text, count = output.token, self._text, self.generated + len(self._unsent) + 1
        if not token.is_finite:  # this is the wait, so an interrupt finds the token still in flight
            raise NonFiniteLogits(
                f"the logits of token {count} are not finite: the model has overflowed, as happens "
                "in float16, or every token was ruled out; load the model with --dtype "
                "bfloat16, or check its files and any logits processors"
            )
        if not self._first_token_at:
            self._first_token_at = time.perf_counter()
            self._report(len(self.prompt))
        is_end = token.id in self.end_ids
        output.text = "" if is_end else text.add(token.id)
        if is_end or text.stopped or count >= self.max_tokens:
            output.text += text.finish()
            output.finish_reason = "stop" if is_end or text.stopped else "length"
            self._text_ended = True
        self.known_tokens.append(token.id)
        self._unsent.append(self._in_flight.popleft())

    def responses(self, overlap: bool) -> Iterator[Response]:
        """Wait for the tokens that can be sent now. Each counts as sent once it has been taken.

        With `overlap` the newest stays in flight, so the next pass is queued behind it.
        """
        overlap = overlap and self._sampled > 1 and self._sampled < self.max_tokens
        self.wait(leave=overlap)
        ready = len(self._unsent)
        if overlap or self.options.prompt_cache is not None:  # which must hold every token sent
            ready = min(ready, self.position - len(self.prompt) - self.generated)
        return self._send(ready)

    def _send(self, count: int) -> Iterator[Response]:
        for _ in range(count):
            if not self.finished:
                yield self._response(self._unsent.popleft())
        if self._coming_error and not self.finished:
            raise self._coming_error

    def _response(self, output: _Output) -> Response:
        token = output.token
        self.generated += 1
        self.stats.count(output.cycle, token.from_draft)
        if self.generated % 256 == 0:
            clear_cache()  # as in mlx-lm: the buffers that a growing context outgrew pile up
        if output.finish_reason:
            self.close()  # the caches are settled for a consumer that stops at this response
        read = len(self.prompt) - self.cached_tokens
        return Response(
            text=output.text,
            token=token.id,
            logprobs=token.logprobs,
            from_draft=token.from_draft,
            prompt_tokens=len(self.prompt),
            prompt_tps=read / (self._first_token_at - self._began),
            generation_tokens=self.generated,
            generation_tps=self.generated / (time.perf_counter() - self._first_token_at),
            peak_memory=mx.get_peak_memory() / 1e9,
            finish_reason=output.finish_reason,
            stats=self.stats,
            cached_tokens=self.cached_tokens,
        )

    # Between steps

    def prefix(self) -> Prefix:
        """The caches as they are now, for another request to go on from."""
        self._quantise_if_due()
        return self.reuse.prefix(self, self._last_states(), self.reuse.snapshots(self))

    def follow_model(self) -> None:
        """If the user has changed the model, go on with it, without drafts or a prefix cache."""
        if (now := self.target.refresh(only_if_due=True)) is not self._frozen_model:
            self.caches.settle()
            self._frozen_model, self.caches = now, self.target.caches(self.caches.layers)
            self.caches.length = self.offset + self.position
            self.drafters, self.layers, self.reuse.tracker = {}, set(), None

    def preempt(self) -> None:
        """Give up the caches. When it starts again, it reads the prompt and its reply so far."""
        self.wait()
        self._release(cache_valid=True)
        self._open_caches()
        self._choose_drafters()

    def close(self, error: BaseException | None = None) -> None:
        """End at the last token sent. Any number of calls may follow the first."""
        if not self.finished:
            self.finished = True
            # The first two are how the device fails, after which its buffers cannot be trusted.
            self._release(not isinstance(error, RuntimeError | MemoryError | NonFiniteLogits))

    def fail(self, error: Exception) -> None:
        self.error = self.error or error
        if not self.generated and self.reuse.tracker and self.reuse.tracker.distrust():
            self.reuse.tracker = None  # the prefix that it began from may be the cause
        with suppress(Exception):  # a device that has failed may fail again
            self.close(error)

    def fail_after_its_tokens(self, error: Exception) -> None:
        """The tokens before an error are sent first, as they would be in plain decoding."""
        self._coming_error = self._coming_error or error

    @contextmanager
    def isolated(self, after_its_tokens: bool = False) -> Iterator[None]:
        """An error in this block ends this request, and leaves the rest of the batch alone."""
        try:
            yield
        except Exception as error:
            (self.fail_after_its_tokens if after_its_tokens else self.fail)(error)

    def _open_caches(self) -> None:
        self._frozen_model = self.target.refresh(only_if_due=True)
        self.reuse = Reuse(self.target, self.options)
        self.caches = self.reuse.open(self.known_tokens, len(self.prompt))
        self.offset, self.position = self.caches.length, 0
        self._quantise_at = self.reuse.quantise_at
        self._hidden = {}
        self._started = self._decoding = False

    def _choose_drafters(self) -> None:
        options, history = self.options, self.target.attachment.history
        self.state = {}
        drafters, self.stats.mtp_off = select_drafters(
            self, options.drafter, options.depth, options.draft_model, self.reuse.draft_caches
        )
        if options.drafter == options.depth == "auto" and not self.reuse.draft_caches:
            history.requests += 1
            drafters = [d for d in drafters if history.worth_prefill(d.name, d.owner)]
        self.drafters = {drafter.name: drafter for drafter in drafters}
        self.layers = {layer for drafter in drafters for layer in drafter.layers}
        self.takes_trees = bool(drafters) and self.target.takes_trees(self.caches)

    def _segment(self, tokens: mx.array, tree: Tree | None = None) -> Segment:
        self._quantise_if_due()
        return self.options.overlay(Segment(tokens, self.caches, tree), self.position)

    def _quantise_if_due(self) -> None:
        if self.caches.length >= self._quantise_at:
            self._quantise_at = math.inf
            if self.reuse.tracker:  # a prompt that parts before this token needs the plain cache
                self.reuse.save(self, self._last_states(), self.reuse.snapshots(self))
            self.caches.quantise(self.options.kv_bits or 0, self.options.kv_group_size)

    def _release(self, cache_valid: bool) -> None:
        """Leave the caches as mlx-lm would after the last token sent, if anyone wants them."""
        if self.options.images:
            self.options.images.close()
        if not self._started:
            return
        if not cache_valid:
            self.reuse.tracker = None
        self._in_flight.clear()
        if self.reuse.keeps_caches:
            snapshots = self.reuse.snapshots(self)
            end = min(self.position, len(self.prompt) + self.generated)
            hidden, self.position = self._last_states(self.position - end), end
            self.caches.cut(self.offset + end)
            if self.options.prompt_cache is not None:
                self._quantise_if_due()
            self.reuse.save(self, hidden, snapshots)
        for drafter in self.drafters.values():
            drafter.close(self)

    def _last_states(self, skipped: int = 0) -> Hidden:
        rows = {layer: states.shape[1] - skipped for layer, states in self._hidden.items()}
        return {n: self._hidden[n][:, row - 1 : row] for n, row in rows.items() if row > 0}

    def _report(self, done: int) -> None:
        if self.options.prompt_progress_callback:
            self.options.prompt_progress_callback(done, len(self.prompt))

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
