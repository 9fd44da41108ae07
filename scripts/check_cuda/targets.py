"""The model whose shapes are used, and what its products must reach."""

from collections.abc import Sequence
from typing import NamedTuple


class Layer(NamedTuple):
    name: str
    op: str
    outputs: int
    inputs: int
    count: int  # in one pass of the model


class Model(NamedTuple):
    layers: Sequence[Layer]  # with projections merged, as `load` leaves them
    delta_heads: tuple[int, int, int]  # key heads, value heads, and their size


QWEN3_6_27B = Model(
    (
        Layer("gate and up", "swiglu", 17408, 5120, 64),
        Layer("down", "matmul", 5120, 17408, 64),
        Layer("delta inputs", "matmul", 16480, 5120, 48),
        Layer("attention inputs", "matmul", 14336, 5120, 16),
        Layer("mixer out", "matmul", 5120, 6144, 64),
        Layer("vocabulary", "matmul", 248320, 5120, 1),
    ),
    (16, 48, 128),
)


class Cost(NamedTuple):
    """Of one product, or of all those in a pass."""

    size: float  # bytes of weights, scales and biases
    one_token: float  # seconds
    four_tokens: float
    cublas: float  # four tokens, on the same weights in bfloat16

    def ratios(self, bandwidth: float) -> tuple[float, float, float]:
        read = self.size / self.four_tokens
        return self.four_tokens / self.one_token, read / bandwidth, self.cublas / self.four_tokens


def whole_pass(costs: dict[Layer, Cost]) -> Cost:
    weighted = ([layer.count * value for value in cost] for layer, cost in costs.items())
    return Cost(*map(sum, zip(*weighted, strict=True)))


def verdicts(cost: Cost, bandwidth: float) -> dict[str, bool]:
    """Each target's line, and whether it is met."""
    tokens, share, gain = cost.ratios(bandwidth)
    return {
        f"4 tokens take {tokens:.2f}x the time of one (at most 1.15x)": tokens <= 1.15,
        f"4 tokens read at {share:.1%} of the copy bandwidth (at least 70%)": share >= 0.7,
        f"4 tokens are {gain:.2f}x as fast as cuBLAS in bfloat16 (at least 2x)": gain >= 2,
    }
