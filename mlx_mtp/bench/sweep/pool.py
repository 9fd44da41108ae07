"""Keeps as many engines loaded as memory allows, since close runs make the truest ratios."""

from collections.abc import Iterable

import psutil

from ...errors import MTPError
from ...loading.memory import usable_bytes
from ..engines.base import Engine, Job
from .arms import Arm

MEMORY_SHARE, MOST_PROCESSES = 0.75, 32


def memory_budget() -> float:
    return MEMORY_SHARE * min(psutil.virtual_memory().available, usable_bytes())


def shifts(arms: list[Arm], budget: float) -> list[list[Arm]]:
    """The sets of arms that are loaded together: all, else a preset's, else as many as fit."""

    def fit(some: list[Arm]) -> bool:
        return len(some) <= MOST_PROCESSES and sum(arm.memory for arm in some) <= budget

    if fit(arms):
        return [arms]
    packed = list[list[Arm]]()
    for arm in arms:
        if packed and packed[-1][0].preset is arm.preset and fit([*packed[-1], arm]):
            packed[-1].append(arm)
        else:
            packed.append([arm])
    return packed


class Pool:
    def __init__(self) -> None:
        self._loaded = dict[Arm, Engine]()
        self._broken = dict[Arm, MTPError]()

    def engine(self, arm: Arm, warm_up: Job) -> Engine:
        """Started and warmed up if need be. One that failed to start is not tried again."""
        if arm not in self._loaded and arm not in self._broken:
            try:
                self._loaded[arm] = arm.start()
                self._loaded[arm].run(warm_up)
            except MTPError as error:
                self._broken[arm] = error
                self.stop(arm)
        if arm in self._broken:
            raise self._broken[arm]
        return self._loaded[arm]

    def stop(self, arm: Arm) -> None:
        if engine := self._loaded.pop(arm, None):
            engine.child.close()

    def keep_only(self, arms: Iterable[Arm]) -> None:
        for arm in self._loaded.keys() - set(arms):
            self.stop(arm)

    def close(self) -> None:
        self.keep_only(())
