"""The Metal backend: products of a few tokens, attention, and the fusions."""

import re
from typing import Any, cast

import mlx.core as mx

from ..gpu import GpuKernels
from ..gpu.linear import Program
from ..gpu.sources import METAL
from ..operands import Mask, TailCache, stock_mask
from . import stock_attention
from .attention import ATTEND
from .delta_layer import GATED_DELTA
from .fused_norms import ADD_NORM, NORM_ROPE
from .linear import MATMUL
from .moe import MOE
from .sample import SAMPLE

# The key heads, value heads and sizes that MLX has that kernel for. Others would take a slow loop.
_CHUNKED = {(16, heads, 128, 128) for heads in (16, 32, 48, 64)}
_CHUNKED_FROM = 64  # tokens


class MetalKernels(GpuKernels):
    name = "metal"
    sources = METAL
    switches = *GpuKernels.switches, "scan_steps"
    ops = MATMUL, ATTEND, *GATED_DELTA, ADD_NORM, NORM_ROPE, *MOE, SAMPLE

    def __init__(self) -> None:
        super().__init__()
        found = re.match(r"applegpu_g(\d+)", str(mx.device_info().get("architecture")))
        self.generation = int(found[1]) if found else 0  # 13 is an M1, and 0 a virtual GPU
        if self.generation >= 17:
            # Another project saw stalls of minutes from such kernels, which no short check shows.
            self.withheld = (
                "the matrix forms of attention and of products use SIMD-group matrices, "
                "which may stall a GPU from M5 on"
            )

    def build(self, **spec: Any) -> Program:
        return cast(Program, mx.fast.metal_kernel(**spec))

    def attend(
        self, queries: mx.array, keys: Any, values: Any, cache: Any, scale: float, mask: Mask
    ) -> mx.array:
        if type(cache) is TailCache or (queries.shape[2] == 1 and type(keys) is mx.array):
            return super().attend(queries, keys, values, cache, scale, mask)
        block = stock_attention.prompt_block(queries, keys, mask, self.generation)
        if block < queries.shape[2]:
            return self.attend_in_parts(queries, keys, values, scale, mask, block)
        mask = stock_mask(mask, keys)
        if most := stock_attention.most_tokens(queries, keys, values, mask):
            return self.attend_in_parts(queries, keys, values, scale, mask, most)
        return stock_attention.by_products(queries, keys, values, scale, mask)

    def gated_delta(self, state: mx.array, *call: Any) -> tuple[mx.array, mx.array]:
        """On an M5, MLX's own kernel reads a prompt in chunks, on the matrix units."""
        past, _, queries, writes, commit, *_ = call
        layout = queries.shape[2], *state.shape[1:]
        is_prompt = commit and not past and queries.shape[1] >= _CHUNKED_FROM
        if is_prompt and self.generation >= 17 and layout in _CHUNKED and queries.itemsize == 2:
            out, state = mx.fast.gated_delta_update(queries, *writes, state)  # type: ignore[call-arg]
            return out, state
        return super().gated_delta(state, *call)
