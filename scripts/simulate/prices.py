"""The work of one launch: its bytes and its cycles, in the kernel that MLX 0.32.5 picks for it.

A cycle is one instruction of one lane. The counts below are read off published timings of single
kernels, most of which `calibration.py` lists. Our own kernels have not been timed. Each gets the
cycles of the published kernel that has its design, or else those that the emulator counts.
"""

import functools
import math
from collections.abc import Callable
from typing import NamedTuple

from .chips import Chip

# Cycles for each weight
VECTOR = 3.2  # and for each row, in a kernel for very few rows
UNPACK, MATRIX = 4.2, 10.0  # in a kernel on SIMD-group matrices; the second is for each 8 rows
# Ours unpacks in this share of MLX's cycles, by a threadgroup's outputs and the group size. They
# are counted by `emulator.instructions`. Its quicker products of halves get no credit.
OUR_UNPACK = {(32, 64): 0.74, (64, 64): 0.61, (32, 32): 1.07, (64, 32): 0.85}
TILED = 1.33  # and for each row of a whole tile
EMULATED_BFLOAT = 1.34  # the factor on that before M3 (raullenchai/Rapid-MLX#3154)
# An M5's kernel for up to 8 and 16 rows, against the time to read the weights (ashhart/TensorFold)
TENSOR_FEW_ROWS = 1.17, 1.27
# Cycles for each query, key and element of a head
VECTOR_ATTENTION, PACKED_ATTENTION = 11.0, 3.7
OUR_VECTOR_ATTENTION = 8.0, 10.0  # plain and quantised: the emulator's counts, plus a seventh
# For each token and element of the state (raullenchai/Rapid-MLX#2144, with ml-explore/mlx-lm#1559).
# MLX's chunked kernel is assumed to need as many, but on an M5's matrix units.
DELTA_RULE = 17.0
BUSY_CORE = 2.8  # the threadgroups of a tiled kernel that a core needs to hide their latency
ELEMENTWISE = 4.0

_HEAD_SIZES = (64, 72, 80, 96, 128, 192, 256)  # of MLX's fused attention


class Array(NamedTuple):
    itemsize: int
    nbytes: int
    shape: tuple[int, ...]

    @property
    def size(self) -> int:
        return math.prod(self.shape)


class Launch(NamedTuple):
    name: str
    details: dict[str, str]  # a custom kernel's template, or the options of attention
    inputs: list[Array]
    outputs: list[Array]

    @property
    def nbytes(self) -> int:
        return sum(array.nbytes for array in self.inputs + self.outputs)


class Work(NamedTuple):
    launches: int
    moved: float  # bytes
    cycles: float


@functools.lru_cache(1 << 16)
def parse(text: str) -> Launch:
    """What `graph.cpp` writes."""
    label, *sides = text.split("|")
    name, *details = label.split()
    numbers = ([[*map(int, array.split(","))] for array in side.split()] for side in sides)
    arrays = (
        [Array(item, moved, tuple(shape)) for item, moved, *shape in side] for side in numbers
    )
    return Launch(name, dict(detail.partition("=")[::2] for detail in details), *arrays)


def work(chip: Chip, launch: Launch) -> Work:
    if not launch.outputs:  # on a few token ids
        return Work(1, 0, 0)
    return _PRICES.get(launch.name, _elementwise)(chip, launch)


def _elementwise(chip: Chip, launch: Launch) -> Work:
    size = max(array.nbytes / array.itemsize for array in launch.inputs + launch.outputs)
    copies = len(launch.inputs) if launch.name == "Concatenate" else 1
    return Work(copies, launch.nbytes, ELEMENTWISE * size)


def _gather(chip: Chip, launch: Launch) -> Work:
    return Work(1, 2 * launch.outputs[0].nbytes, 0)


def _sort(chip: Chip, launch: Launch) -> Work:
    """Blocks of 2,048 are sorted and then merged in pairs. A partition is a sort too."""
    merges = max(0, math.ceil(math.log2(launch.inputs[0].shape[-1] / 2048)))
    return Work(1 + 2 * merges + bool(merges), (1 + merges) * 2 * launch.nbytes, 0)


def _padded(rows: float, tile: int) -> int:
    return math.ceil(rows / tile) * tile


