"""A token's way from the device to a response."""

import time
from collections import deque
from dataclasses import dataclass
from typing import Any

import mlx.core as mx

from ..background import clear_cache
from ..errors import ModelFault
from ..sampling import Token
from .options import Options
from .stats import Cycle, Response, Stats
from .text import TextStream


class NonFiniteLogits(ModelFault):
    """The weights or the activations have overflowed."""


@dataclass(slots=True)
class _Entry:
    token: Token
    cycle: Cycle | None  # set on a cycle's first token
    text: str = ""
    finish_reason: str | None = None


class Reply:
    """A token is first *sampled*, which only queues work. It is *in flight* until the host has
    waited for its id, which makes it *known*. Then it is *sent*, as a response.
    """

    def __init__(
        self, tokens: list[int], tokenizer: Any, options: Options, max_tokens: float, stats: Stats
    ) -> None:
        """`tokens` is the prompt. Each token is appended to it when it is known."""
        self._tokens, self._prompt_size, self._stats = tokens, len(tokens), stats
        self.max_tokens, self.end_ids = max_tokens, set(tokenizer.eos_token_ids)
        self.sampled = self.known = self.sent = 0  # how many tokens have come so far
        self.newest = Token.given(tokens[-1])
        self.in_flight, self._unsent = deque[_Entry](), deque[_Entry]()
        self.error: Exception | None = None  # to be raised after the tokens that came before it
        self._text, self._text_ended = TextStream(tokenizer.detokenizer, options.stops), False
        if options.keep_leading_space:
            self._text.follow(tokenizer.encode("a", add_special_tokens=False))
        self._progress_callback = options.prompt_progress_callback
        self._cached_tokens, self._began, self._first_token_at = 0, 0.0, 0.0

    def begin(self, cached_tokens: int) -> None:
        """The prompt is about to be read, but for the tokens that the prefix cache had."""
        self._began, self._cached_tokens = time.perf_counter(), cached_tokens
        self.report_progress(cached_tokens)

    def report_progress(self, read: int) -> None:
        if self._progress_callback and not self.known:
            self._progress_callback(read, self._prompt_size)

    @property
    def ended(self) -> bool:
        """Whether it is known to need no more tokens. Some may be unsent."""
        return bool(self._text_ended or self.error or self.sampled >= self.max_tokens)

    def add(self, token: Token, cycle: Cycle | None) -> None:
        self.in_flight.append(_Entry(token, cycle))
        self.newest, self.sampled = token, self.sampled + 1

    def fail(self, error: Exception) -> None:
        self.error = self.error or error

    def wait(self, leave: int = 0) -> None:
        """Make the tokens in flight known, but for the newest `leave`."""
        try:
            while len(self.in_flight) > leave and not self._text_ended:
                self._receive(self.in_flight[0])
        except Exception as error:
            self._text_ended = True
            self.fail(error)
        if self._text_ended:  # whatever was sampled beyond the end is dropped
            self.in_flight.clear()

    def _receive(self, entry: _Entry) -> None:
        token, text, count = entry.token, self._text, self.known + 1
        if not token.is_finite:  # this is the wait, so an interrupt finds the token still in flight
            raise NonFiniteLogits(
                f"the logits of token {count} are not finite: the model has overflowed, as happens "
                "in float16, or every token was ruled out; load the model with --dtype "
                "bfloat16, or check its files and any logits processors"
            )
        if count == 1:
            self._first_token_at = time.perf_counter()
            self.report_progress(self._prompt_size)
        is_end = token.id in self.end_ids
        entry.text = "" if is_end else text.add(token.id)
        if is_end or text.stopped or count >= self.max_tokens:
            entry.text += text.finish()
            entry.finish_reason = "stop" if is_end or text.stopped else "length"
            self._text_ended = True
        self._tokens.append(token.id)
        self._unsent.append(self.in_flight.popleft())
        self.known = count

    def send(self) -> Response:
        """The response for the oldest known token that has not been sent."""
        entry = self._unsent.popleft()
        self.sent += 1
        self._stats.count(entry.cycle, entry.token.from_draft)
        if self.sent % 256 == 0:
            clear_cache()  # as in mlx-lm: the buffers that a growing context outgrew pile up
        read = self._prompt_size - self._cached_tokens
        return Response(
            text=entry.text,
            token=entry.token.id,
            logprobs=entry.token.logprobs,
            from_draft=entry.token.from_draft,
            prompt_tokens=self._prompt_size,
            prompt_tps=read / (self._first_token_at - self._began),
            generation_tokens=self.sent,
            generation_tps=self.sent / (time.perf_counter() - self._first_token_at),
            peak_memory=mx.get_peak_memory() / 1e9,
            finish_reason=entry.finish_reason,
            stats=self._stats,
            cached_tokens=self._cached_tokens,
        )
