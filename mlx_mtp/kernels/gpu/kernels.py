"""Which calls go to which kernel, for the operations that both GPU backends have."""

from collections.abc import Sequence
from typing import Any

import mlx.core as mx

from ..backend import Backend, Case, Launch, token_bucket
from ..operands import DeltaWrites, Norm, SamplingParams, Weight
from . import delta, draft, linear
from .grids import Settings
from .linear import Kernel
from .query_split import Part
from .sources import Sources


class GpuKernels(Backend):
    sources: Sources
    # A product with fewer goes straight to stock: naming its case would only slow the host.
    fewest_tokens = 1

    def __init__(self) -> None:
        super().__init__()
        self.version = self.sources.version()
        self._matmul, self._swiglu = self.kernel("matmul"), self.kernel("swiglu")
        self._gated_delta = self.kernel("gated_delta")
        self._draft_sample = self.kernel("draft_sample"), self.kernel("draft_merge")

    def kernel(self, name: str) -> Kernel:
        return self.build(**self.sources.spec(name))

    def build(self, **spec: Any) -> Kernel:
        """Make a kernel object. MLX compiles each variant when it first runs."""
        raise NotImplementedError

    def linear_launches(self, case: Case) -> Sequence[Launch]:
        """For a `matmul`, `swiglu` or `draft_sample` in a format that the kernels take."""
        raise NotImplementedError

    def settings(self, case: Case, launch: Launch) -> Settings:
        """What one of `linear_launches` stands for."""
        raise NotImplementedError

    def submit_every(self, tokens: int) -> int:
        launch = self.choose(Case("submit_every", (), token_bucket(tokens)))
        return launch[0] if launch else 0

    def launches(self, case: Case) -> Sequence[Launch]:
        if case.op == "submit_every":  # a pass of one token is built while the last one runs
            return ((4,),) if 1 < case.tokens <= 16 else ()
        if case.op == "gated_delta":
            return delta.launches(case)
        if case.op == "draft_sample":
            taken = draft.takes(case)
        else:
            taken = case.op in ("matmul", "swiglu") and linear.takes(case.shape)
        return self.linear_launches(case) if taken else ()

    def matmul(self, x: mx.array, weight: Weight) -> mx.array:
        if (tokens := x.size // x.shape[-1]) < self.fewest_tokens:
            return super().matmul(x, weight)
        case = Case("matmul", linear.shape(x, weight), token_bucket(tokens))
        if (launch := self.choose(case)) is None:
            return super().matmul(x, weight)
        return self.run_matmul(case, launch, x, weight)

    def run_matmul(self, case: Case, launch: Launch, x: mx.array, weight: Weight) -> mx.array:
        y = linear.run(self._matmul, self.settings(case, launch), x, *linear.buffers(weight))
        return y if weight.bias is None else y + weight.bias

    def swiglu(self, x: mx.array, gate: Weight, up: Weight, norm: Norm | None = None) -> mx.array:
        if (tokens := x.size // x.shape[-1]) < self.fewest_tokens:
            return super().swiglu(x, gate, up, norm)
        if norm is not None:
            x = self.rms_norm(x, norm)
        case = Case("swiglu", linear.pair_shape(x, gate, up), token_bucket(tokens))
        if (launch := self.choose(case)) is None:
            return super().swiglu(x, gate, up)
        weights = *linear.buffers(gate), *linear.buffers(up)
        return linear.run(self._swiglu, self.settings(case, launch), x, *weights)

    def attend_in_parts(self, parts: list[Part], cache: Any, scale: float) -> mx.array:
        """Stock attention, in a call for each part of the queries."""
        stock = super().attend
        outputs = [stock(q, k, v, cache, scale, mask) for q, k, v, mask in parts]
        return outputs[0] if len(outputs) == 1 else mx.concatenate(outputs, axis=2)

    def gated_delta(
        self,
        state: mx.array,
        past: DeltaWrites | None,
        accepted: int,
        queries: mx.array,
        writes: DeltaWrites,
        commit: bool,
    ) -> tuple[mx.array, mx.array]:
        if (launch := self.choose(delta.case(state, queries, writes))) is None:
            return super().gated_delta(state, past, accepted, queries, writes, commit)
        return delta.run(self._gated_delta, launch, state, past, accepted, queries, writes, commit)

    def draft_sample(
        self, x: mx.array, weight: Weight, params: SamplingParams, key: int, ids: mx.array | None
    ) -> mx.array:
        case = draft.case(x, weight, params, ids)
        if (launch := self.choose(case)) is None:
            return super().draft_sample(x, weight, params, key, ids)
        product = self.settings(case, launch)
        return draft.run(self._draft_sample, product, x, weight, params.temp, key, ids)