def _tiled(chip: Chip, rows: float, tile: int = 32) -> float:
    if chip.has_tensor_units:
        return _padded(rows, max(tile, 64)) * TILED / chip.fitted.tensor
    return _padded(rows, tile) * TILED * (EMULATED_BFLOAT if chip.generation < 15 else 1)


def _idle(chip: Chip, count: int, rows: int, columns: int = 64) -> float:
    """What a stack of tiled products loses by having too few tiles. MLX splits a lone one."""
    tiles = count * math.ceil(rows / 64) * math.ceil(columns / 64)
    return max(1, BUSY_CORE * chip.cores / tiles) if count > 1 else 1


def _sizes(launch: Launch) -> tuple[int, int, int]:
    """A product's count of matrices, the rows that meet each, and the weights in each."""
    (x, matrix, *_), [y] = launch.inputs, launch.outputs
    rows = y.size // y.shape[-1] if len(matrix.shape) == 2 else y.shape[-2]
    return y.size // y.shape[-1] // rows, rows, x.shape[-1] * y.shape[-1]


def _matmul(chip: Chip, launch: Launch) -> Work:
    count, rows, weights = _sizes(launch)
    tiled = _tiled(chip, rows, 64) * _idle(chip, count, rows, launch.outputs[0].shape[-1])
    return Work(1, launch.nbytes, count * weights * (1 if rows == 1 else tiled))


def _quantized_matmul(chip: Chip, launch: Launch) -> Work:
    count, rows, weights = _sizes(launch)
    matrix = launch.inputs[1]
    bits = 32 * math.prod(matrix.shape[-2:]) // weights
    # Heads that share keys each read them.
    moved, weights = (
        launch.nbytes * count * math.prod(matrix.shape[-2:]) / matrix.size,
        count * weights,
    )
    old, ultra = chip.generation < 15, "Ultra" in chip.name
    fewest = (4 if bits == 4 else 6) if chip.has_tensor_units else 3 if old and not ultra else 4
    outputs, inputs = launch.outputs[0].shape[-1], launch.inputs[0].shape[-1]
    fits = inputs % 128 == outputs % (32 if chip.has_tensor_units else 16) == 0
    large = min(inputs, outputs) >= 512 and weights >= (1 if old else 2) << 20
    if chip.mlx >= (0, 32, 5) and fewest <= rows <= 16 and count == 1 and fits and large:
        if chip.has_tensor_units:
            return Work(1, moved * TENSOR_FEW_ROWS[rows > 8], 0)
        return Work(1, moved, weights * (UNPACK + MATRIX * math.ceil(rows / 8)))
    if rows >= (13 if not old else 12 if ultra else 6):
        return Work(1, moved, weights * _tiled(chip, rows) * _idle(chip, count, rows, outputs))
    rereads = old or chip.mlx < (0, 32)
    return Work(1, moved * rows**rereads, weights * rows * VECTOR)


def _experts(chip: Chip, pairs: int, stack: list[Array], weights: int) -> Work:
    """For so many pairs of a token and an expert. `weights` are those of one expert."""
    experts, nbytes = stack[0].shape[0], sum(array.nbytes for array in stack)
    if pairs < 4 * experts:
        return Work(1, pairs * nbytes / experts, pairs * weights * VECTOR)
    # A tile of 16 sorted pairs is computed once for each expert in it.
    return Work(1, nbytes, weights * _tiled(chip, pairs + 16 * experts))


