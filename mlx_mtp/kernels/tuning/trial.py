"""Checks and times one case, on the layers of the model that use it."""

import math
import time
from collections.abc import Sequence
from typing import Any

import mlx.core as mx

from ..backend import Backend, Case, Launch
from ..reference import Kernels
from ..sampling import gumbel
from .examples import Arguments, example, renewed, sample_of, widened

# Of the largest value: several roundings, and far less than a misplaced weight causes.
TOLERANCE = {mx.bfloat16: 3e-2, mx.float16: 1e-2, mx.float32: 1e-2, mx.uint32: 0}
SAMPLED_OUTPUTS = 256
MAX_LAYERS = 12
LANDSLIDE = 3.0  # a gain that no noise explains, and that is not worth waiting for stock to repeat
CHAIN_SECONDS = 0.01


class Trial:
    def __init__(self, backend: Backend, case: Case, op: str, calls: Sequence[Arguments]) -> None:
        self._backend, self._case, self._op = backend, case, op
        # One matrix or cache used again and again would stay in the processor's own.
        self._calls = list(calls[:: -(-len(calls) // MAX_LAYERS)])
        if case.context:
            self._calls = self._calls[-1:] * 4
        self._examples: list[Arguments] = []
        self._prepare(1)

    def result(self, launch: Launch) -> list[mx.array]:
        """Run the kernel once."""
        outputs = self._call(launch, renewed(self._examples[0]))
        mx.eval(outputs)
        return outputs

    def is_right(self, outputs: list[mx.array]) -> bool:
        """Compare with the reference in float32. Of a large product, a sample is compared."""
        op, args, stock = self._op, renewed(self._examples[0]), Kernels()
        if op == "draft_sample":
            return self._is_near_best(outputs[0], *args)
        if op == "sample":  # the filters' edges and near ties leave room for rounding in a few rows
            tokens, logprobs = stock.sample(*args)
            return bool((tokens != outputs[0]).sum() <= len(tokens) // 8) and _close(
                outputs[1], logprobs
            )
        if op == "embed":
            return _close(outputs[0], stock.embed(*args))
        if op in ("linear", "matmul", "swiglu"):
            outputs = [_sampled(y) for y in outputs]
            if len(args) == 4 and isinstance(args[3], mx.array):  # a residual
                args = (*args[:3], _sampled(args[3]))
        expected = _listed(getattr(stock, op)(*widened(args, SAMPLED_OUTPUTS)))
        return all(_close(*pair) for pair in zip(outputs, expected, strict=True))

    def gain(self, launch: Launch, rival: Launch | None, rounds: int) -> float:
        """How many times faster `launch` is. Noise only adds time, so each side's best counts."""
        ours, theirs = (min(self.seconds(one, 1) for _ in range(2)) for one in (launch, rival))
        if theirs > CHAIN_SECONDS and theirs > LANDSLIDE * ours:
            return theirs / ours
        # Short calls are chained, or the wait for the device is all that would be measured.
        length = max(2, min(2 * MAX_LAYERS, int(CHAIN_SECONDS / theirs)))
        ours = theirs = math.inf
        for _ in range(rounds):
            ours = min(ours, self.seconds(launch, length))
            theirs = min(theirs, self.seconds(rival, length))
        return theirs / ours

    def seconds(self, launch: Launch | None, length: int) -> float:
        """The time of one call in a chain of `length`, each waiting for the last as in a pass."""
        examples = self._prepare(length)
        began, last = time.perf_counter(), None
        for step in range(length):
            x, *rest = renewed(examples[step % len(examples)])
            if last is not None and self._op != "embed":  # whose ids must stay in range
                x = x + last[0][(0,) * last[0].ndim].astype(x.dtype)
            last = self._call(launch, (x, *rest))
        if self._backend.name != "cpu":
            # Traces spare a pass most of this Python, and the timed pass charges what is left.
            began = time.perf_counter()
        mx.eval(last)
        return (time.perf_counter() - began) / length

    def _prepare(self, count: int) -> list[Arguments]:
        for call in self._calls[len(self._examples) : count]:
            self._examples.append(args := example(self._op, call))
            mx.eval(args, [arg.state for arg in args if hasattr(arg, "update_and_fetch")])
        return self._examples

    def _call(self, launch: Launch | None, args: Arguments) -> list[mx.array]:
        """Without a launch, this is what the backend would do instead."""
        self._backend.plan[self._case] = launch
        try:
            return _listed(getattr(self._backend, self._op)(*args))
        finally:
            self._backend.plan.clear()

    @staticmethod
    def _is_near_best(
        token: mx.array, x: mx.array, weight: Any, params: Any, key: int, ids: Any
    ) -> bool:
        logits = Kernels().matmul(x, weight)[0].astype(mx.float32)
        ids = mx.arange(len(logits), dtype=mx.uint32) if ids is None else ids
        scores = logits + params.temp * gumbel(ids, [key])[0]
        shortfall = scores.max() - mx.where(ids == token, scores, -mx.inf).max()
        return bool(shortfall <= TOLERANCE[x.dtype] * mx.abs(logits).max())


def _listed(result: Any) -> list[mx.array]:
    return [result] if isinstance(result, mx.array) else list(result)


def _sampled(y: mx.array) -> mx.array:
    return y[..., sample_of(y.shape[-1], SAMPLED_OUTPUTS)]


def _close(ours: mx.array, expected: mx.array) -> bool:
    """False for NaN too."""
    allowed = TOLERANCE[ours.dtype] * mx.abs(expected).max()
    return ours.shape == expected.shape and bool(mx.all(mx.abs(ours - expected) <= allowed))
