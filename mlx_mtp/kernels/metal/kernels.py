"""The Metal backend: which calls go to which kernel."""

from collections.abc import Callable, Sequence
from typing import Any, cast

import mlx.core as mx

from ..backend import Backend, Case, Launch, row_band
from ..operands import DeltaRows, Norm, PickRule, Weight
from . import attention, delta, draft, linear, sources, stock_attention
from .sources import Kernel, spec

_LAUNCHES: dict[str, Callable[[Case], Sequence[Launch]]] = {
    "matmul": linear.launches,
    "swiglu": linear.launches,
    "attend": attention.launches,
    "gated_delta": delta.launches,
    "draft_pick": draft.launches,
}


class MetalKernels(Backend):
    name = "metal"

    def __init__(self) -> None:
        super().__init__()
        self.version = sources.version()
        self._matmul = self.build(**spec("matmul", "x matrix scales biases", "y"))
        pair = "gate_matrix gate_scales gate_biases up_matrix up_scales up_biases"
        self._swiglu = self.build(**spec("swiglu", f"x {pair}", "y"))
        cache = "keys key_scales key_biases values value_scales value_biases"
        self._attend = (
            self.build(**spec("attend", f"queries {cache} tokens span scale causal", "partial")),
            self.build(**spec("attend_merge", "partial", "out")),
        )
        rows = "keys past_keys values decay beta past_values past_decay past_beta"
        inputs = f"state queries {rows} kept commit"
        self._gated_delta = self.build(**spec("gated_delta", inputs, "out saved", contiguous=False))
        inputs = "x matrix scales biases ids key temp"
        self._draft_pick = (
            self.build(**spec("draft_pick", inputs, "scores columns")),
            self.build(**spec("draft_merge", "scores columns ids", "token")),
        )

    def build(self, **spec: Any) -> Kernel:
        """Make a kernel object. MLX compiles each variant when it first runs."""
        return cast(Kernel, mx.fast.metal_kernel(**spec))

    def launches(self, case: Case) -> Sequence[Launch]:
        return _LAUNCHES[case.op](case) if case.op in _LAUNCHES else ()

    def matmul(self, x: mx.array, weight: Weight) -> mx.array:
        # No kernel takes one row, and naming its case would slow the host in plain decoding.
        if (rows := x.size // x.shape[-1]) == 1:
            return super().matmul(x, weight)
        case = Case("matmul", linear.shape(x, weight), row_band(rows))
        if (launch := self.choose(case)) is None:
            return super().matmul(x, weight)
        y = linear.run(self._matmul, case, launch, x, *linear.buffers(weight))
        return y if weight.bias is None else y + weight.bias

    def swiglu(self, x: mx.array, gate: Weight, up: Weight, norm: Norm | None = None) -> mx.array:
        if (rows := x.size // x.shape[-1]) == 1:
            return super().swiglu(x, gate, up, norm)
        if norm is not None:
            x = self.rms_norm(x, norm)
        case = Case("swiglu", linear.pair_shape(x, gate, up), row_band(rows))
        if (launch := self.choose(case)) is None:
            return super().swiglu(x, gate, up)
        return linear.run(self._swiglu, case, launch, x, *linear.buffers(gate), *linear.buffers(up))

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
        stock = super().attend
        parts = stock_attention.parts(queries, keys, values, mask)
        outputs = [stock(q, k, v, cache, scale, m) for q, k, v, m in parts]
        return outputs[0] if len(outputs) == 1 else mx.concatenate(outputs, axis=2)

    def gated_delta(
        self,
        state: mx.array,
        past: DeltaRows | None,
        kept: int,
        queries: mx.array,
        rows: DeltaRows,
        commit: bool,
    ) -> tuple[mx.array, mx.array]:
        if (launch := self.choose(delta.case(state, queries, rows))) is None:
            return super().gated_delta(state, past, kept, queries, rows, commit)
        return delta.run(self._gated_delta, launch, state, past, kept, queries, rows, commit)

    def draft_pick(
        self, x: mx.array, weight: Weight, rule: PickRule, key: int, ids: mx.array | None
    ) -> mx.array:
        case = draft.case(x, weight, rule, ids)
        if (launch := self.choose(case)) is None:
            return super().draft_pick(x, weight, rule, key, ids)
        return draft.run(self._draft_pick, case, launch, x, weight, rule.temp, key, ids)
