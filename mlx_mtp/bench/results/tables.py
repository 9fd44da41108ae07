"""The tables of a report."""

import re
from collections.abc import Iterable
from statistics import geometric_mean

from ...files import readable_size
from .groups import Group, paired, shared, speed, worst_process
from .markdown import NONE, table
from .row import AUTO, BASELINE, DEPTH_0, LLAMA_CPP, MLX_LM, OURS, Row

_RATIOS = ["worst process", "prefill", "memory"]  # the columns that follow a ratio of speeds


def overview(groups: list[Group]) -> str:
    """Against llama.cpp's best setting, and for the prefill against its best at that."""
    rows, chips = [], len({group.first.chip for group in groups})
    for group in groups:
        lead, theirs = group.lead, group.best(LLAMA_CPP)
        ours, fair = shared(lead, [row for row in theirs if not row.unfair])
        first = next(other for other in groups if other.first.batch == group.first.batch)
        rows.append(
            [
                f"{group.first.chip}: " * (chips > 1) + group.title,
                *(f"{speed(arm):.1f}" if arm else NONE for arm in (ours or lead, fair)),
                *_ratios(lead, theirs, group.best(LLAMA_CPP, field="prefill_tps")),
                *(_against(lead, arm) for arm in (group.plain, group.best(MLX_LM), first.lead)),
                ", ".join(group.caveats) or NONE,
            ]
        )
    header = ["race", f"{OURS} tok/s", f"{LLAMA_CPP} tok/s", "ratio", *_RATIOS, "gain from drafts"]
    return table([*header, "against mlx-lm", "against the first preset", "caveats"], rows)


def by_engine(group: Group) -> str:
    lead, theirs, rows = group.lead, group.best(LLAMA_CPP), []
    for label, arm in group.arms.items():
        drafted = sum(row.drafted for row in arm)
        rows.append(
            [
                label + " (its best)" * (arm is theirs and len(group.of(LLAMA_CPP)) > 1),
                _spread(row.decode_tps for row in arm),
                _spread(row.prefill_tps for row in arm),
                f"{geometric_mean(max(row.first_token_ms, 0.01) for row in arm):,.0f} ms",
                f"{sum(row.accepted for row in arm) / drafted:.0%}" if drafted else NONE,
                readable_size(int(_peak(arm) * 1e6)),
                f"{readable_size(int(arm[0].weights_mb * 1e6))} {arm[0].weights}",
                _against(lead, arm),
            ]
        )
    header = ["engine", f"{group.first.speed_kind} tok/s", "prefill tok/s", "first token"]
    against = f"{lead[0].setting if lead else OURS} against it"
    return table([*header, "accepted", "peak memory", "weights", against], rows)


def by_baseline(group: Group) -> str:
    """Each of our settings against the same one of the baseline."""
    rows = []
    for arm in group.of(OURS):
        theirs = group.arm(BASELINE, arm[0].setting)
        rows.append([arm[0].setting, *_ratios(arm, theirs, theirs)])
    return table(["against the baseline at", group.first.speed_kind, *_RATIOS], rows)


def by_task(group: Group) -> str:
    """llama.cpp's best setting is chosen anew for each task."""
    header = ["task", f"{group.lead[0].label}, tok/s", "against depth 0", "against mlx-lm"]
    rows = []
    for task, part in group.by_task().items():
        lead, theirs = part.arm(OURS, group.lead[0].setting), part.best(LLAMA_CPP)
        others = (_against(lead, arm) for arm in (part.plain, part.best(MLX_LM), theirs))
        setting = theirs[0].setting if theirs else NONE
        rows.append([task, f"{speed(lead):.1f}" if lead else NONE, *others, setting])
    return table([*header, "against llama.cpp", "its best setting"], rows)


def by_depth(group: Group) -> str:
    """Our speed at each depth on each task, and its ratio to plain decoding's."""
    settings, rows = [arm[0].setting for arm in group.of(OURS)], []
    for task, part in group.by_task().items():
        cells = [task]
        for arm in (part.arm(OURS, setting) for setting in settings):
            gain = arm is not part.plain and paired(arm, part.plain)
            cells.append(
                f"{speed(arm):.1f}" + (f", {gain.mean:.2f}x" if gain else "") if arm else NONE
            )
        rows.append(cells)
    return table(["task, tok/s at", *settings], rows)


def by_position(group: Group) -> str:
    """How many drafts were accepted at each position, of how many that were made."""
    counts = {task: part.acceptance for task, part in group.by_task().items() if part.acceptance}
    deepest = max(map(len, counts.values()))
    rows = []
    for task, positions in counts.items():
        cells = [f"{right / max(made, 1):.0%} ({right}/{made})" for right, made in positions]
        rows.append([task, *cells, *[NONE] * (deepest - len(cells))])
    return table(["task, accepted at position", *map(str, range(1, deepest + 1))], rows)


def by_chip(groups: list[Group]) -> str:
    """Whether drafting pays on each machine."""
    rows = []
    for group in sorted(groups, key=lambda g: (g.first.chip, g.title)):
        plain, fixed = group.plain, group.best(OURS, (DEPTH_0, AUTO))
        best = group.best(OURS, [DEPTH_0])
        gain = paired(best, plain)
        pays = bool(gain and gain.decided and gain.mean > 1)
        depth = (fixed or best)[0].setting.removeprefix("depth ") if pays else "0"
        rows.append(
            [
                *(group.first.chip, group.title),
                f"{speed(plain):.1f}" if plain else NONE,
                *(("on" if pays else "off", depth) if gain else (NONE, NONE)),
                _against(fixed or best, plain),
                _against(group.arm(OURS, AUTO), plain) if fixed else NONE,
                _against(group.lead, group.best(LLAMA_CPP)),
                _build(group.best(LLAMA_CPP)),
                ", ".join(group.caveats) or NONE,
            ]
        )
    header = ["chip", "race", "plain tok/s", "drafting", "best depth", "gain"]
    header += ["gain at auto", "against llama.cpp's best", "its build", "caveats"]
    return table(header, rows)


def _build(arm: list[Row]) -> str:
    number = re.search(r" (b\d+) ", arm[0].version) if arm else None
    return number[1] if number else "unknown" if arm else NONE


def _peak(arm: list[Row]) -> float:
    return max(row.peak_mb for row in arm)


def _spread(values: Iterable[float]) -> str:
    seen = sorted(values)
    places = 1 if seen[0] < 100 else 0
    mean, low, high = (f"{x:.{places}f}" for x in (geometric_mean(seen), seen[0], seen[-1]))
    return f"{mean} ({low}-{high})" if len(seen) > 1 else mean


def _against(ours: list[Row], theirs: list[Row], field: str = "decode_tps") -> str:
    if theirs and theirs[0].unfair:
        return "unfair build"
    return NONE if ours is theirs else str(paired(ours, theirs, field) or NONE)


def _ratios(ours: list[Row], theirs: list[Row], their_prefill: list[Row]) -> list[str]:
    if not theirs or theirs[0].unfair:
        return [_against(ours, theirs), *[NONE] * len(_RATIOS)]
    worst = worst_process(ours, theirs)
    return [
        _against(ours, theirs),
        f"{worst:.2f}x" if worst else NONE,
        _against(ours, their_prefill, "prefill_tps"),
        f"{_peak(ours) / _peak(theirs):.2f}x" if _peak(theirs) else NONE,
    ]
