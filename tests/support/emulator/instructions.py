"""Counts the instructions of our product and of MLX's. `python -m emulator.instructions`.

They are clang's, after its optimiser, and not those of Apple's compiler. The cycles of each kind
are those measured on an M1 by philipturner/metal-benchmarks.
"""

import ctypes
import re
from typing import NamedTuple

import mlx.core as mx

from mlx_mtp.kernels.gpu import grids, linear
from mlx_mtp.kernels.gpu.sources import METAL

from . import calls, preamble, toolchain
from .kernel import EmulatedKernel

SIMDS = 4
KINDS = {  # with their cycles. The others only name registers, or widen a half, which is free
    r"f?add|f?sub|fmul|fneg|and|x?or|[if]cmp|select|load|store|.*@llvm\.(fma|[us]m..)\b": 1,
    r"shl|[al]shr|mul|[us]div|[us]rem|[us]itofp|fpto[us]i|.*@llvm\.fsh.\b": 4,
}
MATRIX_CYCLES = 20  # of a lane, for a product of two 8x8 matrices
STOCK_HEADER = """
#define STEEL_PRAGMA_UNROLL UNROLL
namespace mlx { namespace steel {
template <typename T, int ROWS, int COLUMNS> struct BaseMMAFrag {
  typedef float2 frag_type;
  static short2 get_coord(uint lane) { return short2(2 * fragment_pair(lane), fragment_row(lane)); }
  static void mma(thread float2& sum, float2 a, float2 b, float2) { multiply_add<T>(sum, a, b); }
}; }}
"""


class Count(NamedTuple):
    """For each weight, in the loop over the inputs of a product of 8 tokens."""

    instructions: float  # besides matrix products
    cycles: float  # of those, and of any matrix products that multiply no weight


def _cost(line: str) -> tuple[int, int, int]:
    """The instructions, cycles and matrix products of a line of LLVM's."""
    operation = line.strip().split(" = ", 1)[-1]
    if "@emu_mma(" in operation:
        return 0, 0, 1
    lanes = int(vector[1]) if (vector := re.search(r"<(\d+) x ", operation)) else 1
    if re.match(r"lshr .*, 16$", operation):  # each half of a register has a name
        return 0, 0, 0
    if re.match(r"fpext (<\d+ x )?bfloat|shl .*, 16$", operation):  # a move into the upper half
        return lanes, lanes, 0
    for kind, cycles in KINDS.items():
        if re.match(rf"({kind})[ .]", operation):
            lanes = 1 if operation.startswith(("load", "store")) else lanes
            return lanes, lanes * cycles, 0
    return 0, 0, 0


def _with_counters(module: str) -> str:
    """Each basic block adds its costs to `counts` as it ends."""
    lines, block = [], [0, 0, 0]
    for line in module.splitlines():
        if re.match(r"  (br|ret|switch) ", line):
            for index, count in enumerate(block):
                place = f"getelementptr (i64, ptr @counts, i64 {index})"
                lines.append(f"%n{len(lines)} = atomicrmw add ptr {place}, i64 {count} monotonic")
            block = [0, 0, 0]
        elif line.startswith("  "):
            block = [*map(sum, zip(block, _cost(line), strict=True))]
        lines.append(line)
    return "\n".join([*lines, "@counts = global [3 x i64] zeroinitializer"])


class _Counting(EmulatedKernel):
    def build(self, unit: str, checked: bool) -> ctypes.CDLL:
        library = toolchain.build_rewritten(unit, _with_counters)
        self.counts = (ctypes.c_int64 * 3).in_dll(library, "counts")
        return library


def _stock() -> _Counting:
    """MLX's `affine_qmv_mma`, from its installed header, with the arguments of our kernel."""
    header = (preamble.MLX_INCLUDE / preamble.MLX_KERNELS / "quantized.h").read_text()
    body = re.search(r"void affine_qmv_mma\(.*?\]\]\) \{\n(.*?)\n\}\n", header, re.S)[1]
    body = body.replace("frag_t a(", "frag_t a = frag_t(").replace("frag_t(", "float2(")
    names = """
    constexpr int group_size = GROUP, bits = BITS, WK = SIMDS, BN = WIDTH, TM = TOKENS / 8;
    const int K = x_shape[2], N = matrix_shape[0], M = x_shape[1];
    const uint simd_gid = simdgroup_index_in_threadgroup, simd_lid = thread_index_in_simdgroup;
    const uint2 tid = uint2(threadgroup_position_in_grid.y, 0);
    const auto w = matrix;
    """
    spec = METAL.spec("matmul")
    header = spec["header"] + STOCK_HEADER
    source = names.replace("SIMDS", str(SIMDS)) + body
    return _Counting(checked=False, **spec | {"header": header, "source": source})


def counted(stock: bool, bits: int, group: int, width: int) -> Count:
    """The difference between two products, so that what is done once for each output drops out."""
    kernel = _stock() if stock else _Counting(checked=False, **METAL.spec("matmul"))
    settings = grids.linear((mx.bfloat16, bits, group), width, 8, width, SIMDS)

    def counts(inputs: int) -> list[int]:
        call = calls.linear("matmul", mx.bfloat16, bits, group, 8, width, inputs)
        x, weight = call.args
        calls.assert_close([linear.run(kernel, settings, x, weight)], call.expected())
        found, kernel.counts[:] = kernel.counts[:], [0, 0, 0]
        return found

    pairs = zip(counts(1024), counts(512), strict=True)
    instructions, cycles, products = ((more - fewer) / (512 * width) for more, fewer in pairs)
    return Count(instructions, cycles + MATRIX_CYCLES * (products - 1 / 2))


def main() -> None:
    print("| bits, group | MLX | ours, 32 outputs | ours, 64 outputs |\n|---|---|---|---|")
    for bits, group in (4, 64), (4, 32), (8, 64):
        counts = (
            counted(stock, bits, group, n) for stock, n in ((True, 32), (False, 32), (False, 64))
        )
        cells = (f"{count.instructions:.1f} ({count.cycles:.1f})" for count in counts)
        print(f"| {bits}, {group} |", " | ".join(cells), "|")


if __name__ == "__main__":
    main()
