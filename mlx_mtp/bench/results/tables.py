"""The tables of a report."""

import re
from collections.abc import Iterable
from statistics import geometric_mean

from ...files import readable_size
from .blocks import Table
from .groups import Group, paired, speed
from .row import AUTO, DEPTH_0, LLAMA_CPP, MLX_LM, OURS, PAST_END_FORMAT, Row

NONE = "-"


def by_engine(group: Group) -> Table:
    lead, theirs = group.lead, group.best(LLAMA_CPP)
    header = ["engine", f"{group.first.speed_kind} tok/s", "prefill tok/s", "first token"]
    header += [
        "accepted",
        "peak memory",
        "weights",
        f"{lead[0].setting if lead else OURS} against it",
    ]
    rows = []
    for label, arm in group.arms.items():
        drafted = sum(row.drafted for row in arm)
        rows.append(
            [
                label + " (its best)" * (arm is theirs and len(group.of(LLAMA_CPP)) > 1),
                _spread(row.decode_tps for row in arm),
                _spread(row.prefill_tps for row in arm),
                f"{geometric_mean(max(row.first_token_ms, 0.01) for row in arm):,.0f} ms",
                f"{sum(row.accepted for row in arm) / drafted:.0%}" if drafted else NONE,
                readable_size(int(max(row.peak_mb for row in arm) * 1e6)),
                f"{readable_size(int(arm[0].weights_mb * 1e6))} {arm[0].weights}",
                NONE if arm is lead else _against(lead, arm),
            ]
        )
    return Table(header, rows)


def by_task(group: Group) -> Table:
    """llama.cpp's best setting is chosen anew for each task."""
    header = ["task", f"{group.lead[0].label}, tok/s", "against depth 0", "against mlx-lm"]
    rows = []
    for task, part in group.by_task().items():
        lead, theirs = part.arm(OURS, group.lead[0].setting), part.best(LLAMA_CPP)
        others = (_against(lead, arm) for arm in (part.plain, part.best(MLX_LM), theirs))
        setting = theirs[0].setting if theirs else NONE
        rows.append([task, f"{speed(lead):.1f}" if lead else NONE, *others, setting])
    return _filled([*header, "against llama.cpp", "its best setting"], rows)


def by_depth(group: Group) -> Table:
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
    return Table(["task, tok/s at", *settings], rows)


def by_position(group: Group) -> Table:
    """How many drafts were accepted at each position, of how many that were made."""
    counts = {task: part.acceptance for task, part in group.by_task().items() if part.acceptance}
    deepest = max(map(len, counts.values()))
    rows = []
    for task, positions in counts.items():
        cells = [f"{right / max(made, 1):.0%} ({right}/{made})" for right, made in positions]
        rows.append([task, *cells, *[NONE] * (deepest - len(cells))])
    return Table(["task, accepted at position", *map(str, range(1, deepest + 1))], rows)


def by_preset(groups: list[Group]) -> Table:
    """The presets of one batch, each against the first."""
    rows = []
    for group in groups:
        lead = group.lead
        base = NONE if group is groups[0] else _against(lead, groups[0].lead)
        cells = lead[0].setting, f"{speed(lead):.1f}", _against(lead, group.plain), base
        rows.append([group.first.preset, *cells])
    header = ["preset", OURS, f"{groups[0].first.speed_kind} tok/s", "against depth 0"]
    return _filled([*header, f"against {groups[0].first.preset}"], rows)


def by_chip(groups: list[Group]) -> Table:
    """Whether drafting pays on each machine."""
    rows = []
    for group in sorted(groups, key=lambda g: (g.first.chip, g.first.model, g.first.preset)):
        first, plain, fixed = group.first, group.plain, group.best(OURS, (DEPTH_0, AUTO))
        best = group.best(OURS, [DEPTH_0])
        gain = paired(best, plain)
        pays = bool(gain and gain.decided and gain.mean > 1)
        depth = (fixed or best)[0].setting.removeprefix("depth ") if pays else "0"
        rows.append(
            [
                *(first.chip, f"{first.model} {group.lead[0].weights}", first.scenario),
                f"{speed(plain):.1f}" if plain else NONE,
                *(("on" if pays else "off", depth) if gain else (NONE, NONE)),
                _against(fixed or best, plain),
                _against(group.arm(OURS, AUTO), plain) if fixed else NONE,
                _against(group.lead, group.best(LLAMA_CPP)),
                _build(group.best(LLAMA_CPP)),
                "past the end token" if first.format == PAST_END_FORMAT else NONE,
            ]
        )
    header = ["chip", "model", "preset", "plain tok/s", "drafting", "best depth", "gain"]
    header += ["gain at auto", "against llama.cpp's best", "its build", "counted"]
    return _filled(header, rows)


def _build(arm: list[Row]) -> str:
    """A ratio against a handicapped llama.cpp must not travel without saying so."""
    if not arm:
        return NONE
    number = re.search(r" (b\d+) ", arm[0].version)
    doubtful = any(note.startswith("This llama.cpp") for note in arm[0].notes)
    return (number[1] if number else "unknown") + ", may be unfair" * (
        doubtful and not arm[0].unfair
    )


def _spread(values: Iterable[float]) -> str:
    seen = sorted(values)
    places = 1 if seen[0] < 100 else 0
    mean, low, high = (f"{x:.{places}f}" for x in (geometric_mean(seen), seen[0], seen[-1]))
    return f"{mean} ({low}-{high})" if len(seen) > 1 else mean


def _against(ours: list[Row], theirs: list[Row]) -> str:
    if theirs and theirs[0].unfair:
        return "unfair build"
    return str(paired(ours, theirs) or NONE)


def _filled(header: list[str], rows: list[list[str]]) -> Table:
    """Without the columns that say nothing."""
    kept = [at for at in range(len(header)) if any(row[at] != NONE for row in rows)]
    return Table([header[at] for at in kept], [[row[at] for at in kept] for row in rows])
