"""Launches the gated-delta kernel. A launch is `(lanes per row of the state, SIMD-groups)`."""

import mlx.core as mx

from ..backend import Case, Launch, row_band
from ..operands import DeltaRows
from .sources import FLOATS, Kernel


def case(state: mx.array, queries: mx.array, rows: DeltaRows) -> Case:
    batch, count, key_heads, key_size = queries.shape
    heads, size = rows.values.shape[2:]
    taken = (
        batch == 1
        and state.dtype == mx.float32
        and state.shape == (1, heads, size, key_size)
        and rows.keys.dtype == queries.dtype
        and rows.decay.ndim == 3
        and heads % key_heads == 0
    )
    shape = queries.dtype, key_heads, heads, key_size, size, taken
    return Case("gated_delta", shape, row_band(count))


def launches(case: Case) -> tuple[Launch, ...]:
    dtype, _, _, key_size, _, taken = case.shape
    if not (taken and dtype in FLOATS and case.rows <= 16):
        return ()
    # A lane holds whole octets: more of them save shuffles, and over four cost too many registers.
    fitting = [n for n in (8, 4, 16, 2, 1) if key_size % (8 * n) == 0 and key_size <= 32 * n]
    return tuple((lanes, simds) for lanes in fitting[:2] for simds in (4, 2))


def run(
    kernel: Kernel,
    launch: Launch,
    state: mx.array,
    past: DeltaRows | None,
    kept: int,
    queries: mx.array,
    rows: DeltaRows,
    commit: bool,
) -> tuple[mx.array, mx.array]:
    lanes, simds = launch
    _, heads, size, key_size = state.shape
    if past is None:
        past, kept = rows, 0
    # The kernel takes strides for the rest, which spares a copy of each slice.
    whole = map(mx.contiguous, (state, queries, rows.keys, past.keys))
    out, saved = kernel(
        inputs=[*whole, *rows[1:], *past[1:], min(kept, past.keys.shape[1]), int(commit)],
        template=[("T", queries.dtype), ("KEY_SIZE", key_size), ("LANES", lanes)],
        grid=(-(-size * lanes // 32) * 32, heads, 1),
        threadgroup=(32 * simds, 1, 1),
        output_shapes=[rows.values.shape, state.shape],
        output_dtypes=[queries.dtype, mx.float32],
    )
    return out, saved
