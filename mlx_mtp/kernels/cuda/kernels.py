"""The CUDA backend: the shared GPU operations, from one token up."""

from collections.abc import Sequence
from typing import Any, cast

import mlx.core as mx

from ..backend import Case, Launch
from ..gpu import GpuKernels, grids, query_split
from ..gpu.linear import Kernel
from ..gpu.sources import CUDA
from ..operands import Mask, stock_mask
from .compiled import CachedKernel, find_compiler

_LARGEST_CUDNN_HEAD = 128
_MOST_OUTPUTS = 65535 * 16  # CUDA's limit on blocks along y
_MOST_WEIGHTS = 2**32 * 8  # runs of 16 bytes are counted in 32 bits


class CudaKernels(GpuKernels):
    name = "cuda"
    sources = CUDA

    def __init__(self) -> None:
        self._compiler = find_compiler()
        super().__init__()
        if self._compiler:  # what it compiles is other code than MLX's, with a check of its own
            self.version += f"-{self._compiler.version}"

    def build(self, **spec: Any) -> Kernel:
        kernel = cast(Kernel, mx.fast.cuda_kernel(**spec))
        return CachedKernel(self._compiler, spec, kernel) if self._compiler else kernel

    def linear_launches(self, case: Case) -> Sequence[Launch]:
        outputs, inputs = case.shape[3:5]
        fits = outputs <= _MOST_OUTPUTS and outputs * inputs < _MOST_WEIGHTS
        taken = fits and 0 < case.tokens <= 16
        return grids.cuda_launches(case.op, outputs, inputs) if taken else ()

    def settings(self, case: Case, launch: Launch) -> grids.Settings:
        return grids.cuda_linear(case.shape[:3], case.shape[3], case.tokens, launch)

    def attend(
        self,
        queries: mx.array,
        keys: Any,
        values: Any,
        cache: Any,
        scale: float,
        mask: Mask,
    ) -> mx.array:
        """A token at a time where cuDNN would take more, as it plans anew for each context."""
        _, _, tokens, size = queries.shape
        planned = size <= _LARGEST_CUDNN_HEAD and queries.dtype != mx.float32
        if planned and isinstance(keys, mx.array) and 1 < tokens <= min(16, keys.shape[2]):
            parts = query_split.split(queries, keys, values, stock_mask(mask), 1)
            return self.attend_in_parts(parts, cache, scale)
        return super().attend(queries, keys, values, cache, scale, mask)
