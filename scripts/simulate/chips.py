"""The chips. Each has its published size, and a few constants that `calibration.py` fits."""

from typing import NamedTuple


class Fitted(NamedTuple):
    """The defaults are typical values, to which a chip with few published timings stays close."""

    memory: float = 0.87  # the share of the nominal bandwidth that a kernel gets
    arithmetic: float = 1.0  # its rate, against the cycle counts of `prices.py`
    launch: float = 3e-6  # the seconds that a GPU loses for each launch
    tensor: float = 3.0  # how many times faster the matrix units of an M5 multiply


class Chip(NamedTuple):
    name: str
    generation: int  # as MLX numbers Apple's GPUs
    cores: int
    gigahertz: float
    bandwidth: float  # GB/s
    host: float  # the speed of one CPU core, against an M1's. It is assumed, not fitted
    fitted: Fitted = Fitted()
    mlx: tuple[int, ...] = (0, 32, 5)  # older timings were made with other dispatch rules

    @property
    def has_tensor_units(self) -> bool:
        return self.generation >= 17

    def seconds(self, launches: int, moved: float, cycles: float) -> float:
        """A kernel is bound by its bytes or by its cycles, of which a core has 128 at a time."""
        memory, arithmetic, launch, _ = self.fitted
        reading = moved / (self.bandwidth * 1e9 * memory)
        computing = cycles / (self.cores * 128 * self.gigahertz * 1e9 * arithmetic)
        return launches * launch + max(reading, computing)


CHIPS = {
    chip.name: chip
    for chip in (
        Chip("M1 Max", 13, 32, 1.296, 400, 1.0),
        Chip("M1 Ultra", 13, 64, 1.296, 800, 1.0),
        Chip("M2 Max", 14, 38, 1.398, 400, 1.15),
        Chip("M3 Max", 15, 40, 1.38, 400, 1.3),
        Chip("M4 Pro", 16, 20, 1.578, 273, 1.6),
        Chip("M5 Pro", 17, 20, 1.62, 307, 1.8),
        Chip("M5 Max", 17, 40, 1.62, 614, 1.8),
    )
}
