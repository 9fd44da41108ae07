"""Finds what the reply is copying, and says how likely the copy is to go on.

An index of n-grams finds an exact match. A cursor then follows it through edits and changes of
form, where exact matches break. The prompt, the prediction and the reply each have their own.
"""

from bisect import bisect_right
from collections.abc import Sequence
from itertools import accumulate, takewhile
from operator import attrgetter
from typing import Any

from ...estimates import MAX_DEPTH, DraftCost
from ..base import Drafter, DraftRequest
from ..draft import Draft
from ..matching import LONGEST_SEARCH, Matcher
from .cursor import MOST_CREDIT, Cursor, ink
from .spelling import Spelling

SHORTEST_MATCH, SHORTEST_CURSOR = 2, 3  # tokens
LEAST_INK = 10  # of a match that a cursor is moved to
TRUSTED = 48  # the credit of a cursor that is right, beside which no other is needed

# Matches are grouped by length. Each group starts at a guess of how often a match goes on for one
# more token, and learns from every token: the check needs no pass of the model.
LENGTH_STEPS = (3, 4, 6, 9, 14, 24, 48)
FIRST_ACCEPTANCE = (0.25, 0.35, 0.45, 0.55, 0.7, 0.8, 0.9, 0.97)
LEARNING_RATE = 1 / 24
LEAST_CHANCE = 1e-3  # that a draft is accepted, below which it is not offered


class Copies:
    """One request's. Its text is the prompt, then the prediction, and then the reply."""

    def __init__(self, tokenizer: Any, prompt: list[int], prediction: Sequence[int] = ()) -> None:
        self._spelling, self._tokens = Spelling(tokenizer), [*prompt, *prediction]
        self._matcher = Matcher(self._tokens, SHORTEST_MATCH)
        pieces = self._spelling.pieces(self._tokens)
        self._text, self._ends = bytearray().join(pieces), [0, *accumulate(map(len, pieces))]
        self._parts = len(prompt), len(self._tokens)  # where the first two end
        self._cursors = [Cursor(self._text) for _ in range(3)]
        if prediction:
            self._cursors[1].move(self._ends[len(prompt)], 0, 0, MOST_CREDIT)
        self._acceptance = [*FIRST_ACCEPTANCE]
        self._choose()
        self.read = len(prompt)  # of the request's tokens

    def append(self, token: int) -> None:
        [piece], best = self._spelling.pieces([token]), self._best
        if self.length:
            right = best.expects(piece) if best else self._matcher.following(1) == [token]
            group = bisect_right(LENGTH_STEPS, self.length)
            self._acceptance[group] += (right - self._acceptance[group]) * LEARNING_RATE
        self._tokens.append(token)
        self._matcher.append(token)
        self._text += piece
        self._ends.append(len(self._text))
        self.read += 1
        trusted = best and best.credit >= TRUSTED and best.run > 2 and best.expects(piece)
        for cursor in self._cursors:
            if trusted and cursor.credit < TRUSTED and not cursor.expects(piece):
                cursor.credit = 0
            if cursor.credit:
                cursor.follow(piece)
        if self._matcher.length:
            self._move_cursor(TRUSTED if trusted else LEAST_INK)
        self._choose()

    def chances(self) -> list[float]:
        chances, whole = list[float](), 1.0
        for length in range(self.length, self.length + MAX_DEPTH):
            chance = self._acceptance[bisect_right(LENGTH_STEPS, length)]
            if (whole := whole * chance) < LEAST_CHANCE:
                break
            chances.append(chance)
        return chances

    def following(self, count: int) -> list[int]:
        tokens = self._matcher.following(count) if self._matcher.length else []
        if not self._best:
            return tokens
        ahead, spelt = self._best.ahead, b"".join(self._spelling.pieces(tokens))
        if tokens and spelt.startswith(ahead[: len(spelt)]):  # the tokenizer is slower
            return tokens
        return self._spelling.tokens(ahead, self._tokens, count)

    def _move_cursor(self, least_ink: int) -> None:
        """To the exact match, if that says more about the place than the cursor's own record."""
        length, end = self._matcher.length, self._matcher.source
        cursor, source = self._cursors[bisect_right(self._parts, end - 1)], self._ends[end]
        if cursor.source != source and (length > cursor.run or not cursor.credit):
            size = source - self._ends[end - min(length, LONGEST_SEARCH)]
            if (credit := ink(self._text[-size:])) >= max(least_ink, cursor.credit):
                cursor.move(source, size, length, credit)

    def _choose(self) -> None:
        """The cursor to draft from, or None for the exact match."""
        cursor = max(self._cursors, key=attrgetter("length"))
        self._best = cursor if cursor.length >= max(SHORTEST_CURSOR, self._matcher.length) else None
        self.length = (self._best or self._matcher).length


class NgramDrafter(Drafter):
    name = "ngram"
    cost = DraftCost()

    def __init__(self, shortest_match: int = SHORTEST_MATCH) -> None:
        self._shortest = shortest_match

    def start(self, request: DraftRequest) -> None:
        request.state[self.name] = Copies(
            request.tokenizer, request.prompt, request.options.prediction
        )

    def chances(self, request: DraftRequest) -> Sequence[float]:
        copies = request.state[self.name]
        for token in request.known_tokens[copies.read :]:
            copies.append(token)
        return copies.chances() if copies.length >= self._shortest else ()

    def propose(self, requests: Sequence[DraftRequest], depths: Sequence[int]) -> list[Draft]:
        drafts = []
        for request, depth in zip(requests, depths, strict=True):
            # A tokenizer may know tokens that the model has no row for.
            tokens = request.state[self.name].following(depth)
            drafts.append(Draft.of([[*takewhile(request.target.vocab_size.__gt__, tokens)]]))
        return drafts
