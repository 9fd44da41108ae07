"""Rows that may be compared, and the ratios between them."""

import re
from collections.abc import Callable, Hashable, Iterable
from itertools import zip_longest
from statistics import geometric_mean
from typing import TypeVar

from ..paired import Ratio, ratio
from .row import AUTO, DEPTH_0, ENGINES, OURS, PLAIN, Row

Key = TypeVar("Key", bound=Hashable)


def grouped(rows: Iterable[Row], key: Callable[[Row], Key]) -> dict[Key, list[Row]]:
    groups = dict[Key, list[Row]]()
    for row in rows:
        groups.setdefault(key(row), []).append(row)
    return groups


def speed(rows: Iterable[Row]) -> float:
    return geometric_mean(row.decode_tps for row in rows)


def paired(ours: list[Row], theirs: list[Row]) -> Ratio | None:
    """Of decoding speeds, over the runs of prompts that both sides have."""
    others = {(row.prompt, row.run): row.decode_tps for row in theirs}
    shared = sorted((r.prompt, r.run, r.decode_tps) for r in ours if (r.prompt, r.run) in others)
    if not shared:
        return None
    return ratio([tps for *_, tps in shared], [others[name, run] for name, run, _ in shared])


class Group:
    """The rows of one preset in one batch. An arm is one engine's rows at one setting."""

    def __init__(self, rows: list[Row]) -> None:
        self.rows, self.first = rows, rows[0]
        measured = sorted((row for row in rows if not row.error), key=_place)
        self.arms = grouped(measured, lambda row: row.label)

    def arm(self, engine: str, setting: str) -> list[Row]:
        return next((arm for arm in self.of(engine) if arm[0].setting == setting), [])

    def of(self, engine: str) -> list[list[Row]]:
        return [arm for arm in self.arms.values() if arm[0].engine == engine]

    def best(self, engine: str, without: Iterable[str] = ()) -> list[Row]:
        """Its fastest arm. By pairs, since an arm may lack some runs."""
        best: list[Row] = []
        for arm in self.of(engine):
            gain = paired(arm, best)
            if arm[0].setting not in without and (not best or (gain and gain.mean > 1)):
                best = arm
        return best

    @property
    def lead(self) -> list[Row]:
        """What the others are measured against: our default, else our fastest way to draft."""
        return self.arm(OURS, AUTO) or self.best(OURS, [DEPTH_0]) or self.plain

    @property
    def plain(self) -> list[Row]:
        return self.arm(OURS, DEPTH_0)

    @property
    def acceptance(self) -> list[tuple[int, int]]:
        """By draft position, the drafts accepted and made in all of our runs."""
        runs = (row.acceptance for arm in self.of(OURS) for row in arm)
        positions = zip_longest(*runs, fillvalue=(0, 0))
        return [(sum(a for a, _ in counts), sum(d for _, d in counts)) for counts in positions]

    def by_task(self) -> dict[str, "Group"]:
        tasks = grouped(self.rows, lambda row: row.task)
        return {task: Group(rows) for task, rows in tasks.items()}


def groups_of(rows: Iterable[Row]) -> list[Group]:
    alike = grouped(rows, lambda row: (row.format, row.batch, row.preset, row.options))
    return list(map(Group, alike.values()))


def _place(row: Row) -> tuple[int, bool, bool, str]:
    engine = ENGINES.index(row.engine) if row.engine in ENGINES else len(ENGINES)
    by_value = re.sub(r"\d+", lambda number: number[0].zfill(3), row.setting)
    return engine, row.setting != PLAIN, row.setting == AUTO, by_value
