"""Turns tokens into text, up to the first stop string."""

import math
from collections.abc import Sequence
from typing import Any


class TextStream:
    """Holds back whatever could still turn out to begin a stop string."""

    def __init__(self, detokenizer: Any, stops: Sequence[str]) -> None:
        self._detokenizer, self._stops = detokenizer, stops
        self._held = ""
        self.stopped = False
        # An output layer may be padded beyond the tokenizer. mlx-lm's tables have no entry there.
        table = getattr(detokenizer, "tokenmap", None)
        self._size = math.inf if table is None else len(table)

    def follow(self, tokens: list[int]) -> None:
        """Go on after these tokens. At the start of a text, detokenizers drop a space."""
        for token in tokens:
            self._detokenizer.add_token(token)
        _ = self._detokenizer.last_segment

    def add(self, token: int) -> str:
        if token < self._size:
            self._detokenizer.add_token(token)
        text = self._until_stop()
        cut = len(text) if self.stopped else start_of_partial(text, self._stops)
        self._held = text[cut:]
        return text[:cut]

    def finish(self) -> str:
        if self.stopped:
            return ""
        self._detokenizer.finalize()
        return self._until_stop()

    def _until_stop(self) -> str:
        text = self._held + self._detokenizer.last_segment
        starts = [start for stop in self._stops if (start := text.find(stop)) >= 0]
        self.stopped = bool(starts)
        return text[: min(starts, default=len(text))]


def start_of_partial(text: str, markers: Sequence[str]) -> int:
    """Where the end of `text` could begin one of the `markers`, or else its length."""
    earliest = max(0, len(text) - max(map(len, markers), default=0))
    for start in range(earliest, len(text)):
        if any(marker.startswith(text[start:]) for marker in markers):
            return start
    return len(text)
