"""The Metal backend: the shared GPU operations, attention, and the fusions."""

import re
from collections.abc import Callable, Sequence
from typing import Any, cast

import mlx.core as mx

from ..backend import Case, Launch, token_bucket
from ..gpu import GpuKernels
from ..gpu.grids import Settings
from ..gpu.linear import Kernel
from ..gpu.sources import METAL
from ..moe import experts_shape
from ..operands import (
    DeltaInputs,
    DeltaWeights,
    Mask,
    Norm,
    Rope,
    SamplingParams,
    Weight,
    merged_start,
    stock_mask,
)
from ..reference import Kernels, T
from ..sampling import log_probabilities
from . import attention, delta_layer, fused_norms, linear, moe, sample, stock_attention
from .tracing import traced

_LAUNCHES: dict[str, Callable[[Case], Sequence[Launch]]] = {
    "attend": attention.launches,
    "sample": sample.launches,
    "gated_delta_layer": delta_layer.launches,
    "add_norm": fused_norms.add_launches,
    "norm_rope": fused_norms.rope_launches,
    "route": moe.route_launches,
    "experts": moe.experts_launches,
}


def _why_no_matrices() -> str:
    """Why the kernels that use `simdgroup_matrix` are not to run on this GPU, if they are not."""
    facts = mx.device_info()
    generation = re.match(r"applegpu_g(\d+)", str(facts.get("architecture")))
    if "Paravirtual" in str(facts.get("device_name")):
        cause = "a virtual GPU has none"
    elif generation and int(generation[1]) >= 17:
        # Another project saw stalls of minutes from such kernels, which no short check shows.
        cause = "they may stall a GPU from M5 on"
    else:
        return ""
    return f"attention and products of over 4 tokens use SIMD-group matrices, and {cause}"


