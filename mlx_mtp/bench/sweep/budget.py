"""Decides which of a plan's runs are worth their time."""

import math
from collections import Counter, defaultdict
from collections.abc import Iterator
from time import monotonic

from ..results.groups import Group, paired
from ..results.row import BUSY, LLAMA_CPP, MLX_LM, PLAIN, Row
from .arms import Arm
from .plan import Cell

# A quick comparison's time for its runs. With its start and its report, that is under a minute
# for a small model, and three minutes for a 27B in 4 bits.
SECONDS, SECONDS_PER_GB = 32, 8
# How much slower a setting must be to have lost: in each of a few pairs, or over several.
FAR_BEHIND, BEHIND, SEVERAL_PAIRS = 1.5, 1.1, 3
HOPELESS = 3.0  # how much slower than mlx_mtp another engine must be to have lost


class Budget:
    """With `drops`, settings that have lost are left out, and with `timed`, runs that come late.

    Even so the essential arms run the first prompt once, or with `every_prompt` each of them.
    """

    def __init__(
        self, cells: list[Cell], drops: bool = False, timed: bool = False, every_prompt: bool = True
    ) -> None:
        self.rows, self.timed = list[Row](), timed
        self._cells, self._drops, self._every_prompt = cells, drops, every_prompt
        gigabytes = cells[0].row.weights_mb / 1000
        self._seconds = SECONDS + SECONDS_PER_GB * gigabytes if timed else math.inf
        self._deadline: float | None = None
        self._made = Counter[Arm]()
        self._prompts = len({cell.row.prompt for cell in cells})
        self._load_seconds = defaultdict[str, float](float)  # by engine, of its latest load
        self._lost, self._run_seconds = set[Arm](), dict[Arm, float]()

    def add(self, arm: Arm, row: Row, seconds: float) -> None:
        self.rows.append(row)
        self._run_seconds[arm] = seconds
        self._made[arm] += 1

    def choose(self, turn: list[Cell]) -> Iterator[Cell]:
        """Those cells of one prompt that are to be run. Load each arm before taking the next."""
        queued = 0.0  # the time that the cells chosen so far will take
        for cell in turn:
            began, known = monotonic(), self._run_seconds.get(cell.arm)
            # An arm's first run is taken to last as long as a load, and to follow one.
            seconds = 2 * self._load_seconds[cell.row.engine] if known is None else known
            in_time = began + queued + seconds < (self._deadline or math.inf)
            if self._required(cell) or (
                in_time and not self._waits(cell) and not self.has_lost(cell)
            ):
                yield cell
                if known is None and self._deadline:
                    self._load_seconds[cell.row.engine] = monotonic() - began
                queued += self._load_seconds[cell.row.engine] if known is None else known
                # The very first load may compile and check kernels, so the clock starts after it.
                self._deadline = self._deadline or monotonic() + self._seconds
            elif not in_time and cell.arm is self._cells[0].arm:
                self._deadline = began  # the others' runs would have nothing to be paired with

    def has_lost(self, cell: Cell) -> bool:
        """Our own settings never have, and nor has any before it ran each prompt that was named."""
        arm, early = cell.arm, self._every_prompt and self._made[cell.arm] < self._prompts
        # Other programs can stall one engine and not the next, so such runs decide nothing.
        rows = [row for row in self.rows if row.preset == arm.preset.name and BUSY not in row.notes]
        if self._drops and rows and not early and cell.row.engine in (LLAMA_CPP, MLX_LM):
            group = Group(rows)
            own = group.arm(cell.row.engine, cell.row.setting)
            best, ours = paired(group.best(cell.row.engine), own), paired(group.lead, own)
            margin = BEHIND if best and best.pairs >= SEVERAL_PAIRS else FAR_BEHIND
            # Plain decoding stays, since it has the fastest prefill.
            beaten = best and best.low > margin and not cell.row.setting.startswith(PLAIN)
            hopeless = self.timed and cell.row.engine == MLX_LM and ours and ours.low > HOPELESS
            if beaten or hopeless:
                self._lost.add(arm)
        return arm in self._lost

    def notes(self) -> list[str]:
        """What was left out."""
        labels = {cell.arm: cell.row.label for cell in self._cells}
        lost = [label for arm, label in labels.items() if arm in self._lost]
        untried = [label for arm, label in labels.items() if arm not in self._run_seconds]
        notes = [f"Stopped early, having clearly lost: {'; '.join(lost)}."] * bool(lost)
        notes += [f"Not tried, for lack of time: {'; '.join(untried)}."] * bool(untried)
        if left := len(self._cells) - len(self.rows):
            notes += [
                f"{left} of {len(self._cells)} runs were left out; --thorough makes them all."
            ]
        return notes

    def _waits(self, cell: Cell) -> bool:
        """More kinds of text come before more settings, since code alone flatters drafts."""
        texts_left = self._made[self._cells[0].arm] < self._prompts
        return self.timed and texts_left and not cell.arm.essential

    def _required(self, cell: Cell) -> bool:
        named = self._every_prompt or cell.row.prompt == self._cells[0].row.prompt
        return cell.arm.essential and cell.row.run == 1 and named
