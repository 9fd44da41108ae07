"""Rows that may be compared, and the ratios between them."""

import re
from collections import Counter
from collections.abc import Callable, Hashable, Iterable
from itertools import zip_longest
from statistics import geometric_mean
from typing import TypeVar

from ..paired import Ratio, ratio
from .row import AUTO, BUSY, DEPTH_0, ENGINES, LLAMA_CPP, OURS, PAST_END_FORMAT, PLAIN, Row

Key = TypeVar("Key", bound=Hashable)
Item = TypeVar("Item")
# The options that a group's title shows.
_SHOWN = {"draft_model": "drafted by {}", "clients": "{} clients", "temp": "temperature {}"}
_SHOWN |= {"prompt_tokens": "prompts of {} tokens"}


def grouped(items: Iterable[Item], key: Callable[[Item], Key]) -> dict[Key, list[Item]]:
    groups = dict[Key, list[Item]]()
    for item in items:
        groups.setdefault(key(item), []).append(item)
    return groups


def speed(rows: Iterable[Row]) -> float:
    return geometric_mean(row.decode_tps for row in rows)


def shared(ours: list[Row], theirs: list[Row]) -> tuple[list[Row], list[Row]]:
    """The runs of prompts that both sides have, in pairs."""
    left, right = ({(row.prompt, row.run): row for row in side} for side in (ours, theirs))
    both = sorted(left.keys() & right.keys())
    return [left[key] for key in both], [right[key] for key in both]


def paired(ours: list[Row], theirs: list[Row], field: str = "decode_tps") -> Ratio | None:
    left, right = ([getattr(row, field) for row in side] for side in shared(ours, theirs))
    return ratio(left, right) if left else None


def worst_process(ours: list[Row], theirs: list[Row]) -> float | None:
    """The lowest ratio of any one run of the prompts, if each run had fresh processes."""
    runs = grouped((row for row in ours if row.option("restart")), lambda row: row.run)
    gains = [gain.mean for run in runs.values() if (gain := paired(run, theirs))]
    return min(gains) if len(gains) > 1 else None


class Group:
    """The rows of one preset in one batch. An arm is one engine's rows at one setting."""

    def __init__(self, rows: list[Row]) -> None:
        self.rows, self.first = rows, rows[0]
        measured = sorted((row for row in rows if not row.error), key=_place)
        self.arms = grouped(measured, lambda row: row.label)
        self.title = _title(self.lead or rows)

    def arm(self, engine: str, setting: str) -> list[Row]:
        return next((arm for arm in self.of(engine) if arm[0].setting == setting), [])

    def of(self, engine: str) -> list[list[Row]]:
        return [arm for arm in self.arms.values() if arm[0].engine == engine]

    def best(
        self, engine: str, without: Iterable[str] = (), field: str = "decode_tps"
    ) -> list[Row]:
        """Its fastest arm. By pairs, since an arm may lack some runs."""
        best: list[Row] = []
        for arm in self.of(engine):
            gain = paired(arm, best, field)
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

    @property
    def caveats(self) -> list[str]:
        """What must travel with its ratios, into a table that has no room for the warnings."""
        notes = {note for row in self.rows for note in row.notes}
        theirs = self.best(LLAMA_CPP)
        doubts = {
            "busy machine": BUSY in notes,
            "llama.cpp may be unfair": bool(theirs and not theirs[0].unfair)
            and any(note.startswith("This llama.cpp") for note in notes),
            "past the end token": self.first.format == PAST_END_FORMAT,
        }
        return [doubt for doubt, holds in doubts.items() if holds]

    def by_task(self) -> dict[str, "Group"]:
        tasks = grouped(self.rows, lambda row: row.task)
        return {task: Group(rows) for task, rows in tasks.items()}


def groups_of(rows: Iterable[Row]) -> list[Group]:
    alike = grouped(rows, lambda row: (row.format, row.batch, row.preset, row.options))
    groups, seen = list(map(Group, alike.values())), Counter[tuple[str, str]]()
    for group in groups:  # the same race may have been run twice, or on two like machines
        seen[key := (group.first.chip, group.title)] += 1
        group.title += f" #{seen[key]}" * (seen[key] > 1)
    return groups


def _title(rows: list[Row]) -> str:
    first, tasks = rows[0], list(dict.fromkeys(row.task for row in rows))
    weights = f" {first.weights}" * (first.weights.replace("-", "") not in first.model)
    parts = [_short(first.model) + weights, first.preset * (first.preset != "default")]
    parts += ["/".join(tasks) if len(tasks) <= 3 else f"{len(tasks)} tasks"]
    parts += [
        form.format(_short(value)) for name, form in _SHOWN.items() if (value := first.option(name))
    ]
    return ", ".join(filter(None, parts))


def _short(repo: str) -> str:
    return re.sub(r"^[\w.-]+/", "", repo)


def _place(row: Row) -> tuple[int, bool, bool, str]:
    engine = ENGINES.index(row.engine) if row.engine in ENGINES else len(ENGINES)
    by_value = re.sub(r"\d+", lambda number: number[0].zfill(3), row.setting)
    return engine, row.setting != PLAIN, row.setting == AUTO, by_value