class MetalKernels(GpuKernels):
    name = "metal"
    sources = METAL
    fewest_tokens = 2
    merges = True

    def __init__(self) -> None:
        super().__init__()
        self.withheld = _why_no_matrices()
        self._attend = self.kernel("attend"), self.kernel("attend_merge")
        self._sample = self.kernel("sample_chunks"), self.kernel("sample")
        self._delta_layer = self.kernel("gated_delta_layer")
        self._add_norm, self._norm_rope = self.kernel("add_norm"), self.kernel("norm_rope")
        self._route = self.kernel("route")
        self._experts = self.kernel("experts_swiglu"), self.kernel("experts_down")

    def build(self, **spec: Any) -> Kernel:
        return cast(Kernel, mx.fast.metal_kernel(**spec))

    def launches(self, case: Case) -> Sequence[Launch]:
        if case.tokens > 16 or (case.op == "attend" and self.withheld):
            return ()
        if case.op == "linear":
            return linear.merged_launches(case, self.linear_launches(case))
        return _LAUNCHES.get(case.op, super().launches)(case)

    def linear_launches(self, case: Case) -> Sequence[Launch]:
        forms = (linear.VECTOR,) if self.withheld else (linear.VECTOR, linear.MATRIX)
        return [launch for launch in linear.launches(case) if launch[0] in forms]

    def settings(self, case: Case, launch: Launch) -> Settings:
        return linear.settings(case, launch)

    def sample(
        self,
        logits: mx.array,
        params: SamplingParams,
        keys: Sequence[int],
        ids: mx.array | None = None,
    ) -> tuple[mx.array, mx.array]:
        if (launch := self.choose(sample.case(logits, params, ids))) is None:
            return super().sample(logits, params, keys, ids)
        # The log-probabilities stay lazy, so a draft step never computes them.
        tokens = sample.run(self._sample, launch, logits, params, keys, ids)
        return tokens, log_probabilities(logits)

    def compiled(self, function: Callable[..., T], x: mx.array, *operands: Any) -> T:
        # Prompts come in too many sizes. With no kernel on, this stays the plain fallback.
        if x.size > 16 * x.shape[-1] or not any(self.plan.values()):
            return function(self, x, *operands)
        traces = self.plan.derived
        replay = traces.get(function) or traces.setdefault(function, traced(function, self))
        return replay(x, *operands)

    def linear(
        self,
        x: mx.array,
        weights: Sequence[Weight],
        norm: Norm | None = None,
        residual: mx.array | None = None,
    ) -> list[mx.array]:
        """Merged weights take one product, and its outputs are views of that."""
        merged = merged_start(weights)
        if merged is None or residual is not None:
            return super().linear(x, weights, norm, residual)
        if norm is not None:
            x = self.rms_norm(x, norm)
        case = linear.merged_case(x, merged.whole)
        if (launch := self.choose(case)) is None:
            return super().linear(x, weights)
        if launch == linear.STOCK:
            y = Kernels.matmul(self, x, merged.whole)
        else:
            y = self.run_matmul(case, launch, x, merged.whole)
        outputs: Any = mx.split(y, merged.starts, axis=-1)
        rest = weights[len(outputs) :]
        return outputs + self.linear(x, rest) if rest else outputs

    def add_feed_forward(
        self, x: mx.array, norm: Norm, gate: Weight, up: Weight, down: Weight
    ) -> mx.array:
        return self.compiled(Kernels.add_feed_forward, x, norm, gate, up, down)

    def add_norm(self, x: mx.array, y: mx.array, norm: Norm) -> list[mx.array]:
        case = fused_norms.add_case(x, y, norm)
        if (launch := self.choose(case)) is None:
            return super().add_norm(x, y, norm)
        return fused_norms.add(self._add_norm, case, launch, x, y, norm)

    def norm_rope(
        self, queries: mx.array, keys: mx.array, norms: tuple[Norm, Norm], rope: Rope, position: Any
    ) -> list[mx.array]:
        case = fused_norms.rope_case(queries, keys, norms, rope, position)
        if self.choose(case) is None:
            return super().norm_rope(queries, keys, norms, rope, position)
        return fused_norms.rope(self._norm_rope, case, queries, keys, norms, rope, position)

    def route(self, logits: mx.array, top_k: int, normalise: bool) -> list[mx.array]:
        case = moe.route_case(logits, top_k, normalise)
        if self.choose(case) is None:
            return super().route(logits, top_k, normalise)
        return moe.route(self._route, case, logits)

    def experts(
        self,
        x: mx.array,
        indices: mx.array,
        scores: mx.array,
        gate: Weight,
        up: Weight,
        down: Weight,
    ) -> mx.array:
        args = x, indices, scores, gate, up, down
        case = Case("experts", experts_shape(*args), token_bucket(x.size // x.shape[-1]))
        if (launch := self.choose(case)) is None:
            return super().experts(*args)
        return moe.experts(self._experts, case, launch, *args)

    def attend(
        self,
        queries: mx.array,
        keys: Any,
        values: Any,
        cache: Any,
        scale: float,
        mask: Mask,
    ) -> mx.array:
        case = attention.case(queries, keys, values, cache, mask)
        if (launch := self.choose(case)) is not None:
            return attention.run(
                self._attend, case, launch, queries, keys, values, cache, scale, mask
            )
        parts = stock_attention.parts(queries, keys, values, stock_mask(mask))
        return self.attend_in_parts(parts, cache, scale)

    def gated_delta_layer(
        self,
        state: mx.array,
        window: mx.array,
        past: DeltaInputs | None,
        accepted: int,
        inputs: DeltaInputs,
        weights: DeltaWeights,
        commit: bool,
    ) -> list[mx.array]:
        case = delta_layer.case(state, window, inputs, weights)
        args = state, window, past, accepted, inputs, weights, commit
        if (launch := self.choose(case)) is None:
            return super().gated_delta_layer(*args)
        return delta_layer.run(self._delta_layer, case, launch, *args)
