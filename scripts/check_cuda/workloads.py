"""Random operands for each kernel, and the answer that PyTorch gives for them in float32."""

from collections.abc import Callable
from typing import NamedTuple

import torch
from torch import Tensor

from . import card
from .card import Step, grids

GROUP = 64
TOLERANCE = (
    1e-2  # of the largest value: bfloat16 rounds by 0.4%, and a misplaced weight by far more
)
Launch = tuple[int, ...]


class Trial(NamedTuple):
    """One launch setting on one set of operands."""

    run: Step
    outputs: list[Tensor]
    is_right: Callable[[], bool]

    def passes(self) -> bool:
        for output in self.outputs:
            output.view(torch.uint8).fill_(255)  # NaN, so that an unwritten element shows
        self.run()
        return self.is_right()


def normal(*shape: int, scale: float = 1.0, dtype: torch.dtype = torch.bfloat16) -> Tensor:
    return (torch.randn(shape, device=card.DEVICE) * scale).to(dtype)


def _empty(*shape: int, dtype: torch.dtype = torch.bfloat16) -> Tensor:
    return torch.empty(shape, dtype=dtype, device=card.DEVICE)


def _close(ours: Tensor, expected: Tensor) -> bool:
    return bool((ours.float() - expected).abs().max() <= TOLERANCE * expected.abs().max())


class Matrix:
    """In MLX's affine format: the low bits of a word come first."""

    def __init__(self, outputs: int, inputs: int, bits: int) -> None:
        self.outputs, self.inputs, self.format = outputs, inputs, (torch.bfloat16, bits, GROUP)
        shape = outputs, inputs * bits // 8
        self._bytes = torch.randint(256, shape, dtype=torch.uint8, device=card.DEVICE)
        scales = normal(outputs, inputs // GROUP, scale=inputs**-0.5 / 2**bits)
        biases = -(2 ** (bits - 1)) * scales + normal(*scales.shape, scale=0.1 * inputs**-0.5)
        self.buffers = [self._bytes.view(torch.uint32), scales, biases]
        self.size = sum(buffer.nbytes for buffer in self.buffers)

    def times(self, x: Tensor) -> Tensor:
        """In slices, since a vocabulary's matrix takes gigabytes in float32."""
        parts = (self._weights(slice(at, at + 8192)) for at in range(0, self.outputs, 8192))
        return torch.cat([x.float() @ part.T for part in parts], dim=-1)

    def _weights(self, rows: slice) -> Tensor:
        levels = self._bytes[rows]
        if self.format[1] == 4:
            levels = torch.stack([levels & 15, levels >> 4], dim=-1)
        scales, biases = (buffer[rows, :, None].float() for buffer in self.buffers[1:])
        return (levels.reshape(len(scales), -1, GROUP) * scales + biases).flatten(1)


def linear(matrices: list[Matrix], x: Tensor, launch: Launch) -> Trial:
    """`matmul` for one matrix, `swiglu` for two."""
    first, y = matrices[0], _empty(len(x), matrices[0].outputs)
    settings = grids.cuda_linear(first.format, first.outputs, len(x), launch)
    buffers = [buffer for matrix in matrices for buffer in matrix.buffers]
    run = card.bind("swiglu" if matrices[1:] else "matmul", [x, *buffers], [y], settings)

    def is_right() -> bool:
        gate, *up = (matrix.times(x) for matrix in matrices)
        return _close(y, torch.nn.functional.silu(gate) * up[0] if up else gate)

    return Trial(run, [y], is_right)


def gated_delta(heads: tuple[int, int, int], tokens: int, launch: Launch, tree: bool) -> Trial:
    """A pass after one that accepted half of its tokens. `heads` is key heads, heads and size.

    In a tree, every third token goes back to an earlier one.
    """
    key_heads, value_heads, size = heads
    state = normal(1, value_heads, size, size, dtype=torch.float32)
    queries, keys, past_keys = normal(3, 1, tokens, key_heads, size, scale=size**-0.5)
    values, past_values = normal(2, 1, tokens, value_heads + 1, size)[..., 1:, :]  # strided
    decay, past_decay = normal(2, 1, tokens, value_heads, dtype=torch.float32).sigmoid()
    beta, past_beta = normal(2, 1, tokens, value_heads).sigmoid()
    now, past = (values, decay, beta), (past_values, past_decay, past_beta)
    accepted, commit = torch.tensor([tokens // 2, 0], dtype=torch.int32, device=card.DEVICE)
    parents = [t // 3 - 1 if tree and t % 3 == 0 else t - 1 for t in range(tokens)]
    bits = {-1: 0}
    for token, parent in enumerate(parents):
        bits[token] = bits[parent] | 1 << token
    paths = torch.tensor([*bits.values()][1:], dtype=torch.uint32, device=card.DEVICE)
    inputs = [state, queries, keys, past_keys, *now, *past, paths, accepted, commit]
    out, saved = _empty(*values.shape), torch.empty_like(state)
    settings = grids.delta(torch.bfloat16, tuple(state.shape), launch, tree)

    def per_head(x: Tensor, token: int) -> Tensor:
        return x[0, token].float().repeat_interleave(value_heads // key_heads, 0)[..., None]

    def step(held: Tensor, token: int, keys: Tensor, *written: Tensor) -> Tensor:
        value, decay, beta = (x[0, token].float().reshape(value_heads, -1, 1) for x in written)
        held, key = held * decay, per_head(keys, token)
        return held + beta * (value - held @ key) * key.mT

    def is_right() -> bool:
        held, expected = state[0], []
        for token in range(tokens // 2):
            held = step(held, token, past_keys, *past)
        states = {-1: held}
        for token, parent in enumerate(parents):
            states[token] = step(states[parent], token, keys, *now)
            expected.append((states[token] @ per_head(queries, token))[..., 0])
        return _close(saved[0], held) and _close(out[0], torch.stack(expected))

    return Trial(card.bind("gated_delta", inputs, [out, saved], settings), [out, saved], is_right)
