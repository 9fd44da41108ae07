"""Asks stock mlx-lm, token by token, whether it would have written what we did."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, replace
from typing import Any

import mlx.core as mx
import mlx.nn as nn
from mlx_lm.generate import generate_step
from mlx_lm.models.switch_layers import SwitchLinear

# A gap up to this share of the largest logit is rounding: 4 to 8 units in the last place of a
# 16-bit type. Float32's share is set by sums of thousands of terms, not by its last place.
TIE_SHARE = {mx.bfloat16: 2**-5, mx.float16: 2**-8, mx.float32: 1e-4}
LEADING = 8  # the likeliest tokens, on whose logits mlx-lm's own rounding is measured


@dataclass(frozen=True)
class Difference:
    position: int
    ours: int
    theirs: int
    gap: float  # by how much mlx-lm's logit for its token exceeds that for ours
    tolerance: float

    @property
    def is_tie(self) -> bool:
        return self.gap <= self.tolerance


class _CpuSwitchLinear(SwitchLinear):
    """On a CPU, stock MLX multiplies by unquantised experts only in float32."""

    def __call__(self, x: mx.array, *arguments: Any, **keywords: Any) -> mx.array:
        return super().__call__(x.astype(mx.float32), *arguments, **keywords).astype(x.dtype)


def differences(stock: nn.Module, prompt: list[int], tokens: list[int]) -> list[Difference]:
    """The places where mlx-lm, given the tokens before, would have written another."""
    found, leading, errors = list[Difference](), list[tuple[mx.array, mx.array]](), list[float]()

    def compare(position: int, logits: mx.array) -> None:
        share, logits = TIE_SHARE[logits.dtype], logits.astype(mx.float32)
        ids = mx.argpartition(-logits, LEADING)[:LEADING]
        leading.append((mx.array(ids.tolist()), mx.array(logits[ids].tolist())))
        ours, theirs = tokens[position], int(logits.argmax())
        if theirs != ours:
            gap, tolerance = logits[theirs] - logits[ours], share * mx.abs(logits).max()
            found.append(Difference(position, ours, theirs, float(gap), float(tolerance)))

    def measure_rounding(position: int, exact: mx.array) -> None:
        ids, rounded = leading[position]
        errors.append(float(mx.abs(rounded - exact[ids]).max()))

    for module in stock.modules():
        if type(module) is SwitchLinear and mx.default_device() == mx.cpu:
            module.__class__ = _CpuSwitchLinear
    _follow(stock, prompt, tokens, compare)
    if all(difference.is_tie for difference in found):
        return found
    # Some models magnify rounding, as when it changes the choice of an expert. Each of two logits
    # may be as far from float32's as mlx-lm's own are.
    with _in_float32(stock):
        _follow(stock, prompt, tokens, measure_rounding)
    return [replace(d, tolerance=max(d.tolerance, 2 * max(errors))) for d in found]


def _follow(
    stock: nn.Module, prompt: list[int], tokens: list[int], visit: Callable[[int, mx.array], None]
) -> None:
    """mlx-lm's own loop is made to follow `tokens`, so that one tie does not end the check."""
    position = -1

    def process(_: mx.array, logits: mx.array) -> mx.array:
        nonlocal position
        position += 1
        if position < len(tokens):
            visit(position, logits[0])
        return logits

    def sample(_: mx.array) -> mx.array:
        return mx.array([tokens[min(position, len(tokens) - 1)]])

    keywords = {"max_tokens": len(tokens), "sampler": sample, "logits_processors": [process]}
    for _ in generate_step(mx.array(prompt), stock, **keywords):
        pass


@contextmanager
def _in_float32(model: nn.Module) -> Iterator[None]:
    """Float32 norms make every activation float32, without a wider copy of the matrices."""
    parameters = model.parameters()
    model.apply(lambda x: x.astype(mx.float32) if x.ndim == 1 and x.dtype in TIE_SHARE else x)
    try:
        yield
    finally:
        model.update(parameters)


def verdict(found: list[Difference], tokens: list[int], tokenizer: Any) -> str:
    if not found:
        return f"identical in all {len(tokens)} tokens"
    faults = [difference for difference in found if not difference.is_tie]
    lines = [
        f"{'FAULT' if faults else 'same but for rounding'}: of {len(tokens)} tokens, "
        f"{len(found) - len(faults)} differ at a tie and {len(faults)} otherwise"
    ]
    for d in dict.fromkeys([found[0], *faults[:1]]):
        ours, theirs = (tokenizer.decode([token]) for token in (d.ours, d.theirs))
        lines.append(
            f"  token {d.position + 1}: mlx-lm picks {theirs!r} over our {ours!r} by {d.gap:.3g} "
            f"in logits: {'a tie' if d.is_tie else 'a fault'} (rounding reaches {d.tolerance:.3g})"
        )
    return "\n".join(lines)
