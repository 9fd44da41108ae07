"""Checks every launch setting of every kernel, then times them against each other."""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import torch

from . import card, workloads
from .card import grids
from .targets import Cost, Layer, Model
from .workloads import Launch, Matrix, Trial, normal

CHECKED_TOKENS = (1, 3, 4, 8, 13)
TIMED_TOKENS = (1, 4, 8, 16)
SHORTEST_CHAIN = 16


class Survey:
    def __init__(self, bits: int, timed: bool) -> None:
        self.bits, self.timed = bits, timed
        self.wrong: list[str] = []

    def linear(self, layer: Layer) -> Cost | None:
        """The cost with the fastest settings, which `mlx_mtp tune` would find."""
        print(f"\n{layer.name}: {layer.op}, {layer.outputs} x {layer.inputs}, {layer.count} a pass")
        launches = grids.cuda_launches(layer.op, layer.outputs, layer.inputs)
        sets = self._matrices(layer)
        xs = {tokens: normal(tokens, layer.inputs) for tokens in (*CHECKED_TOKENS, *TIMED_TOKENS)}

        def trial(copy: int, tokens: int, launch: Launch) -> Trial:
            return workloads.linear(sets[copy], xs[tokens], launch)

        self._check(layer.name, trial, CHECKED_TOKENS, launches)
        if not self.timed:
            return None
        # Gate and up are one product for cuBLAS, and it is spared the SiLU.
        dense = [normal(len(one) * layer.outputs, layer.inputs) for one in sets]
        cublas = [functools.partial(torch.nn.functional.linear, xs[4], w) for w in dense]
        times = self._time(trial, len(sets), TIMED_TOKENS, launches, cublas=cublas)
        print(f"  cuBLAS in bfloat16, 4 tokens: {times['cublas'] * 1e6:.1f} us")
        one, four = (min(times[tokens, launch] for launch in launches) for tokens in (1, 4))
        return Cost(sum(matrix.size for matrix in sets[0]), one, four, times["cublas"])

    def gated_delta(self, model: Model, tree: bool) -> None:
        _, heads, size = model.delta_heads
        name = "gated_delta" + " on a tree" * tree
        print(f"\n{name}, {heads} heads of {size} x {size}")
        launches = grids.delta_launches(size)

        def trial(copy: int, tokens: int, launch: Launch) -> Trial:
            return workloads.gated_delta(model.delta_heads, tokens, launch, tree)

        self._check(name, trial, CHECKED_TOKENS, launches)
        if self.timed:
            self._time(trial, card.copies_beyond_cache(8 * heads * size**2), TIMED_TOKENS, launches)

    def _matrices(self, layer: Layer) -> list[list[Matrix]]:
        def one() -> list[Matrix]:
            count = 2 if layer.op == "swiglu" else 1
            return [Matrix(layer.outputs, layer.inputs, self.bits) for _ in range(count)]

        first = one()
        copies = card.copies_beyond_cache(sum(matrix.size for matrix in first)) if self.timed else 1
        return [first, *(one() for _ in range(copies - 1))]

    def _check(
        self,
        name: str,
        trial: Callable[..., Trial],
        values: Sequence[Any],
        launches: Sequence[Launch],
    ) -> None:
        cases = [(value, launch) for value in values for launch in launches]
        wrong = [case for case in cases if not trial(0, *case).passes()]
        self.wrong += [f"{name}, tokens {value}, launch {launch}" for value, launch in wrong]
        print(f"  {len(cases) - len(wrong)} of {len(cases)} checks pass", flush=True)

    def _time(
        self,
        trial: Callable[..., Trial],
        copies: int,
        values: Sequence[Any],
        launches: Sequence[Launch],
        **rivals: list[card.Step],
    ) -> dict[Any, float]:
        cases = [(value, launch) for value in values for launch in launches]
        chains = {case: [trial(copy, *case).run for copy in range(copies)] for case in cases}
        repeats = -(-SHORTEST_CHAIN // copies)
        times = card.seconds({key: steps * repeats for key, steps in (chains | rivals).items()})
        print(f"  {'us, by launch':<14}" + "".join(f"{f'tokens {v}':>10}" for v in values))
        for launch in launches:
            cells = "".join(f"{times[value, launch] * 1e6:10.1f}" for value in values)
            print(f"  {launch!s:<14}{cells}", flush=True)
        return times
