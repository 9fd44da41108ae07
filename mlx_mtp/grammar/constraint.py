"""Holds a reply to a grammar and a thinking budget.

It masks the model's logits, so drafts are checked as ever.
"""

import math
from functools import cached_property
from typing import Any
from weakref import WeakKeyDictionary

import mlx.core as mx
import numpy as np
from llguidance import LLMatcher, LLParserLimits, LLTokenizer
from llguidance.hf import from_tokenizer

from ..errors import MTPError, first_line
from .lark import Grammar, unenforceable
from .schema import Schema

# A table takes a second to build. By the tokenizer, then by its size and its end tokens.
_TABLES = WeakKeyDictionary[Any, dict[tuple[int, ...], LLTokenizer]]()


class Vocabulary:
    """The tokens as bytes, which are not worked out until they are needed."""

    def __init__(self, tokenizer: Any, size: int) -> None:
        self.tokenizer, self.size = tokenizer, size

    @cached_property
    def table(self) -> LLTokenizer:
        inner, ends = self.tokenizer._tokenizer, sorted(self.tokenizer.eos_token_ids)
        tables, size = _TABLES.setdefault(inner, {}), max(self.size, len(inner))
        try:
            if (size, *ends) not in tables:
                tables[size, *ends] = from_tokenizer(inner, size, ends)
            return tables[size, *ends]
        except ValueError as error:
            raise MTPError(
                f"llguidance cannot read this model's tokenizer ({first_line(error)}); "
                "ask for no logprobs, JSON or forced calls"
            ) from None

    def special(self, marker: str) -> int | None:
        ids = self.tokenizer.encode(marker, add_special_tokens=False)
        return ids[0] if len(ids) == 1 and self.table.is_special_token(ids[0]) else None


class Constraint:
    """A logits processor for one reply. The grammar starts after the reasoning."""

    def __init__(
        self,
        vocabulary: Vocabulary,
        prompt_length: int,
        thinking: bool,
        lark: str | None,
        may_think: bool = False,
        thinking_budget: int = -1,
    ) -> None:
        """`thinking` says that the prompt has opened the reasoning; `may_think` lets the reply."""
        self._vocabulary, tokenizer = vocabulary, vocabulary.tokenizer
        self._matcher: LLMatcher | None = None
        if lark is not None:
            limits = LLParserLimits(verbose_errors=False)
            grammar = LLMatcher.grammar_from_lark(lark)
            self._matcher = LLMatcher(vocabulary.table, grammar, log_level=0, limits=limits)
            _mask(self._matcher)
        self._length = prompt_length  # of the text that has been followed
        self._thinking, self._reasoning = thinking, list[int]()
        self._opener = tokenizer.think_start_tokens[0] if may_think and not thinking else None
        self._budget = math.inf if thinking_budget < 0 else thinking_budget
        # Templates put a line break there, and the model expects one.
        self._closing = tokenizer.encode(f"\n{tokenizer.think_end}", add_special_tokens=False)

    def __call__(self, history: mx.array, logits: mx.array) -> mx.array:
        if len(history) > self._length:
            self.follow(len(history) - 1, int(history[-1]))
        allowed = self._allowed()
        return logits if allowed is None else mx.where(mx.array(allowed), logits, -math.inf)

    def follow(self, position: int, token: int) -> None:
        """Takes the text's token at a position. One that it has had already is ignored."""
        if position < self._length:
            return
        self._length, tokenizer = position + 1, self._vocabulary.tokenizer
        if self._thinking:
            self._reasoning.append(token)
            closer = tokenizer.think_end_tokens
            closed = tuple(self._reasoning[-len(closer) :]) == closer
            self._thinking = not closed and len(self._reasoning) < self._budget + len(self._closing)
        elif token == self._opener:
            self._thinking, self._opener = True, None
            self._budget += len(tokenizer.think_start_tokens) - 1
            if self._matcher:
                self._matcher.reset()
        else:
            if self._matcher:
                self._matcher.consume_token(token)
            if self._opener is not None and tokenizer.decode([token]).strip():
                self._opener = None

    def forced_tokens(self) -> list[int]:
        """The tokens that have to come next."""
        if self._thinking:
            over = len(self._reasoning) - self._budget
            return self._closing[int(over) :] if over >= 0 else []
        return self._matcher.compute_ff_tokens() if self._matcher and self._opener is None else []

    def _allowed(self) -> np.ndarray | None:
        size = self._vocabulary.size
        if self._thinking and (forced := self.forced_tokens()):
            return np.arange(size) == forced[0]
        if not self._matcher:
            return None
        if self._thinking:
            allowed = np.ones(size, bool)
            allowed[list(self._vocabulary.tokenizer.eos_token_ids)] = False
            return allowed
        bits = np.frombuffer(_mask(self._matcher), np.uint8)
        allowed = np.unpackbits(bits, count=size, bitorder="little").view(bool)
        if self._opener is not None:
            allowed[self._opener] = True
        return allowed


def json_constraint(schema: Schema, vocabulary: Vocabulary, prompt: list[int]) -> Constraint:
    """The JSON starts at once, unless the prompt ends by opening the model's reasoning."""
    opener, ending = vocabulary.tokenizer.think_start, vocabulary.tokenizer.decode(prompt[-16:])
    thinking = bool(opener) and ending.rstrip().endswith(opener)
    return Constraint(vocabulary, len(prompt), thinking, Grammar(thinking).for_json(schema))


def _mask(matcher: LLMatcher) -> bytes:
    mask = matcher.compute_bitmask()
    if matcher.is_error():
        raise unenforceable(matcher.get_error())
    return mask
