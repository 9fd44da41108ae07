"""The plots of a report. Each draws a group's rows, and says whether it had any to draw."""

import math
import warnings
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from io import BytesIO
from statistics import geometric_mean, median
from textwrap import wrap
from typing import Any

import matplotlib as mpl
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.ticker import MaxNLocator, PercentFormatter

from .groups import Group, grouped, speed
from .markdown import printable
from .row import LLAMA_CPP, MLX_LM, OURS, PLAIN

COLOURS = {OURS: "#0072b2", LLAMA_CPP: "#e69f00", MLX_LM: "#8c8c8c"}
STYLE: Any = {
    "text.parse_math": False,  # names are not formulas
    "svg.fonttype": "none",
    "svg.hashsalt": "mlx_mtp",
    "font.family": "sans-serif",
    "font.size": 9,
    "axes.titlesize": 10,
    "axes.titlelocation": "left",
    "axes.spines.top": False,
    "axes.spines.right": False,
    "legend.frameon": False,
    "legend.fontsize": 8,
}


def _bars(axes: Axes, group: Group, field: str, centre: Callable[..., float], form: str) -> None:
    """Of llama.cpp's settings only the fastest without drafts and with them, lest they crowd it."""
    settings = {arm[0].setting for arm in group.of(LLAMA_CPP)}
    plain = {setting for setting in settings if setting.startswith(PLAIN)}
    shown = [group.best(LLAMA_CPP, without) for without in (settings - plain, plain)]
    for arm in group.arms.values():
        label, values = printable(arm[0].label), [getattr(row, field) for row in arm]
        if arm[0].engine == LLAMA_CPP and arm not in shown:
            continue
        if arm[0].unfair:
            axes.bar_label(axes.barh(label, 0), ["left out: an unfair build"], padding=3)
            continue
        value, colour = centre(values), COLOURS.get(arm[0].engine, "black")
        bar = axes.barh(label, value, color=colour, xerr=_spread([value], [values]), capsize=2)
        axes.bar_label(bar, [form.format(value)], padding=3)
    axes.margins(x=0.12)
    axes.invert_yaxis()


def _spread(centres: list[float], samples: list[list[float]]) -> list[list[float]]:
    """Error bars from the lowest run to the highest."""
    pairs = list(zip(centres, samples, strict=True))
    return [[abs(end(values) - centre) for centre, values in pairs] for end in (min, max)]


def _speed(axes: Axes, group: Group) -> bool:
    _bars(axes, group, "decode_tps", geometric_mean, "{:.1f}")
    axes.set(xlabel=f"{group.first.speed_kind} tokens/s")
    return True


def _depth(axes: Axes, group: Group) -> bool:
    settings = [arm[0].setting for arm in group.of(OURS)]
    if len(settings) < 2:
        return False
    for task, part in group.by_task().items():
        arms = {at: arm for at, name in enumerate(settings) if (arm := part.arm(OURS, name))}
        speeds = list(map(speed, arms.values()))
        spread = _spread(speeds, [[row.decode_tps for row in arm] for arm in arms.values()])
        axes.errorbar(list(arms), speeds, spread, fmt="o-", capsize=2, label=" " + printable(task))
    axes.set_xticks(range(len(settings)), [printable(s).removeprefix("depth ") for s in settings])
    axes.set(title="Speed by depth and task", xlabel="depth", ylabel="tokens/s", ylim=0)
    _legend(axes)
    return True


def _acceptance(axes: Axes, group: Group) -> bool:
    for task, part in group.by_task().items():
        if shares := [accepted / max(drafted, 1) for accepted, drafted in part.acceptance]:
            label = f" {printable(task)}: {sum(drafted for _, drafted in part.acceptance):,} drafts"
            axes.plot(range(1, len(shares) + 1), shares, "o-", label=label)
    axes.set(title="Acceptance by position", xlabel="draft position", ylim=(0, 1.03))
    axes.xaxis.set_major_locator(MaxNLocator(integer=True, min_n_ticks=1))
    axes.yaxis.set_major_formatter(PercentFormatter(1))
    _legend(axes)
    return bool(axes.lines)


def _curve(axes: Axes, group: Group) -> bool:
    points = sorted(point for arm in group.of(OURS) for row in arm for point in row.verify_ms)
    if not (seen := grouped(points, lambda point: point[0])):
        return False
    tokens, ms = list(seen), [median(ms for _, ms in own) for own in seen.values()]
    axes.plot(tokens, ms, "o-", color=COLOURS[OURS])
    axes.set(title="Cost of a cycle", xlabel="tokens (depth + 1)", ylabel="ms", xticks=tokens)
    axes.set_ylim(0, max(ms) * 1.1 or 1)
    return True


def _memory(axes: Axes, group: Group) -> bool:
    _bars(axes, group, "peak_mb", max, "{:,.0f}")
    axes.set(title="Peak memory of the process", xlabel="MB")
    return True


def _legend(axes: Axes) -> None:
    """Each label starts with a space, since one that starts with an underscore is left out."""
    if axes.lines:
        axes.legend(loc="upper left", bbox_to_anchor=(1, 1))


PLOTS = {
    "speed": _speed,
    "depth": _depth,
    "acceptance": _acceptance,
    "curve": _curve,
    "memory": _memory,
}


def draw(name: str, groups: list[Group], form: str = "svg") -> bytes | None:
    """An SVG or PNG file's content, with a panel for each group that has anything to draw."""
    with _styled():
        groups = [g for g in groups if g.arms and PLOTS[name](Figure().add_subplot(), g)]
        if not groups:
            return None
        columns = min(len(groups), 2)
        lines = math.ceil(len(groups) / columns)
        figure = Figure((5.6 * columns, 3.3 * lines), layout="constrained")
        for number, group in enumerate(groups, 1):
            PLOTS[name](axes := figure.add_subplot(lines, columns, number), group)
            about = ", ".join([group.first.chip, *group.caveats])
            titles = axes.get_title("left"), group.title, about
            axes.set_title("\n".join(line for text in titles for line in wrap(printable(text), 64)))
        # Without the metadata, an SVG names no address and the same rows give the same bytes.
        blank = dict.fromkeys(("Creator", "Date", "Format", "Type") if form == "svg" else ())
        figure.savefig(content := BytesIO(), format=form, dpi=144, metadata=blank)
        return content.getvalue()


@contextmanager
def _styled() -> Iterator[None]:
    with mpl.rc_context(STYLE), warnings.catch_warnings():
        warnings.simplefilter("ignore", UserWarning)  # a long name, or a letter that the font lacks
        yield
