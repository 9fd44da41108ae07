"""Sampling without a sort. A launch is `(columns per chunk,)`."""

import math
from collections.abc import Sequence

import mlx.core as mx

from .. import examples
from ..backend import Launch, Op
from ..cases import Case, token_bucket
from ..gpu import GpuKernels
from ..gpu.linear import FLOATS
from ..operands import SamplingParams
from ..reference import Kernels
from ..sampling import key_words, log_probabilities

_SIMDS = 8


def _case(
    logits: mx.array, params: SamplingParams, keys: object, ids: mx.array | None = None
) -> Case:
    tokens, size = logits.shape
    # Greedy sampling is one launch in stock MLX. The kernels count tokens in floats.
    taken = params.temp > 0 and size < 2**24 and (ids is None or ids.shape == (size,))
    return Case("sample", (logits.dtype, size, ids is not None, taken), token_bucket(tokens))


def _launches(backend: GpuKernels, case: Case) -> tuple[Launch, ...]:
    dtype, _, _, taken = case.shape
    return ((256,),) if taken and dtype in FLOATS else ()


def _run(
    backend: GpuKernels,
    case: Case,
    launch: Launch,
    logits: mx.array,
    params: SamplingParams,
    keys: Sequence[int],
    ids: mx.array | None = None,
) -> tuple[mx.array, mx.array]:
    summarise, select = map(backend.program, ("sample_chunks", "sample"))
    (tokens, size), (chunk,), words = logits.shape, launch, key_words(keys)
    chunks = -(-size // chunk)
    # Without ids, the keys stand in for them and are never read.
    shared = [
        logits,
        words if ids is None else ids,
        words,
        float(params.temp),
        int(ids is not None),
    ]
    summary = summarise(
        inputs=shared,
        template=[("T", logits.dtype), ("CHUNK", chunk)],
        grid=(32 * chunks, tokens, 1),
        threadgroup=(32 * _SIMDS, 1, 1),
        output_shapes=[(tokens, chunks)] * 3,
        output_dtypes=[mx.float32, mx.float32, mx.uint32],
    )
    # A filter that is off gets a value that every token passes.
    filters = [
        int(params.filters),
        min(params.top_k or size, size),
        float(params.top_p) if 0 < params.top_p < 1 else 2.0,
        math.log(params.min_p) if params.min_p > 0 else -math.inf,
        min(params.min_tokens_to_keep, size),
    ]
    [sampled] = select(
        inputs=[*shared, *summary, *filters],
        template=[("T", logits.dtype), ("CHUNK", chunk), ("SIMDS", _SIMDS)],
        grid=(32 * _SIMDS, tokens, 1),
        threadgroup=(32 * _SIMDS, 1, 1),
        output_shapes=[(tokens,)],
        output_dtypes=[mx.uint32],
    )
    return sampled, log_probabilities(logits)  # which stay lazy, so a draft never computes them


SAMPLE = Op(Kernels.sample, examples.sample, _case, _launches, _run, agrees=examples.samples_agree)
