"""The Metal backend: products of a few tokens, attention, and the fusions."""

import re
from typing import Any, cast

import mlx.core as mx

from ..gpu import GpuKernels
from ..gpu.linear import Program
from ..gpu.sources import METAL
from ..operands import Mask, stock_mask
from . import stock_attention
from .attention import ATTEND
from .delta_layer import GATED_DELTA_LAYER
from .fused_norms import ADD_NORM, NORM_ROPE
from .linear import MATMUL
from .moe import MOE
from .sample import SAMPLE


class MetalKernels(GpuKernels):
    name = "metal"
    sources = METAL
    ops = MATMUL, ATTEND, GATED_DELTA_LAYER, ADD_NORM, NORM_ROPE, *MOE, SAMPLE

    def __init__(self) -> None:
        super().__init__()
        found = re.match(r"applegpu_g(\d+)", str(mx.device_info().get("architecture")))
        self.generation = int(found[1]) if found else 0  # 13 is an M1, and 0 a virtual GPU
        if self.generation >= 17:
            # Another project saw stalls of minutes from such kernels, which no short check shows.
            self.withheld = (
                "attention and products of over 4 tokens use SIMD-group matrices, "
                "which may stall a GPU from M5 on"
            )

    def build(self, **spec: Any) -> Program:
        return cast(Program, mx.fast.metal_kernel(**spec))

    def attend(
        self, queries: mx.array, keys: Any, values: Any, cache: Any, scale: float, mask: Mask
    ) -> mx.array:
        parts = stock_attention.parts(queries, keys, values, stock_mask(mask, keys))
        return self.attend_in_parts(parts, cache, scale)