def _gather_qmm(chip: Chip, launch: Launch) -> Work:
    (x, *stack), [y] = launch.inputs[:4], launch.outputs
    return _experts(chip, y.size // y.shape[-1], stack, x.shape[-1] * y.shape[-1])


def _attention(chip: Chip, launch: Launch) -> Work:
    (_, heads, tokens, size), (_, kv_heads, length, _) = (a.shape for a in launch.inputs[:2])
    queries, masked = heads // kv_heads * tokens, len(launch.inputs) > 3
    products, passes = heads * length * size, 1 + (length >= 1024)
    wide = (size, tokens, queries) == (512, 1, 8) and length >= 1024 and not masked  # Gemma 4's
    if tokens <= 8 and (size in _HEAD_SIZES or wide):
        packs = chip.mlx >= (0, 32, 5) and not masked and length >= 128
        if packs and 32 < queries <= 128:
            return Work(2, launch.nbytes, products * tokens * PACKED_ATTENTION)
        if queries <= 32:
            return Work(passes, launch.nbytes, products * tokens * VECTOR_ATTENTION)
    cycles = 2 * products * (_tiled(chip, tokens, 64) if tokens > 1 else 1)
    if tokens > 8 and (size <= 128 or (size == 256 and chip.has_tensor_units and tokens >= 1024)):
        seen = 1 - tokens / length / 2 * (not masked)
        return Work(1, launch.nbytes, cycles * seen * _idle(chip, heads, tokens))
    # Unfused: each head reads the cache, and the scores are written, masked, normalised and read.
    cache, scores = 2 * products * launch.inputs[1].itemsize, 2 * heads * tokens * length
    return Work(5 + 3 * (tokens > 1), cache + 6 * scores, cycles)


def _mlx_lm_delta_rule(chip: Chip, launch: Launch) -> Work:
    out, state = launch.outputs
    return Work(1, launch.nbytes, out.shape[1] * state.size * DELTA_RULE)


def _chunked_delta_rule(chip: Chip, launch: Launch) -> Work:
    launches, moved, cycles = _mlx_lm_delta_rule(chip, launch)
    return Work(launches, moved, cycles / chip.fitted.tensor)


# Our kernels


def _our_product(chip: Chip, launch: Launch) -> Work:
    x, matrix = launch.inputs[:2]
    tokens, width, bits, group = (
        int(launch.details[n]) for n in ("TOKENS", "WIDTH", "BITS", "GROUP")
    )
    each = tokens * VECTOR
    if tokens > 4:
        each = UNPACK * (OUR_UNPACK[width, min(group, 64)] if bits else 1) + MATRIX * tokens / 8
    return Work(1, launch.nbytes, x.shape[-1] * matrix.shape[0] * each)


def _our_experts(chip: Chip, launch: Launch) -> Work:
    (x, indices), stack = launch.inputs[:2], [a for a in launch.inputs[2:] if a.shape[0] > 1]
    weights = x.shape[-1] * launch.outputs[0].shape[-1] * (len(stack) // 3)
    return _experts(chip, indices.size, stack, weights)


def _our_attention(chip: Chip, launch: Launch) -> Work:
    (_, heads, tokens, size), (_, kv_heads, length, _) = (a.shape for a in launch.inputs[:2])
    queries, at_once = heads // kv_heads * tokens, 8 * int(launch.details["TILES"])
    reads = math.ceil(queries / at_once)
    each = _padded(queries, 8) * PACKED_ATTENTION + 2 * reads * UNPACK * (
        launch.details["BITS"] != "0"
    )
    return Work(1, launch.nbytes * reads, kv_heads * length * size * each)


def _our_vector_attention(chip: Chip, launch: Launch) -> Work:
    (_, heads, tokens, size), (_, kv_heads, length, _) = (a.shape for a in launch.inputs[:2])
    queries = _padded(heads // kv_heads * tokens, int(launch.details["QUERIES"]))
    each = OUR_VECTOR_ATTENTION[launch.details["BITS"] != "0"]
    return Work(1, launch.nbytes, kv_heads * length * size * queries * each)


def _our_delta_rule(chip: Chip, launch: Launch) -> Work:
    """Half of the last pass is applied first. A head runs on one core."""
    out, state = launch.outputs[:2]
    requests, heads, *size = state.shape
    steps = 3 * (out.shape[1] // requests) // 2
    cycles = _padded(requests * heads, chip.cores) * math.prod(size) * steps * DELTA_RULE
    return Work(1, launch.nbytes, cycles)


_PRICES: dict[str, Callable[[Chip, Launch], Work]] = {
    "Matmul": _matmul,
    "QuantizedMatmul": _quantized_matmul,
    "GatherQMM": _gather_qmm,
    "Attention": _attention,
    "gated_delta_step_packed_btree": _mlx_lm_delta_rule,
    "GatedDeltaUpdate": _chunked_delta_rule,
    **dict.fromkeys(("Gather", "GatherAxis"), _gather),
    **dict.fromkeys(("Sort", "ArgSort", "Partition", "ArgPartition"), _sort),
    "matmul": _our_product,
    **dict.fromkeys(("experts_swiglu", "experts_down"), _our_experts),
    "gated_delta_layer": _our_delta_rule,
    "attend": _our_attention,
    "attend_vectors": _our_vector_attention,
}
