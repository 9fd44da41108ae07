"""Launch settings, and the template arguments and grid that each stands for.

It imports neither MLX nor this package, so that scripts/check_cuda can load it by its path.
A warp is what Metal calls a SIMD-group, and a block what it calls a threadgroup.
"""

import functools
from typing import Any

Launch = tuple[int, ...]
Settings = dict[str, Any]  # the template, grid and threadgroup of a launch
Format = tuple[Any, int, int]  # the activations' type, bits (0 if plain) and group size

# With fewer outputs, a large CUDA GPU has so few blocks that each needs all the warps it can have.
_WIDE, _NARROW = 8192, 4096


def settings(template: dict[str, Any], warps: int, grid: tuple[int, ...]) -> Settings:
    return {
        "template": list(template.items()),
        "grid": (*grid, 1)[:3],
        "threadgroup": (32 * warps, 1, 1),
    }


@functools.cache
def linear(format: Format, outputs: int, tokens: int, width: int, warps: int) -> Settings:
    """A block of `warps` for each `width` outputs. `tokens` is the most that it has room for."""
    dtype, bits, group_size = format
    template = {"T": dtype, "BITS": bits, "GROUP": group_size, "TOKENS": tokens, "WIDTH": width}
    return settings(template, warps, (32 * warps, -(-outputs // width)))


def cuda_launches(op: str, outputs: int, inputs: int) -> tuple[Launch, ...]:
    """`(width, warps)` for a linear kernel. The warps are read at run time."""
    width = 16 if op == "swiglu" or outputs < _NARROW else 32
    # A warp takes up to 128 inputs in a step, and one without a step only takes up room.
    counts = [n for n in ((4, 8, 2) if outputs >= _WIDE else (8, 4, 2)) if 128 * n <= inputs] or [1]
    return *((width, warps) for warps in counts), *[(16, counts[0])] * (width > 16)


def cuda_linear(format: Format, outputs: int, tokens: int, launch: Launch) -> Settings:
    return linear(format, outputs, 8 if tokens <= 8 else 16, *launch)


def delta_launches(key_size: int) -> tuple[Launch, ...]:
    """`(lanes per row of the state, warps)`."""
    # A lane holds whole octets: more of them save shuffles, and over four cost too many registers.
    fitting = [n for n in (8, 4, 16, 2, 1) if key_size % (8 * n) == 0 and key_size <= 32 * n]
    return tuple((lanes, warps) for lanes in fitting[:2] for warps in (4, 2))


def delta(dtype: Any, state_shape: tuple[int, ...], launch: Launch, tree: bool = False) -> Settings:
    (_, heads, size, key_size), (lanes, warps) = state_shape, launch
    template = {"T": dtype, "KEY_SIZE": key_size, "LANES": lanes, "TREE": int(tree)}
    return settings(template, warps, (-(-size * lanes // 32) * 32, heads))
