"""The Metal backend: the shared GPU operations, attention, and the fusions."""

import re
from collections.abc import Callable, Sequence
from typing import Any, cast

import mlx.core as mx

from ..backend import Case, Launch
from ..gpu import GpuKernels
from ..gpu.grids import Settings
from ..gpu.linear import Kernel
from ..gpu.sources import METAL
from ..operands import DeltaInputs, DeltaWeights, SamplingParams
from ..sampling import log_probabilities
from . import attention, delta_layer, linear, sample, stock_attention

_LAUNCHES: dict[str, Callable[[Case], Sequence[Launch]]] = {
    "attend": attention.launches,
    "sample": sample.launches,
    "gated_delta_layer": delta_layer.launches,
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
    fewest_rows = 2

    def __init__(self) -> None:
        super().__init__()
        self.withheld = _why_no_matrices()
        self._attend = self.kernel("attend"), self.kernel("attend_merge")
        self._sample = self.kernel("sample_chunks"), self.kernel("sample")
        self._delta_layer = self.kernel("gated_delta_layer")

    def build(self, **spec: Any) -> Kernel:
        return cast(Kernel, mx.fast.metal_kernel(**spec))

    def launches(self, case: Case) -> Sequence[Launch]:
        if case.tokens > 16 or (case.op == "attend" and self.withheld):
            return ()
        return _LAUNCHES.get(case.op, super().launches)(case)

    def expected_saving(self, case: Case) -> float:
        if case.op in ("matmul", "swiglu"):  # from four tokens, MLX has kernels much like these
            return 0.15 if case.tokens < 4 else 0.03
        return super().expected_saving(case)

    def linear_launches(self, case: Case) -> Sequence[Launch]:
        forms = (linear.VECTOR,) if self.withheld else (linear.VECTOR, linear.MATRIX)
        return [launch for launch in linear.launches(case) if launch[0] in forms]

    def settings(self, case: Case, launch: Launch) -> Settings:
        return linear.settings(case, launch)

    def sample(
        self,
        logits: mx.array,
        rule: SamplingParams,
        keys: Sequence[int],
        ids: mx.array | None = None,
    ) -> tuple[mx.array, mx.array]:
        if (launch := self.choose(sample.case(logits, rule, ids))) is None:
            return super().sample(logits, rule, keys, ids)
        # The log-probabilities stay lazy, so a draft step never computes them.
        return sample.run(self._sample, launch, logits, rule, keys, ids), log_probabilities(logits)

    def attend(
        self,
        queries: mx.array,
        keys: Any,
        values: Any,
        cache: Any,
        scale: float,
        mask: mx.array | str | None,
    ) -> mx.array:
        case = attention.case(queries, keys, values, cache, mask)
        if (launch := self.choose(case)) is not None:
            causal = mask is not None
            return attention.run(self._attend, case, launch, queries, cache, scale, causal)
        parts = stock_attention.parts(queries, keys, values, mask)
        return self.attend_in_parts(parts, cache, scale)

    def gated_delta_layer(
        self,
        state: mx.array,
        window: mx.array,
        past: DeltaInputs | None,
        kept: int,
        inputs: DeltaInputs,
        weights: DeltaWeights,
        commit: bool,
    ) -> list[mx.array]:
        case = delta_layer.case(state, window, inputs, weights)
        args = state, window, past, kept, inputs, weights, commit
        if (launch := self.choose(case)) is None:
            return super().gated_delta_layer(*args)
        return delta_layer.run(self._delta_layer, case, launch, *args)
