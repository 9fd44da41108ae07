"""Reads a chunk of one or more prompts, a few layers at a time.

A large chunk is the fastest way to read a prompt, but may take many seconds. Between two layers,
other requests can decode, and a hang-up or Ctrl-C is heard.
"""

import time
from collections.abc import Iterator, Mapping
from typing import Any

import mlx.core as mx

from ..background import clear_cache
from ..cache import Caches
from ..models import Target
from .request import Request

SHORT_CHUNK = 64  # tokens, which are read at one go


class Prefill:
    def __init__(self, target: Target, chunks: Mapping[Request, int]) -> None:
        self._caches = {request: request.caches for request in chunks}
        self.tokens = sum(chunks.values())
        self.longest_stage = 0.0  # seconds
        # The generator does not hold this object, so a chunk that is given up is freed at once.
        self._stages = _read(target, chunks, self._caches)

    @property
    def requests(self) -> list[Request]:
        return _still_reading(self._caches)

    def advance(self, seconds: float) -> bool:
        """Go on for about so long. Returns whether the chunk has been read."""
        deadline = (began := time.perf_counter()) + seconds
        for _ in self._stages:
            self.longest_stage = max(self.longest_stage, time.perf_counter() - began)
            if (began := time.perf_counter()) >= deadline:
                return False
        return True


def _read(
    target: Target, chunks: Mapping[Request, int], caches: Mapping[Request, Caches]
) -> Iterator[None]:
    """Yields after each layer of the model, and then of the drafters."""
    segments = [request.begin_chunk(size) for request, size in chunks.items()]
    layers = {layer for request in chunks for layer in request.layers}
    scored = any(request.options.prompt_logits_callback for request in chunks)
    outputs = dict(zip(chunks, target.forward(segments, layers, logits=scored), strict=True))
    by_layer = [*zip(*(own.state for own in caches.values()), strict=True)]
    short = sum(chunks.values()) <= SHORT_CHUNK
    for layer in _in_turn([*by_layer, [output.hidden for output in outputs.values()]], short):
        for own in caches.values():
            own.reached(layer)
        yield
    drafting = []
    for request in _still_reading(caches):
        with request.isolated():
            report, (logits, hidden) = request.options.prompt_logits_callback, outputs[request]
            if report and logits is not None:
                report(request.position, logits)
            request.keep(range(chunks[request]))
            request.update_drafters(hidden)
            drafting += [part for d in request.drafters.values() for part in d.catch_up(request)]
    for _ in _in_turn(drafting, short):
        yield
    for request in _still_reading(caches):
        with request.isolated():
            request.end_chunk()
    clear_cache()


def _still_reading(caches: Mapping[Request, Caches]) -> list[Request]:
    """Less those that have ended, or have been preempted and so have new caches."""
    return [r for r, own in caches.items() if r.caches is own and not r.finished]


def _in_turn(stages: list[Any], at_one_go: bool) -> Iterator[int]:
    """Evaluate each, and yield its index while the device works on it."""
    before = None
    for index in range(len(stages)):
        if not at_one_go:
            mx.async_eval(stages[index])
            mx.eval(before)
            before, stages[index] = stages[index], None
        yield index
    mx.eval(before, stages)
