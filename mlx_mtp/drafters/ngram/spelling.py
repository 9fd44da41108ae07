"""Turns tokens into the bytes that they spell, and bytes into the tokens that go on with a text."""

import re
from collections.abc import Sequence
from functools import partial
from itertools import accumulate
from typing import Any
from weakref import WeakKeyDictionary

from transformers.convert_slow_tokenizer import bytes_to_unicode

CONTEXT = 4  # tokens before a text, which may change how it is split
BYTES_PER_TOKEN = 6  # a first guess
NO_TEXT = b"\xff"  # stands for a token that spells nothing, and is never part of UTF-8

_BYTES = {letter: byte for byte, letter in bytes_to_unicode().items()}
_INSIDE_A_CHARACTER = bytes(range(0x80, 0xC0))
_KNOWN = WeakKeyDictionary[Any, dict[int, bytes]]()  # by tokenizer


class Spelling:
    def __init__(self, tokenizer: Any) -> None:
        """`tokenizer` is mlx-lm's wrapper."""
        self._tokenizer = inner = tokenizer._tokenizer
        self._known = _KNOWN.setdefault(inner, {})
        self._decode = partial(inner.decode, clean_up_tokenization_spaces=False)
        # At the start of a text, a decoder may drop a space.
        self._lead = inner.encode("a", add_special_tokens=False)

    def pieces(self, tokens: Sequence[int]) -> list[bytes]:
        for token in set(tokens).difference(self._known):
            self._known[token] = self._spell(token)
        return [*map(self._known.__getitem__, tokens)]

    def tokens(self, text: bytes, before: Sequence[int], count: int) -> list[int]:
        """The first tokens of `text`, as the tokenizer splits it after the tokens `before`."""
        size = BYTES_PER_TOKEN * (count + 2)
        # The last token of a text that was cut may be part of a longer one.
        while len(tokens := self._split(text[:size], before)) <= count + 1 and size < len(text):
            size *= 2
        return tokens[:count]

    def _split(self, text: bytes, before: Sequence[int]) -> list[int]:
        # If one token would span the joint, try contexts that join less readily.
        for context in (b"".join(self.pieces(before[-CONTEXT:])), b"", b"\0"):
            lead = b"\n" + context.lstrip(_INSIDE_A_CHARACTER)
            whole = (lead + text).decode(errors="ignore")
            tokens = self._tokenizer.encode(whole, add_special_tokens=False)
            pieces = self.pieces(tokens)
            ends, start = [*accumulate(map(len, pieces))], b"".join(pieces).find(lead)
            if start >= 0 and start + len(lead) in ends:
                return tokens[ends.index(start + len(lead)) + 1 :]
        return []

    def _spell(self, token: int) -> bytes:
        if token >= len(self._tokenizer):  # an output layer may be padded
            return NO_TEXT
        text = self._decode([*self._lead, token]).removeprefix(self._decode(self._lead))
        if "\ufffd" in text:  # part of a character
            name = self._tokenizer.convert_ids_to_tokens(token)
            if byte := re.fullmatch("<0x(..)>", name):
                return bytes.fromhex(byte[1])
            if set(name) <= _BYTES.keys():
                return bytes(map(_BYTES.__getitem__, name))
        return text.encode() or NO_TEXT
