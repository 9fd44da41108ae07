"""Kernels with gradients, so that a head trains through the same code that decodes with it."""

from collections.abc import Callable
from functools import partial
from typing import Any

import mlx.core as mx

from ..kernels import Kernels, Norm, Weight


class WithGradients(Kernels):
    """The reference operations, with their heavy parts on a `backend`'s dense ones."""

    def __init__(self, backend: Kernels) -> None:
        self._backend = backend

    def matmul(self, x: mx.array, weight: Weight) -> mx.array:
        y = self.product(x.reshape(-1, x.shape[-1]), weight.matrix, transpose_b=True)
        y = y.reshape(*x.shape[:-1], -1)
        return y if weight.bias is None else y + weight.bias

    def swiglu(self, x: mx.array, gate: Weight, up: Weight, norm: Norm | None = None) -> mx.array:
        gates, ups = self.linear(x, (gate, up), norm)
        return gates * self.sigmoid(gates) * ups

    def attend(
        self, queries: mx.array, keys: Any, values: Any, cache: Any, scale: float, mask: Any
    ) -> mx.array:
        if not isinstance(mask, mx.array) or mask.dtype != mx.bool_:
            return super().attend(queries, keys, values, cache, scale, mask)
        grouped = (queries * scale).reshape(*keys.shape[:2], -1, keys.shape[-1])
        scores = self.product(grouped, keys, transpose_b=True)
        masked = scores.reshape(-1, *mask.shape) + mx.where(mask, 0, -mx.inf)
        shares = self.softmax(masked).reshape(scores.shape)
        return self.product(shares, values).reshape(*queries.shape[:-1], -1)

    def product(
        self, a: mx.array, b: mx.array, transpose_a: bool = False, transpose_b: bool = False
    ) -> mx.array:
        times = self._backend.product

        def backward(inputs: Any, g: mx.array, _: mx.array) -> tuple[mx.array, mx.array]:
            a, b = inputs
            return (
                times(b, g, transpose_b, True)
                if transpose_a
                else times(g, b, False, not transpose_b),
                times(g, a, True, transpose_a)
                if transpose_b
                else times(a, g, not transpose_a, False),
            )

        return _joined(partial(times, transpose_a=transpose_a, transpose_b=transpose_b), backward)(
            a, b
        )

    def softmax(self, x: mx.array) -> mx.array:
        def backward(_: Any, g: mx.array, y: mx.array) -> mx.array:
            return y * (g - (g * y).sum(axis=-1, keepdims=True))

        return _joined(self._backend.softmax, backward)(x)

    def sigmoid(self, x: mx.array) -> mx.array:
        return _joined(self._backend.sigmoid, lambda _, g, y: g * y * (1 - y))(x)


def _joined(forward: Callable[..., mx.array], backward: Callable[..., Any]) -> Any:
    function = mx.custom_function(forward)
    function.vjp(backward)
    return function
