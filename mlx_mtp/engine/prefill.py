"""Reads a chunk of one or more prompts, a few layers at a time.

A large chunk is the fastest way to read a prompt, but may take many seconds. Between two layers,
other requests can decode, and a hang-up or Ctrl-C is heard.
"""

import time
from collections.abc import Iterator, Mapping
from typing import Any

import mlx.core as mx

from ..background import clear_cache
from ..models import Target
from .request import Request

SHORT_CHUNK = 64  # tokens, which are read at one go


class Prefill:
    def __init__(self, target: Target, chunks: Mapping[Request, int]) -> None:
        self._target, self._chunks = target, chunks
        self._caches = {request: request.caches for request in chunks}
        self.tokens = sum(chunks.values())
        self.longest_stage = 0.0  # seconds
        self._stages = self._run()

    @property
    def requests(self) -> list[Request]:
        """Less those that have ended, or have given up their caches."""
        return [r for r, caches in self._caches.items() if r.caches is caches and not r.finished]

    def advance(self, seconds: float) -> bool:
        """Go on for about so long. Returns whether the chunk has been read."""
        deadline = (began := time.perf_counter()) + seconds
        for _ in self._stages:
            self.longest_stage = max(self.longest_stage, time.perf_counter() - began)
            if (began := time.perf_counter()) >= deadline:
                return False
        return True

    def _run(self) -> Iterator[None]:
        segments = [request.begin_chunk(size) for request, size in self._chunks.items()]
        layers = {layer for request in self._chunks for layer in request.layers}
        scored = any(request.options.prompt_logits_callback for request in self._chunks)
        results = self._target.forward(segments, layers, logits=scored)
        outputs = dict(zip(self._chunks, results, strict=True))
        by_layer = [*zip(*(segment.caches.state for segment in segments), strict=True)]
        for layer in self._in_turn([*by_layer, [output.hidden for output in outputs.values()]]):
            for caches in self._caches.values():
                caches.reached(layer)
            yield
        reading = []
        for request in self.requests:
            with request.isolated():
                report, logits = request.options.prompt_logits_callback, outputs[request].logits
                if report and logits is not None:
                    report(request.position, logits)
                request.keep(range(self._chunks[request]))
                request.update_drafters(outputs[request].hidden)
                reading += [part for d in request.drafters.values() for part in d.catch_up(request)]
        for _ in self._in_turn(reading):
            yield
        for request in self.requests:
            with request.isolated():
                request.end_chunk()
        clear_cache()

    def _in_turn(self, stages: list[Any]) -> Iterator[int]:
        """Evaluate each, and yield its index while the device works on it."""
        before = None
        for index in range(len(stages)):
            if self.tokens > SHORT_CHUNK:
                mx.async_eval(stages[index])
                mx.eval(before)
                before, stages[index] = stages[index], None
            yield index
        mx.eval(before, stages)
