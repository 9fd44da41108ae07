"""Runs cells in an interleaved order, with as many servers loaded as memory allows."""

import random
from collections.abc import Callable, Iterable, Iterator
from contextlib import suppress
from dataclasses import replace
from datetime import UTC, datetime
from time import monotonic

import psutil
from tqdm.auto import tqdm

from ...errors import MTPError
from ...loading.memory import usable_bytes
from ...progress import progress_file
from ..engines.server import Server
from ..results.groups import grouped
from ..results.markdown import impersonal
from ..results.row import MLX_LM, Row
from .arms import Arm
from .budget import Budget
from .measure import measure
from .plan import Cell

MEMORY_SHARE, MOST_PROCESSES = 0.75, 32
_BAR = "{n} of at most {total} runs, {elapsed} gone{postfix}"


def run_cells(
    cells: list[Cell], record: Callable[[Row], None], progress: bool, budget: Budget
) -> bool:
    """Returns whether Ctrl-C ended it."""
    bar = tqdm(
        total=len(cells), bar_format=_BAR, leave=False, disable=not progress, file=progress_file()
    )
    pool, draw = Pool(), random.Random(0)
    try:
        for turn in _turns(cells, pool, budget):
            due = []
            # All are loaded first, so that no load comes between the two runs of a pair.
            for cell in budget.choose(turn):
                bar.set_postfix_str(f"loading {cell.row.label}")
                due.append(cell)
                with suppress(MTPError):  # its run will record it
                    pool.server(cell)
            # mlx-lm goes last: on a CPU it takes so long that it would part the others.
            for cell in sorted(due, key=lambda cell: (cell.row.engine == MLX_LM, draw.random())):
                bar.set_postfix_str(f"{cell.row.label} on {cell.row.prompt}")
                began = monotonic()
                record(row := _measured(pool, cell))
                budget.add(cell.arm, row, monotonic() - began)
                bar.update()
    except KeyboardInterrupt:
        return True
    finally:
        bar.close()
        pool.keep_only(())
    return False


class Pool:
    def __init__(self) -> None:
        self._loaded = dict[Arm, Server]()
        self._broken = dict[Arm, MTPError]()

    def server(self, cell: Cell) -> Server:
        """Started and warmed up if need be. One that failed to start is not tried again."""
        if (arm := cell.arm) not in self._loaded and arm not in self._broken:
            try:
                self._loaded[arm] = Server(arm.server)
                self._loaded[arm].run(cell.warm_up)
            except MTPError as error:
                self._broken[arm] = error
                self.stop(arm)
        if arm in self._broken:
            raise self._broken[arm]
        return self._loaded[arm]

    def stop(self, arm: Arm) -> None:
        if server := self._loaded.pop(arm, None):
            server.child.close()

    def keep_only(self, arms: Iterable[Arm]) -> None:
        for arm in self._loaded.keys() - set(arms):
            self.stop(arm)


def memory_budget() -> float:
    return MEMORY_SHARE * min(psutil.virtual_memory().available, usable_bytes())


def _turns(cells: list[Cell], pool: Pool, budget: Budget) -> Iterator[list[Cell]]:
    """Run by run and shift by shift, the cells of each prompt. It stops the other servers."""
    memory = memory_budget()
    for run, own in sorted(grouped(cells, lambda cell: cell.row.run).items()):
        arms = {cell.arm: cell for cell in own}
        shifts = _shifts([arm for arm, cell in arms.items() if not budget.has_lost(cell)], memory)
        if run % 2 == 0 and not budget.timed:
            shifts.reverse()  # so that a machine that warms up slows no engine more than another
        for shift in shifts:
            pool.keep_only(() if own[0].row.option("restart") else shift)
            due = (cell for cell in own if cell.arm in shift)
            yield from grouped(due, lambda cell: cell.row.prompt).values()


def _shifts(arms: list[Arm], memory: float) -> list[list[Arm]]:
    """The sets of arms that are loaded together: all, else a preset's, else as many as fit."""

    def fit(some: list[Arm]) -> bool:
        return len(some) <= MOST_PROCESSES and sum(arm.memory for arm in some) <= memory

    if fit(arms):
        return [arms]
    packed = list[list[Arm]]()
    for arm in arms:
        if packed and packed[-1][0].preset is arm.preset and fit([*packed[-1], arm]):
            packed[-1].append(arm)
        else:
            packed.append([arm])
    return packed


def _measured(pool: Pool, cell: Cell) -> Row:
    time = datetime.now(UTC).strftime("UTC %Y-%m-%d %H:%M:%S.%f")
    if cell.job.context > (cell.arm.preset.context_size or cell.job.context):
        error = "the prompt and the reply do not fit the preset's ctx-size; raise it"
    else:
        try:
            return replace(measure(pool.server(cell), cell), time=time)
        except MTPError as failure:
            pool.stop(cell.arm)  # its next run gets a fresh process
            error = impersonal(str(failure))
    return replace(cell.row, time=time, error=error)
