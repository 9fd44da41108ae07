"""The one rule: the model picks every token as it would alone, and a draft only guesses the pick.

The pick at a position depends on the seed, the position and the text before it, and on nothing
that a drafter does. So one seed gives one text at every depth.
"""

import hashlib
import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import cast

import mlx.core as mx

from ..kernels import Kernels, SamplingParams, Weight
from .settings import Processor, Settings, is_pure


@dataclass(slots=True)
class Pick:
    token: mx.array  # shape (1,), and perhaps still being computed
    logprobs: mx.array
    from_draft: bool = False
    known_id: int | None = None

    @property
    def id(self) -> int:
        """Waits for the device, unless the token has been read already."""
        if self.known_id is None:
            self.known_id = cast(int, self.token.item())
        return self.known_id


class Sampler:
    """Follows one sequence. Each `Pick` that it hands out becomes that sequence's next token."""

    def __init__(self, settings: Settings, kernels: Kernels, prompt: list[int], cached: int):
        self.stateful = settings.stateful
        self._settings, self._kernels = settings, kernels
        self._pure = tuple(filter(is_pure, settings.processors))
        self._position = cached + len(prompt)
        self._history = mx.array(prompt if settings.processors else [], mx.int32)

    def pick(self, logits: mx.array, drafts: mx.array | None) -> Iterator[Pick]:
        """The model's picks, up to the first that differs from its draft.

        The device starts at once, and is waited for only when the iterator has to compare.
        """
        if self.stateful:
            mx.async_eval(logits)
            return self._one_by_one(logits, drafts)
        if self._pure:
            rows = [
                self._process(self._pure, logits[row : row + 1], [drafts[:row]] if row else [])  # type: ignore[index]
                for row in range(len(logits))
            ]
            logits = mx.concatenate(rows)
        tokens, logprobs = self._draw(logits)
        tokens = self._agreed(tokens)
        # One operation for all rows, where indexing would take one or two for each.
        parts = [mx.split(whole, len(logits)) for whole in (tokens, logprobs.flatten())]
        mx.async_eval(parts)
        return self._all_at_once([*map(Pick, *parts)], tokens, drafts)

    def guess(
        self, x: mx.array, output: Weight, ids: mx.array | None, drafts: Sequence[mx.array]
    ) -> mx.array:
        """A drafter's guess from its state `x`, at the position after its `drafts` so far."""
        if self._pure:
            return self.guess_from(self._kernels.matmul(x, output), ids, drafts)
        return self._kernels.draft_sample(
            x, output, self._settings.rule, self._key(len(drafts)), ids
        )

    def guess_from(
        self, logits: mx.array, ids: mx.array | None, drafts: Sequence[mx.array]
    ) -> mx.array:
        """`guess`, from logits for `ids` or for the first tokens of the vocabulary."""
        if self._pure:  # the processors index by token id
            columns = slice(logits.shape[-1]) if ids is None else ids
            whole = mx.full((1, self._settings.vocab_size), -math.inf, logits.dtype)
            whole = whole.at[:, columns].maximum(logits)  # of a token that comes twice
            logits = self._process(self._pure, whole, drafts)[:, columns]
        return self._kernels.sample(logits, self._settings.rule, [self._key(len(drafts))], ids)[0]

    def _all_at_once(
        self, picks: list[Pick], tokens: mx.array, drafts: mx.array | None
    ) -> Iterator[Pick]:
        if drafts is not None:
            # The cycle's one wait: the drafts were done before the picks.
            ids: list[int] = tokens.tolist()  # type: ignore[assignment]
            guesses: list[int] = drafts.tolist()  # type: ignore[assignment]
            for pick, picked, guess in zip(picks, ids, [*guesses, None], strict=True):
                pick.known_id, pick.from_draft = picked, picked == guess
        for pick in picks:
            yield self._advance(pick)
            if not pick.from_draft:
                return

    def _one_by_one(self, logits: mx.array, drafts: mx.array | None) -> Iterator[Pick]:
        """Call the caller's own callables once per token, in order, as plain decoding does."""
        settings = self._settings
        for row, guess in enumerate([None] if drafts is None else [*drafts.tolist(), None]):  # type: ignore[misc]
            tokens, logprobs = self._draw(self._process(settings.processors, logits[row][None], []))
            if settings.custom_sampler:
                tokens = settings.custom_sampler(logprobs).reshape(1).astype(mx.uint32)
            pick = Pick(self._agreed(tokens), logprobs[0])
            mx.async_eval(pick.token, pick.logprobs)
            pick.from_draft = guess is not None and pick.id == guess
            yield self._advance(pick)
            if not pick.from_draft:
                return

    def _draw(self, logits: mx.array) -> tuple[mx.array, mx.array]:
        rule, xtc = self._settings.rule, self._settings.xtc
        keys = [self._key(row) for row in range(len(logits))]
        tokens, logprobs = self._kernels.sample(logits, rule, keys)
        if xtc:
            coins = [self._key(row, "xtc") / 2**64 for row in range(len(logits))]
            rest = SamplingParams(rule.temp, top_k=rule.top_k)
            tokens, _ = self._kernels.sample(xtc.apply(logprobs, rule, coins), rest, keys)
        return tokens, logprobs

    def _agreed(self, tokens: mx.array) -> mx.array:
        """Where a model is split among processes, one of them picks for all."""
        return tokens

    def _process(
        self, processors: Sequence[Processor], logits: mx.array, drafts: Sequence[mx.array]
    ) -> mx.array:
        history = mx.concatenate([self._history, *(d.astype(mx.int32) for d in drafts)])
        for processor in processors:
            logits = processor(history, logits)
        return logits

    def _advance(self, pick: Pick) -> Pick:
        self._position += 1
        if self._settings.processors:
            self._history = mx.concatenate([self._history, pick.token.astype(mx.int32)])
            mx.async_eval(self._history)  # or a processor that ignores it would let a graph pile up
        return pick

    def _key(self, ahead: int, purpose: str = "noise") -> int:
        """64 random bits for the position `ahead` of the next."""
        text = f"{purpose} {self._settings.seed} {self._position + ahead}"
        return int.from_bytes(hashlib.blake2b(text.encode(), digest_size=8).digest())
