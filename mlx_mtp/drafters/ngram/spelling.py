"""Turns tokens into the bytes that they spell, and bytes into the tokens that go on with a text."""

import re
from collections.abc import Sequence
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
        self._tokenizer, self._known = tokenizer, _KNOWN.setdefault(tokenizer, {})

    def pieces(self, tokens: Sequence[int]) -> list[bytes]:
        if new := set(tokens).difference(self._known):
            self._look_up(new)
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

    def _look_up(self, tokens: set[int]) -> None:
        # At the start of a text, a decoder may drop a space.
        lead = self._tokenizer.encode("a", add_special_tokens=False)
        options = {"clean_up_tokenization_spaces": False}
        start, size = len(self._tokenizer.decode(lead, **options)), len(self._tokenizer._tokenizer)
        for token in tokens:
            text = self._tokenizer.decode([*lead, token], **options)[start:] if token < size else ""
            piece = text.encode()
            if "\ufffd" in text:  # part of a character
                name = self._tokenizer.convert_ids_to_tokens(token)
                if byte := re.fullmatch("<0x(..)>", name):
                    piece = bytes.fromhex(byte[1])
                elif set(name) <= _BYTES.keys():
                    piece = bytes(map(_BYTES.__getitem__, name))
            self._known[token] = piece or NO_TEXT
