"""One generation, with all of its state. The loaded model is shared."""

import math
import time
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from typing import Any

import mlx.core as mx

from ..background import clear_cache
from ..cache import Prefix
from ..drafters import select_drafters
from ..errors import ModelFault, MTPError
from ..models import Forward, Segment, Target
from ..sampling import Sampler, Settings, Token
from .context import Context
from .controller import Acceptance, Candidates, History
from .options import MAX_DEPTH, Options
from .stats import Recorder, Response, Stats
from .text import TextStream

Output = Iterator[tuple["Request", Response]]


class NonFiniteLogits(ModelFault):
    """The weights or the activations have overflowed."""


class Request:
    """Making one refuses what cannot be done, and computes nothing.

    `last` is the newest token, which the next pass reads. At first it is the prompt's last one.
    """

    def __init__(
        self,
        target: Target,
        tokenizer: Any,
        prompt: list[int],
        options: Options,
        settings: Settings,
        **sampler_options: Any,
    ) -> None:
        self.prompt, self.options = prompt, options
        self._target, self.end_ids = target, set(tokenizer.eos_token_ids)
        self.context = Context(target, prompt, options, len(prompt))
        self.max_tokens = self._token_limit()
        cached = self.context.start
        self.sampler = Sampler(settings, target.kernels, prompt, cached, **sampler_options)
        self.recorder = Recorder(Stats(target.kernels.name))
        self._add_drafters(prompt)
        self._acceptance: dict[str, Acceptance] = {}
        self._text = TextStream(tokenizer.detokenizer, options.stops)
        if options.keep_leading_space:
            self._text.follow(tokenizer.encode("a", add_special_tokens=False))

        self.last = Token.given(prompt[-1])
        self.generated = self.cached_tokens = 0
        self.chunk = 0  # tokens of the prompt that the next pass reads, as the scheduler decides
        self.finished = False
        self.error: Exception | None = None
        self._accepted: list[Token] = []  # of the open pass, and not yet given to the drafters
        self._ending = False  # whether `last` is known to end the text
        self._preempted = False  # if so, the drafters have yet to see a pass
        self._started, self._began, self._first_token_at = False, 0.0, 0.0

    @property
    def decoding(self) -> bool:
        return self._first_token_at > 0 and not self.chunk

    @property
    def max_depth(self) -> int:
        """The most drafts that may follow `last`."""
        if self._ending or self._preempted:
            return 0
        left = self.max_tokens - self.generated - 2
        return int(min(MAX_DEPTH, left, self.context.max_drafts()))

    def start(self, others: Sequence[Prefix] = ()) -> None:
        """Join a batch. `others` are the caches of running requests with a prefix in common."""
        self._started = True
        self.context.resume(self.last.id, others)
        if not self._first_token_at:
            self._began, self.cached_tokens = time.perf_counter(), self.context.position
            self._report(self.cached_tokens)

    def candidates(self) -> Candidates:
        """What the controller may choose from."""
        fixed = None if self.options.depth == "auto" else int(self.options.depth)
        most, acceptance, max_depths = self.max_depth, {}, {}
        for name, drafter in self.drafters.items():
            try:
                own = drafter.acceptance()
            except Exception as error:  # of its grammar, say; `sample` ends it, and no other
                self.error, own = error, ()
            if own is None or len(own):
                acceptance[name] = self._estimate(name, fixed) if own is None else own
                max_depths[name] = min(most, drafter.max_depth or most)
        return Candidates(acceptance, max_depths, len(self.context.tokens), fixed)

    def begin_pass(self, drafts: mx.array | None) -> Segment:
        """This request's part of the next pass."""
        context = self.context
        if self.chunk:
            chunk = context.tokens[context.position : context.position + self.chunk]
            return context.begin_pass(mx.array(chunk, mx.uint32), False, needs_logits=False)
        tokens = self.last.array if drafts is None else mx.concatenate([self.last.array, drafts])
        return context.begin_pass(tokens, drafts is not None, needs_logits=not self._ending)

    def sample(self, output: Forward, drafts: mx.array | None) -> Iterator[Token]:
        self.context.hidden = {layer: output.hidden[layer] for layer in self.layers}
        with self.isolated():
            if self.error:
                raise self.error
            if output.logits is not None:
                return self.sampler.sample(output.logits, drafts)
        return iter(())

    def commit_last(self) -> Output:
        if self.decoding and not self.finished:
            yield from self.commit(self.last)
        elif not (self.chunk or self.finished):
            self.context.commit(self.last.id)  # the prompt's own last token, which is no output

    def commit(self, token: Token) -> Output:
        """Commit `token`, which the open pass has read, and hand it over."""
        self._check(token)  # this waits, so an interrupt finds it neither committed nor handed over
        self.context.commit(token.id)
        if token.from_draft:
            self._accepted.append(token)
        yield self, self._respond(token)

    def advance(self, token: Token) -> Output:
        """Make `token`, the one that followed the accepted drafts, the next pass's first."""
        self._update_drafters(token)
        self.last, self._preempted = token, False
        if not self._first_token_at:
            _ = token.id
            self._first_token_at = time.perf_counter()
            self._report(len(self.prompt))
        self._ending = self.generated + 1 >= self.max_tokens or token.known_id in self.end_ids
        if self._ending and self.options.prompt_cache is None:  # so no pass has to read it
            self._check(token)
            yield self, self._respond(token)

    def commit_chunk(self) -> None:
        if self.chunk and not self.finished:
            self.context.commit_chunk(self.chunk, self.last.id)
            clear_cache()
            if not self._first_token_at:
                self._report(self.context.position)

    def follow_model(self) -> None:
        """Take up a change that the user has made to the model. Call between steps."""
        if (now := self._target.refresh(only_if_due=True)) is not self.context.frozen_model:
            self.context.follow(self._target, now)
            self.drafters.clear()
            self.layers.clear()

    def preempt(self) -> None:
        """Give up the caches. When it starts again, it reads the prompt and its reply so far."""
        self.context.close(sound=True)
        text = [*self.context.tokens, self.last.id]
        self.context = Context(self._target, text, self.options, len(self.prompt))
        self._add_drafters(text)
        self._started, self._preempted = False, True

    def close(self, error: BaseException | None = None) -> None:
        """End at the last token handed over. Any number of calls may follow the first."""
        if self.finished:
            return
        self.finished = True
        if self._started:
            self._update_drafters()
            # The first two are how the device fails, after which its buffers cannot be trusted.
            self.context.close(not isinstance(error, RuntimeError | MemoryError | NonFiniteLogits))

    def fail(self, error: Exception) -> None:
        self.error = self.error or error
        if not self.generated and self.context.tracker and self.context.tracker.distrust():
            self.context.tracker = None  # the prefix that it began from may be the cause
        with suppress(Exception):  # a device that has failed may fail again
            self.close(error)

    @contextmanager
    def isolated(self) -> Iterator[None]:
        """An error in this block ends this request, and leaves the rest of the batch alone."""
        try:
            yield
        except Exception as error:
            self.fail(error)

    def _add_drafters(self, text: list[int]) -> None:
        options, context = self.options, self.context
        context.drafters, self.recorder.stats.mtp_off = select_drafters(
            self._target,
            self.sampler,
            context.caches,
            text,
            options.drafter,
            options.depth,
            options.draft_model,
            context.draft_caches,
        )
        if (options.drafter, options.depth) == ("auto", "auto"):
            context.drafters = self._target.attachment.shared(History).worth_feeding(
                context.drafters
            )
        self.drafters = {drafter.name: drafter for drafter in context.drafters}
        self.layers = {layer for drafter in context.drafters for layer in drafter.layers}

    def _estimate(self, drafter: str, fixed_depth: int | None) -> Acceptance:
        """At a fixed depth it inherits nothing, so that its drafts repeat exactly."""
        if drafter not in self._acceptance:
            history = self._target.attachment.shared(History) if fixed_depth is None else History()
            self._acceptance[drafter] = history.inherit_acceptance(drafter)
        return self._acceptance[drafter]

    def _update_drafters(self, *own: Token) -> None:
        tokens, self._accepted = [*self._accepted, *own], []
        for drafter in self.drafters.values() if tokens else ():
            drafter.update(self.context.hidden, tokens)

    def _check(self, token: Token) -> None:
        if not token.is_finite:
            raise NonFiniteLogits(
                f"the logits of token {self.generated + 1} are not finite: the model has "
                "overflowed, as happens in float16, or every token was ruled out; convert the "
                "model with --dtype bfloat16, or check its files and any logits processors"
            )

    def _respond(self, token: Token) -> Response:
        self.generated += 1
        self.recorder.count(self.generated, token.from_draft)
        if self.generated % 256 == 0:
            clear_cache()  # as in mlx-lm: the buffers that a growing context outgrew pile up
        text, reason, ended = self._text, None, token.id in self.end_ids
        segment = "" if ended else text.add(token.id)
        if ended or text.stopped or self.generated >= self.max_tokens:
            segment += text.finish()
            reason = "stop" if ended or text.stopped else "length"
            self.close()  # the caches are settled for a consumer that stops at this response
        read = len(self.prompt) - self.cached_tokens
        return Response(
            text=segment,
            token=token.id,
            logprobs=token.logprobs,
            from_draft=token.from_draft,
            prompt_tokens=len(self.prompt),
            prompt_tps=read / (self._first_token_at - self._began),
            generation_tokens=self.generated,
            generation_tps=self.generated / (time.perf_counter() - self._first_token_at),
            peak_memory=mx.get_peak_memory() / 1e9,
            finish_reason=reason,
            stats=self.recorder.stats,
            cached_tokens=self.cached_tokens,
        )

    def _report(self, done: int) -> None:
        if self.options.prompt_progress_callback:
            self.options.prompt_progress_callback(done, len(self.prompt))

    def _token_limit(self) -> float:
        limit = math.inf if self.options.max_tokens == -1 else self.options.max_tokens
        size, used = self._target.attachment.context_size, self.context.start + len(self.prompt)
        if size is None or self.options.max_kv_size is not None:
            return limit
        if used >= size:
            raise MTPError(
                f"the prompt has {used:,} tokens, which leaves no room in the model's context of "
                f"{size:,}; shorten it"
            )
        return min(limit, size - used)
