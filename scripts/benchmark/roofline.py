"""The processor's own limits, and the share of them that a pass on the CPU kernels reaches."""

import ctypes
import math
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import click
import mlx.core as mx
import mlx.nn as nn
import numpy as np

import mlx_mtp
from mlx_mtp.kernels.cpu import CpuKernels
from mlx_mtp.kernels.cpu.build import load_kernels
from mlx_mtp.loading.passes import Passes
from mlx_mtp.models import Target
from mlx_mtp.models.layers import weight_of

TOKEN_COUNTS = (1, 4, 8, 64)
MULTIPLY_STEPS = 4_000_000  # some tens of milliseconds


def roofline(folders: dict[str, Path], rounds: int) -> None:
    """A pass cannot beat the slower of reading its matrices and multiplying by them.

    Other programs only ever add time, so every figure is the best of its repeats.
    """
    for name, folder in folders.items():
        target = Target(mlx_mtp.load(folder)[0])
        if not isinstance(target.kernels, CpuKernels):
            raise click.ClickException("roofline measures the CPU kernels, which are not in use")
        size, weights, loop = _matrices(target)
        # As much memory as the model has, so that the processor's cache helps both alike.
        shares = np.array_split(np.ones(size, np.uint8), target.kernels.threads)
        passes, reads, products = Passes(target), 0.0, 0.0
        best = dict.fromkeys(TOKEN_COUNTS, math.inf)
        for _ in range(5 * rounds):  # in turn, so that the limits and the passes meet the same load
            reads = max(reads, _rate("read_bytes", shares, len(shares[-1])))
            products = max(products, _rate(loop, shares, MULTIPLY_STEPS))
            best = {tokens: min(ours, passes.time(tokens).seconds) for tokens, ours in best.items()}
        limits = f"{reads / 1e9:.1f} GB/s read; {products / 1e9:.0f} billion multiply-adds a second"
        print(f"| {name}, the limits of {len(shares)} threads | | {limits} | |", flush=True)
        for tokens, ours in best.items():
            least, by = max((size / reads, "memory"), (tokens * weights / products, "arithmetic"))
            sides = f"{1000 * ours:.1f} ms against {1000 * least:.1f}, bound by {by}"
            measure = f"{name}, share of the limit in a pass over {tokens}"
            print(f"| {measure} | {least / ours:.0%} | {sides} | |", flush=True)


def _matrices(target: Target) -> tuple[int, int, str]:
    """The bytes and the weights that a dense model multiplies by, and the loop that does so."""
    layers = [*nn.Sequential(*target.model.layers).modules(), target.output_layer]
    found = [weight for layer in layers if (weight := weight_of(layer))]
    size = sum(part.nbytes for weight in found for part in weight if isinstance(part, mx.array))
    count = sum(w.matrix.size * (32 if w.bits else 1) // (w.bits or 1) for w in found)
    dense = "multiply_bfloat16" if found[0].matrix.dtype == mx.bfloat16 else "multiply_floats"
    return size, count, "multiply_bytes" if found[0].bits else dense


def _rate(loop: str, shares: list[np.ndarray], count: int) -> float:
    """What a thread for each share of memory gets done in a second, all running at once."""
    library, _ = load_kernels(sources=(Path(__file__).with_suffix(".cpp"),))
    function = ctypes.CFUNCTYPE(ctypes.c_int64, ctypes.c_void_p, ctypes.c_int64)((loop, library))
    with ThreadPoolExecutor(len(shares)) as pool:
        began = time.perf_counter()
        done = sum(pool.map(lambda share: function(share.ctypes.data, count), shares))
        return done / (time.perf_counter() - began)
