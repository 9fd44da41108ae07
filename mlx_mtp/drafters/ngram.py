"""Drafts by copying what followed the same tokens earlier in the prompt or the output."""

from bisect import bisect_right
from collections.abc import Sequence
from dataclasses import dataclass

from ..estimates import MAX_DEPTH, DraftCost
from .base import Drafter, DraftRequest
from .draft import Draft
from .matching import Matcher

SHORTEST_MATCH = 2

# Matches are grouped by length. Each group starts at a guess of how often a match goes on for one
# more token, and learns from every token: the check needs no pass of the model.
LENGTH_STEPS = (3, 4, 6, 9, 14, 24)
FIRST_ACCEPTANCE = (0.25, 0.35, 0.45, 0.55, 0.7, 0.8, 0.9)
LEARNING_RATE = 1 / 24


@dataclass
class _State:
    matcher: Matcher
    read: int  # tokens
    acceptance: list[float]


class NgramDrafter(Drafter):
    name = "ngram"
    cost = DraftCost()

    def __init__(self, shortest_match: int = SHORTEST_MATCH) -> None:
        self._shortest = shortest_match

    def start(self, request: DraftRequest) -> None:
        matcher = Matcher(request.tokens, SHORTEST_MATCH)
        request.state[self.name] = _State(matcher, len(request.tokens), [*FIRST_ACCEPTANCE])

    def chances(self, request: DraftRequest) -> Sequence[float]:
        state = request.state[self.name]
        matcher, acceptance = state.matcher, state.acceptance
        for token in request.known_tokens[state.read :]:
            if matcher.length:
                right = matcher.following(1) == [token]
                group = bisect_right(LENGTH_STEPS, matcher.length)
                acceptance[group] += (right - acceptance[group]) * LEARNING_RATE
            matcher.append(token)
            state.read += 1
        if matcher.length < self._shortest:
            return ()
        lengths = range(matcher.length, matcher.length + MAX_DEPTH)
        return [acceptance[bisect_right(LENGTH_STEPS, length)] for length in lengths]

    def propose(self, requests: Sequence[DraftRequest], depths: Sequence[int]) -> list[Draft]:
        return [
            Draft.of([request.state[self.name].matcher.following(depth)])
            for request, depth in zip(requests, depths, strict=True)
        ]
