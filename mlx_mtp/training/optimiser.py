"""Muon for the head's matrices and Adam for the rest. Muon needs far fewer tokens than Adam."""

import mlx.core as mx
import mlx.optimizers as optim

from ..checkpoints import COPY_ROWS
from ..kernels import Kernels

MATRIX_RATE, OTHER_RATE = 0.006, 0.002
WARM_UP, LAST_RATE = 0.02, 0.02  # shares of the run, and of the full rate


class Muon(optim.Muon):
    """MLX's, with its matrix products on the backend."""

    def __init__(self, kernels: Kernels) -> None:
        super().__init__(MATRIX_RATE, momentum=0.9, weight_decay=0)
        self._times = kernels.product

    def _zeropower_via_newtonschulz5(self, X: mx.array, steps: int) -> mx.array:
        tall, times = X.shape[0] > X.shape[1], self._times
        x = X / (mx.linalg.norm(X) + 1e-7)
        for _ in range(steps):
            gram = times(x, x, tall, not tall)
            factor = -4.7750 * gram + 2.0315 * times(gram, gram)
            x = 3.4445 * x + (times(x, factor) if tall else times(factor, x))
        return x


class Optimiser(optim.MultiOptimizer):
    def __init__(self, kernels: Kernels) -> None:
        self._muon, self._adam = Muon(kernels), optim.Adam(OTHER_RATE, [0.9, 0.99])
        super().__init__([self._muon, self._adam], [_is_matrix])

    def schedule(self, done: float) -> None:
        """Set the rates for when the share `done` of the run is over: up briefly, then down."""
        share = max(LAST_RATE, min(done / WARM_UP, 1 - done))
        self._muon.learning_rate, self._adam.learning_rate = MATRIX_RATE * share, OTHER_RATE * share


def _is_matrix(name: str, weight: mx.array) -> bool:
    """The copy rows start at zero and have far to go, for which Muon's steps are too short."""
    return weight.ndim == 2 and name != COPY_ROWS
