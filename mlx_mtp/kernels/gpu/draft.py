"""Launches the kernels that sample a draft token. A launch is that of a linear kernel."""

import mlx.core as mx

from ..backend import Case, token_bucket
from ..operands import SamplingParams, Weight
from ..sampling import key_words
from . import grids, linear
from .linear import Kernel


def case(x: mx.array, weight: Weight, params: SamplingParams, ids: mx.array | None) -> Case:
    fitting_ids = ids is None or ids.shape == weight.matrix.shape[:1]
    taken = fitting_ids and weight.bias is None and not params.filters
    shape = *linear.shape(x, weight), ids is not None, params.temp > 0, taken
    return Case("draft_sample", shape, token_bucket(x.size // x.shape[-1]))


def takes(case: Case) -> bool:
    return case.shape[-1] and case.tokens == 1 and linear.takes(case.shape)


def run(
    kernels: tuple[Kernel, Kernel],
    product: grids.Settings,
    x: mx.array,
    weight: Weight,
    temp: float,
    key: int,
    ids: mx.array | None,
) -> mx.array:
    score, merge = kernels
    scoring, merging = grids.draft(product, ids is not None)
    words = key_words((key,))
    ids = words if ids is None else ids  # a stand-in that is never read
    candidates = score(
        inputs=[x, *linear.buffers(weight), ids, words, float(temp)],
        output_shapes=[product["grid"][1:2]] * 2,
        output_dtypes=[mx.float32, mx.uint32],
        **scoring,
    )
    inputs = [*candidates, ids]
    return merge(inputs=inputs, output_shapes=[(1,)], output_dtypes=[mx.uint32], **merging)[0]
