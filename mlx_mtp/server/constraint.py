"""Holds a reply to a grammar. It masks the model's logits, so drafts are checked as ever."""

import math
from functools import cached_property
from typing import Any

import mlx.core as mx
import numpy as np
from llguidance import LLMatcher, LLParserLimits, LLTokenizer
from llguidance.hf import from_tokenizer

from ..chat import Engine
from ..errors import MTPError, first_line


class Vocabulary:
    """The tokens as bytes. It takes a second to build, which waits until a request needs it."""

    def __init__(self, engine: Engine) -> None:
        self.tokenizer, self.size = engine.tokenizer, engine.vocab_size

    @cached_property
    def table(self) -> LLTokenizer:
        size = max(self.size, len(self.tokenizer))
        try:
            return from_tokenizer(self.tokenizer._tokenizer, size, [*self.tokenizer.eos_token_ids])
        except ValueError as error:
            raise MTPError(
                f"llguidance cannot read this model's tokenizer ({first_line(error)}); "
                "ask for no logprobs, JSON or forced calls"
            ) from None

    def special(self, marker: str) -> int | None:
        ids = self.tokenizer.encode(marker, add_special_tokens=False)
        return ids[0] if len(ids) == 1 and self.table.is_special_token(ids[0]) else None


class Constraint:
    """A logits processor for one reply. The reasoning is free, and the grammar starts after it."""

    def __init__(self, vocabulary: Vocabulary, lark: str, prompt_thinks: bool | None) -> None:
        """`prompt_thinks` is None where the reply has no reasoning."""
        self._vocabulary, tokenizer = vocabulary, vocabulary.tokenizer
        limits = LLParserLimits(verbose_errors=False)
        grammar = LLMatcher.grammar_from_lark(lark)
        self._matcher = LLMatcher(vocabulary.table, grammar, log_level=0, limits=limits)
        self._checked(self._matcher.compute_bitmask())
        self._thinking = bool(prompt_thinks)
        may_open = prompt_thinks is False and tokenizer.has_thinking
        self._opener = tokenizer.think_start_tokens[0] if may_open else None
        self._recent: tuple[int, ...] | None = None  # None before the first token

    def __call__(self, history: mx.array, logits: mx.array) -> mx.array:
        if self._recent is None:
            self._recent = ()
        else:
            self._follow(int(history[-1]))
        return mx.where(mx.array(self._allowed()), logits, -math.inf)

    def _follow(self, token: int) -> None:
        if self._thinking:
            closer = self._vocabulary.tokenizer.think_end_tokens
            self._recent = (*(self._recent or ()), token)[-len(closer) :]
            self._thinking = self._recent != closer
        elif token == self._opener:
            self._thinking, self._opener = True, None
            self._matcher.reset()
        else:
            self._matcher.consume_token(token)
            if self._vocabulary.table.decode_bytes([token]).strip():
                self._opener = None

    def _allowed(self) -> np.ndarray:
        size = self._vocabulary.size
        if self._thinking:
            allowed = np.ones(size, bool)
            allowed[list(self._vocabulary.tokenizer.eos_token_ids)] = False
            return allowed
        bits = np.frombuffer(self._checked(self._matcher.compute_bitmask()), np.uint8)
        allowed = np.unpackbits(bits, count=size, bitorder="little").view(bool)
        if self._opener is not None:
            allowed[self._opener] = True
        return allowed

    def _checked(self, result: Any) -> Any:
        if self._matcher.is_error():
            why = self._matcher.get_error().splitlines()[0].rpartition("): ")[2]
            raise MTPError(f"the schema cannot be enforced ({why}); simplify it")
        return result
