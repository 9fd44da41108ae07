"""The clock of a simulated Mac, whose host builds and encodes graphs while its GPU runs them."""

from collections import Counter, deque
from collections.abc import Sequence

from .chips import Chip
from .prices import parse, work

# Assumed. Host times are an M1's.
BUILD_27B = 7e-3  # for mlx-lm to build a pass of that model, which sets the speed of Python
ENCODE = 2e-6  # of the host, for each launch
CUSTOM_LAUNCH = 4e-6  # more for a custom kernel, whose source MLX compares each time
WAIT = 2e-4  # from the GPU's finishing to the host's going on, and the GPU's starting again
COMPILE, COMPILED_BEFORE = 0.4, 0.005  # macOS keeps what it has compiled, between processes

# MLX commits a command buffer at so many launches or elements read, and lets so many be in flight.
BUFFER_LAUNCHES, BUFFER_ELEMENTS, BUFFERS_IN_FLIGHT = 50, 50 << 20, 10


class Mac:
    def __init__(self, chip: Chip, memory: float = 96e9, compiles: bool = True) -> None:
        self._compiles, self.compile_seconds = compiles, COMPILE
        self.chip, self.memory = chip, memory  # the bytes that its GPU may hold
        self.now = self.host_seconds = 0.0
        self.launches: Counter[str] = Counter()
        self.busy: Counter[str] = Counter()  # the GPU's seconds, by kernel
        self.compiled: set[str] = set()
        self._loaded: set[str] = set()  # of those, what this process has used
        self._buffers = deque([0.0], BUFFERS_IN_FLIGHT + 1)  # when the last ones end
        self._prices: dict[str, tuple[str, int, float, float, str]] = {}

    def restart(self) -> None:
        """Begin another process."""
        self._loaded.clear()

    def work_on_host(self, seconds: float) -> None:
        self.now += seconds / self.chip.host
        self.host_seconds += seconds / self.chip.host

    def submit(self, launches: Sequence[str]) -> float:
        """Encode one evaluation's launches. Returns the time at which the GPU will end them."""
        count = seconds = elements = 0.0
        for text in launches:
            name, own_count, own_seconds, own_elements, source = self._price(text)
            if source and source not in self._loaded:
                self.now += COMPILED_BEFORE if source in self.compiled else self.compile_seconds
                self.compiled.add(source)
                self._loaded.add(source)
            self.work_on_host(own_count * ENCODE + CUSTOM_LAUNCH * name.islower())
            self.launches[name] += own_count
            self.busy[name] += own_seconds
            count, seconds = count + own_count, seconds + own_seconds
            elements += own_elements
            if count > BUFFER_LAUNCHES or elements > BUFFER_ELEMENTS:
                self._commit(seconds)
                count = seconds = elements = 0.0
        self._commit(seconds)
        return self._buffers[-1]

    def wait(self, until: float | None = None) -> None:
        """By default, for all that has been submitted."""
        until = self._buffers[-1] if until is None else until
        if until > self.now:
            self.now = until + WAIT

    def _commit(self, seconds: float) -> None:
        if seconds:
            self._buffers.append(max(self.now, self._buffers[-1]) + seconds)
            if len(self._buffers) > BUFFERS_IN_FLIGHT:
                self.now = max(self.now, self._buffers[0])

    def _price(self, text: str) -> tuple[str, int, float, float, str]:
        if text not in self._prices:
            launch = parse(text)
            own = work(self.chip, launch)
            elements = sum(array.nbytes / array.itemsize for array in launch.inputs)
            # Custom kernels and fused elementwise ones are compiled at run time.
            built = launch.name.islower() or launch.name == "Compiled"
            source = text.partition("|")[0] if built and self._compiles else ""
            self._prices[text] = (
                launch.name,
                own.launches,
                self.chip.seconds(*own),
                elements,
                source,
            )
        return self._prices[text]
