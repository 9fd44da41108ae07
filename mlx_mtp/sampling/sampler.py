"""The one rule: the model samples every token as it would alone, and a draft only guesses it.

The token at a position depends on the seed, the position and the text before it, and on nothing
that a drafter or another request does. So one seed gives one text at every depth, in any batch.
"""

import hashlib
import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cache
from typing import Any, cast

import mlx.core as mx

from ..kernels import Kernels, SamplingParams, Tree
from ..kernels.sampling import gumbel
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

# A drafter's scores only resemble the model's, so the noise decides less of its guess.
NOISE_WEIGHT = 0.7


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
        self.stateful, self.temp = settings.stateful, settings.params.temp
        self._pure = tuple(filter(is_pure, settings.processors))
        self._position = cached + len(prompt)
        self._history = mx.array(prompt if settings.processors else [], mx.int32)

    def sample(
        self, logits: mx.array, drafts: mx.array | None = None, tree: Tree | None = None
    ) -> Callable[[int], Token]:
        """A function that gives the model's token after a row of a pass.

        Ask it for row 0, and then only for a row that holds the token that it gave last. The
        device starts at once. Without drafts, it is not waited for.
        """
        if self.stateful:
            mx.async_eval(logits)
            return lambda row: self._advance(self._call_users_code(logits[row][None]))
        paths = tree.paths if tree else [[0]]
        if self._pure:  # row 0 is in the history already
            histories = [[drafts[mx.array(p[1:]) - 1]] if p[1:] else [] for p in paths]  # type: ignore[index]
            rows = zip(mx.split(logits, len(logits)), histories, strict=True)
            logits = mx.concatenate([self._process(self._pure, *row) for row in rows])
        ids, logprobs = self._draw(logits, tree.depths if tree else [0])
        ids = self._broadcast(ids)
        # One operation for all rows, where indexing would take one or two for each.
        parts = [mx.split(whole, len(logits)) for whole in (ids, logprobs.flatten())]
        mx.async_eval(parts)

        known = cache(lambda: cast(list[int], ids.tolist()))  # a drafting step's one wait

        def token_after(row: int) -> Token:
            known_id = known()[row] if tree else None
            return self._advance(Token(parts[0][row], parts[1][row], known_id=known_id))

        return token_after

    # Drafters guess with the noise that the model will use. Their logits are for the tokens `ids`,
    # or for the vocabulary's first ones.

    def draft_token_from(
        self, logits: mx.array, ids: mx.array | None, drafts: Sequence[mx.array]
    ) -> mx.array:
        """The draft after `drafts`."""
        logits, keys = self.penalised(logits, ids, drafts), [self._key(len(drafts))]
        return self._kernels.sample(logits, self._settings.params, keys, ids)[0]

    def draft_tokens_from(self, logits: mx.array, ids: mx.array | None) -> mx.array:
        """A whole chain of drafts, from logits that do not depend on the drafts before them."""
        if not self._pure:
            return self.guesses(logits, ids, 0)
        drafts: list[mx.array] = []
        for own in mx.split(logits, len(logits)):
            drafts.append(self.draft_token_from(own, ids, drafts))
        return mx.concatenate(drafts)

    def guesses(self, logits: mx.array, ids: mx.array | None, ahead: int) -> mx.array:
        """For consecutive positions, the first of which is so far `ahead` of the next one."""
        keys = [self._key(ahead + at) for at in range(len(logits))]
        if self._pure and ahead < 0:
            rows = enumerate(mx.split(logits, len(logits)), ahead)
            logits = mx.concatenate([self.penalised(row, ids, [], end) for end, row in rows])
        return self._kernels.sample(logits, self._settings.params, keys, ids)[0]

    def with_noise(self, logits: mx.array, ids: mx.array, depths: Sequence[int]) -> mx.array:
        """Scores for `[rows, candidates]` tokens, each row so far ahead of the next position."""
        logits = logits.astype(mx.float32)
        if not self.temp:
            return logits
        return logits + self.temp * NOISE_WEIGHT * gumbel(ids, [*map(self._key, depths)])

    def penalised(
        self,
        logits: mx.array,
        ids: mx.array | None,
        drafts: Sequence[mx.array],
        end: int | None = None,
    ) -> mx.array:
        """Rows of logits, with the penalties that hold after `drafts`, or at the text's `end`."""
        if not self._pure:
            return logits
        columns = slice(logits.shape[-1]) if ids is None else ids  # processors index by token id
        whole = mx.full((len(logits), self._settings.vocab_size), -math.inf, logits.dtype)
        whole = whole.at[:, columns].maximum(logits)  # of a token that comes twice
        return self._process(self._pure, whole, drafts, end)[:, columns]

    def _call_users_code(self, logits: mx.array) -> Token:
        """The caller's own callables run once for each token, in order, as in plain decoding."""
        settings = self._settings
        tokens, logprobs = self._draw(self._process(settings.processors, logits, []), [0])
        if settings.custom_sampler:
            tokens = settings.custom_sampler(logprobs).reshape(1).astype(mx.uint32)
        token = Token(self._broadcast(tokens), logprobs[0])
        mx.async_eval(token.array, token.logprobs)
        return token

    def _draw(self, logits: mx.array, depths: Sequence[int]) -> tuple[mx.array, mx.array]:
        params, xtc = self._settings.params, self._settings.xtc
        keys = [*map(self._key, depths)]
        tokens, logprobs = self._kernels.sample(logits, params, keys)
        if xtc:
            coins = [self._key(depth, "xtc") / 2**64 for depth in depths]
            rest = SamplingParams(params.temp, top_k=params.top_k)
            tokens, _ = self._kernels.sample(xtc.apply(logprobs, params, coins), rest, keys)
        return tokens, logprobs

    def _process(
        self,
        processors: Sequence[Processor],
        logits: mx.array,
        drafts: Sequence[mx.array],
        end: int | None = None,
    ) -> mx.array:
        text = self._history if end is None else self._history[:end]
        history = mx.concatenate([text, *(d.astype(mx.int32) for d in drafts)])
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
