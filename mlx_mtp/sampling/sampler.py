"""The one rule: the model samples every token as it would alone, and a draft only guesses it.

The token at a position depends on the seed, the position and the text before it, and on nothing
that a drafter or another request does. So one seed gives one text at every depth, in any batch.
"""

import hashlib
import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any, cast

import mlx.core as mx

from ..kernels import Kernels, SamplingParams
from .settings import Processor, Settings, is_pure


@dataclass(slots=True)
class Token:
    """A sampled token, which the device may still be computing."""

    array: mx.array  # [1]
    logprobs: mx.array | None = None  # [vocabulary]
    from_draft: bool = False
    known_id: int | None = None

    @classmethod
    def given(cls, token_id: int) -> "Token":
        return cls(mx.array([token_id], mx.uint32), known_id=token_id)

    @property
    def id(self) -> int:
        """Waits for the device, unless the token has been read already."""
        if self.known_id is None:
            self.known_id = cast(int, self.array.item())
        return self.known_id

    @property
    def is_finite(self) -> bool:
        """Whether its logits were. A NaN or an infinity among them spoils every log-probability.

        They were computed with the token, so the host reads one without asking the device.
        """
        if self.logprobs is None or math.isfinite(memoryview(cast(Any, self.logprobs))[self.id]):
            return True
        return not mx.isnan(self.logprobs).any()  # a caller's sampler may take any token


Broadcast = Callable[[mx.array], mx.array]


class Sampler:
    """Follows one request. Each `Token` that it hands out becomes that request's next token.

    Where a model is split among processes, `broadcast` gives them all the tokens of one.
    """

    def __init__(
        self,
        settings: Settings,
        kernels: Kernels,
        prompt: list[int],
        cached: int,
        broadcast: Broadcast = lambda tokens: tokens,
    ) -> None:
        self._settings, self._kernels, self._broadcast = settings, kernels, broadcast
        self.processors = settings.processors
        self._stateful = settings.stateful
        self._pure = tuple(filter(is_pure, settings.processors))
        self._position = cached + len(prompt)
        self._history = mx.array(prompt if settings.processors else [], mx.int32)

    def sample(self, logits: mx.array, drafts: mx.array | None) -> Iterator[Token]:
        """The model's token at each position of a pass. Stop at the first that is not its draft.

        The device starts at once, and is waited for only when the iterator is read.
        """
        if self._stateful:
            mx.async_eval(logits)
            return self._one_by_one(logits)
        if self._pure:
            processed = [
                self._process(self._pure, logits[at : at + 1], [drafts[:at]] if at else [])  # type: ignore[index]
                for at in range(len(logits))
            ]
            logits = mx.concatenate(processed)
        tokens, logprobs = self._draw(logits)
        tokens = self._broadcast(tokens)
        # One operation for all positions, where indexing would take one or two for each.
        parts = [mx.split(whole, len(logits)) for whole in (tokens, logprobs.flatten())]
        mx.async_eval(parts)
        return self._all_at_once([*map(Token, *parts)], tokens)

    def draft_token_from(
        self, logits: mx.array, ids: mx.array | None, drafts: Sequence[mx.array]
    ) -> mx.array:
        """The draft after `drafts`, from logits for `ids` or for the vocabulary's first tokens."""
        if self._pure:  # the processors index by token id
            columns = slice(logits.shape[-1]) if ids is None else ids
            whole = mx.full((1, self._settings.vocab_size), -math.inf, logits.dtype)
            whole = whole.at[:, columns].maximum(logits)  # of a token that comes twice
            logits = self._process(self._pure, whole, drafts)[:, columns]
        return self._kernels.sample(logits, self._settings.params, [self._key(len(drafts))], ids)[0]

    def draft_tokens_from(self, logits: mx.array, ids: mx.array | None) -> mx.array:
        """A whole chain of drafts, from logits that do not depend on the drafts before them."""
        if self._pure:
            drafts: list[mx.array] = []
            for own in mx.split(logits, len(logits)):
                drafts.append(self.draft_token_from(own, ids, drafts))
            return mx.concatenate(drafts)
        keys = [self._key(at) for at in range(len(logits))]
        return self._kernels.sample(logits, self._settings.params, keys, ids)[0]

    def _all_at_once(self, tokens: list[Token], ids: mx.array) -> Iterator[Token]:
        if len(tokens) > 1:  # the step's one wait: the drafts were done before these
            for token, token_id in zip(tokens, cast(list[int], ids.tolist()), strict=True):
                token.known_id = token_id
        yield from map(self._advance, tokens)

    def _one_by_one(self, logits: mx.array) -> Iterator[Token]:
        """Call the caller's own callables once per token, in order, as plain decoding does."""
        settings = self._settings
        for at in range(len(logits)):
            tokens, logprobs = self._draw(self._process(settings.processors, logits[at][None], []))
            if settings.custom_sampler:
                tokens = settings.custom_sampler(logprobs).reshape(1).astype(mx.uint32)
            token = Token(self._broadcast(tokens), logprobs[0])
            mx.async_eval(token.array, token.logprobs)
            yield self._advance(token)

    def _draw(self, logits: mx.array) -> tuple[mx.array, mx.array]:
        params, xtc = self._settings.params, self._settings.xtc
        keys = [self._key(at) for at in range(len(logits))]
        tokens, logprobs = self._kernels.sample(logits, params, keys)
        if xtc:
            coins = [self._key(at, "xtc") / 2**64 for at in range(len(logits))]
            rest = SamplingParams(params.temp, top_k=params.top_k)
            tokens, _ = self._kernels.sample(xtc.apply(logprobs, params, coins), rest, keys)
        return tokens, logprobs

    def _process(
        self, processors: Sequence[Processor], logits: mx.array, drafts: Sequence[mx.array]
    ) -> mx.array:
        history = mx.concatenate([self._history, *(d.astype(mx.int32) for d in drafts)])
        for processor in processors:
            logits = processor(history, logits)
        return logits

    def _advance(self, token: Token) -> Token:
        self._position += 1
        if self._settings.processors:
            self._history = mx.concatenate([self._history, token.array.astype(mx.int32)])
            mx.async_eval(self._history)  # or a processor that ignores it would let a graph pile up
        return token

    def _key(self, ahead: int, purpose: str = "noise") -> int:
        """64 random bits for the position `ahead` of the next."""
        text = f"{purpose} {self._settings.seed} {self._position + ahead}"
        return int.from_bytes(hashlib.blake2b(text.encode(), digest_size=8).digest())
