"""Asks stock mlx-lm, token by token, whether it would have picked what we did."""

from dataclasses import dataclass
from typing import Any

import mlx.core as mx
import mlx.nn as nn
from mlx_lm.generate import generate_step

# A gap up to this share of the largest logit is rounding: 4 to 8 units in the last place of a
# 16-bit type. Float32's share is set by sums of thousands of terms, not by its last place.
TIE_SHARE = {mx.bfloat16: 2**-5, mx.float16: 2**-8, mx.float32: 1e-4}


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


def differences(stock: nn.Module, prompt: list[int], tokens: list[int]) -> list[Difference]:
    """mlx-lm's own loop is made to follow `tokens`, so that one tie does not end the check."""
    found: list[Difference] = []
    position = -1

    def compare(_: mx.array, logits: mx.array) -> mx.array:
        nonlocal position
        position += 1
        if position < len(tokens):
            row, ours = logits[0].astype(mx.float32), tokens[position]
            theirs = int(row.argmax())
            if theirs != ours:
                tolerance = TIE_SHARE[logits.dtype] * float(mx.abs(row).max())
                gap = float(row[theirs] - row[ours])
                found.append(Difference(position, ours, theirs, gap, tolerance))
        return logits

    def follow(_: mx.array) -> mx.array:
        return mx.array([tokens[min(position, len(tokens) - 1)]])

    keywords = {"max_tokens": len(tokens), "sampler": follow, "logits_processors": [compare]}
    for _ in generate_step(mx.array(prompt), stock, **keywords):
        pass
    return found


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
