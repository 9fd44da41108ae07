"""The CUDA backend: products from one token up, and the delta rule."""

from typing import Any, cast

import mlx.core as mx

from ..gpu import GpuKernels
from ..gpu.linear import Program
from ..gpu.sources import CUDA
from ..operands import Mask, stock_mask
from .compiled import CachedKernel, find_compiler
from .delta import GATED_DELTA
from .linear import MATMUL, SWIGLU

_LARGEST_CUDNN_HEAD = 128


class CudaKernels(GpuKernels):
    name = "cuda"
    sources = CUDA
    ops = MATMUL, SWIGLU, GATED_DELTA

    def __init__(self) -> None:
        self._compiler = find_compiler()
        super().__init__()
        if self._compiler:  # what it compiles is other code than MLX's, with a check of its own
            self.version += f"-{self._compiler.version}"

    def build(self, **spec: Any) -> Program:
        kernel = cast(Program, mx.fast.cuda_kernel(**spec))
        return CachedKernel(self._compiler, spec, kernel) if self._compiler else kernel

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
            return self.attend_in_parts(queries, keys, values, scale, stock_mask(mask, keys), 1)
        return super().attend(queries, keys, values, cache, scale, mask)
