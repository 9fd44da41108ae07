"""Which case to check first, and which cases can share one timing.

The figures here are rough guesses. They only order the work, and never turn a kernel on.
"""

from collections import Counter
from typing import Any

import mlx.core as mx
from mlx.utils import tree_flatten

from ..backend import Backend, Case
from .recording import Use

# How often a pass has so many tokens, and so long a context, against the commonest.
_BY_TOKENS = {1: 1.0, 4: 0.8, 3: 0.6, 2: 0.6, 8: 0.4, 16: 0.2, 32: 0.1}
_BY_CONTEXT = {4096: 0.5, 16384: 0.25}
_LAUNCH_BYTES = 2_000_000  # what a GPU could read in the time that a launch takes
# For one call: the launches that a kernel saves, and the share of the time spent on its operands.
_SAVINGS = {
    "add_norm": (1, 0.0),
    "experts": (8, 0.01),  # few of the experts are read
    "gated_delta": (1, 1.0),  # the fallback goes over the state twice
    "gated_delta_layer": (11, 1.0),
    "norm_rope": (3, 0.0),
    "route": (6, 0.0),
    "sample": (80, 0.0),  # a sort of the vocabulary, in the pass and in each draft step
    "submit_every": (100, 0.0),  # what the device would otherwise wait for
}
_OTHER_SAVING = 1, 0.5
_PRODUCTS = {"linear": 2, "matmul": 0, "swiglu": 2}  # with the launches that each saves on Metal
# Matrices this large fill a GPU, so within this ratio their speed against stock is much the same.
_LARGE, _RATIO = 1024, 3


def by_expected_gain(backend: Backend, uses: dict[Case, Use]) -> list[Case]:
    """The cases of a `group` stay together, since one whole pass times them all."""
    gains = {case: _expected_gain(backend, case, use) for case, use in uses.items()}
    totals: Counter[tuple[Any, ...]] = Counter()
    for case, gain in gains.items():
        totals[group(case)] += gain
    # On a CPU, the result for one token decides whether a kernel runs at any count.
    first = [case for case in uses if backend.name == "cpu" and case.tokens == 1]
    return sorted(uses, key=lambda c: (c not in first, -totals[group(c)], group(c), -gains[c]))


def group(case: Case) -> tuple[str, int, int]:
    return case.op, case.tokens, case.context


def alike(one: Case, other: Case) -> bool:
    """Whether two cases differ only a little, and only in large sizes."""
    return group(one) == group(other) and _similar(one.shape, other.shape)


def _similar(one: Any, other: Any) -> bool:
    if isinstance(one, tuple) and isinstance(other, tuple):
        return len(one) == len(other) and all(map(_similar, one, other))
    if type(one) is type(other) is int and min(one, other) >= _LARGE:
        return max(one, other) <= _RATIO * min(one, other)
    return type(one) is type(other) and one == other


def _expected_gain(backend: Backend, case: Case, use: Use) -> int:
    """The time saved in a pass, counted in bytes read, and weighted by how common that pass is."""
    arrays = [x for x in dict(tree_flatten(use.calls[0])).values() if isinstance(x, mx.array)]
    launches, share = _SAVINGS.get(case.op, _OTHER_SAVING)
    if backend.name == "metal" and case.op in _PRODUCTS:
        # From four tokens MLX has kernels much like ours, and for one we have none.
        launches, share = _PRODUCTS[case.op], 0.15 if case.tokens in (2, 3) else 0.02
    saved = launches * _LAUNCH_BYTES + share * sum(array.nbytes for array in arrays)
    frequency = _BY_TOKENS[case.tokens] * _BY_CONTEXT.get(case.context, 1.0)
    return round(frequency * len(use.calls) * saved)
