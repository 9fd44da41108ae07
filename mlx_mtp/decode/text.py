"""Turns tokens into text, up to the first stop string."""

from collections.abc import Sequence
from typing import Any


class TextStream:
    """Holds back whatever could still turn out to begin a stop string."""

    def __init__(self, detokenizer: Any, stops: Sequence[str]) -> None:
        self._detokenizer, self._stops = detokenizer, stops
        self._held = ""
        self.stopped = False

    def add(self, token: int) -> str:
        self._detokenizer.add_token(token)
        text = self._until_stop()
        cut = len(text) if self.stopped else self._start_of_partial_stop(text)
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

    def _start_of_partial_stop(self, text: str) -> int:
        earliest = max(0, len(text) - max(map(len, self._stops), default=0))
        for start in range(earliest, len(text)):
            if any(stop.startswith(text[start:]) for stop in self._stops):
                return start
        return len(text)
