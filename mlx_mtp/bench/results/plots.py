"""The plots of a report. Each draws a group's rows, and says whether it had any to draw."""

import warnings
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from io import BytesIO
from typing import Any

import matplotlib as mpl
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.ticker import MaxNLocator, PercentFormatter

from .blocks import printable
from .groups import Group, speed
from .row import LLAMA_CPP, MLX_LM, OURS, PLAIN, Row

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


def _bars(axes: Axes, group: Group, value: Callable[[list[Row]], float], form: str) -> None:
    """Of llama.cpp's settings only plain and the fastest of the others, or they would crowd it."""
    kept = (group.arm(LLAMA_CPP, PLAIN), group.best(LLAMA_CPP, [PLAIN]))
    arms = [arm for arm in group.arms.values() if arm[0].engine != LLAMA_CPP or arm in kept]
    bars = axes.barh(
        [printable(arm[0].label) for arm in arms],
        [value(arm) for arm in arms],
        color=[COLOURS.get(arm[0].engine, "black") for arm in arms],
    )
    axes.bar_label(bars, fmt=form, padding=3)
    axes.margins(x=0.12)
    axes.invert_yaxis()


def _speed(axes: Axes, group: Group) -> bool:
    _bars(axes, group, speed, "{:.1f}")
    first = (group.lead or group.rows)[0]
    about = "\n".join(map(printable, (f"{first.model} {first.weights}", first.chip)))
    axes.set(title=about, xlabel="decoding, tokens/s")
    return True


def _depth(axes: Axes, group: Group) -> bool:
    settings = [arm[0].setting for arm in group.of(OURS)]
    if len(settings) < 2:
        return False
    for task, part in group.by_task().items():
        arms = {at: arm for at, name in enumerate(settings) if (arm := part.arm(OURS, name))}
        axes.plot(list(arms), list(map(speed, arms.values())), "o-", label=" " + printable(task))
    axes.set_xticks(range(len(settings)), [printable(s).removeprefix("depth ") for s in settings])
    axes.set(title="Speed by depth and task", xlabel="depth", ylabel="tokens/s", ylim=0)
    _legend(axes)
    return True


def _acceptance(axes: Axes, group: Group) -> bool:
    for task, part in group.by_task().items():
        runs = [row.acceptance for arm in part.of(OURS) for row in arm]
        shares = []
        for position in range(max(map(len, runs), default=0)):
            kept, made = zip(*(run[position] for run in runs if len(run) > position), strict=True)
            shares.append(sum(kept) / max(sum(made), 1))
        if shares:
            axes.plot(range(1, len(shares) + 1), shares, "o-", label=" " + printable(task))
    axes.set(title="Acceptance by position", xlabel="draft position", ylim=(0, 1.03))
    axes.xaxis.set_major_locator(MaxNLocator(integer=True, min_n_ticks=1))
    axes.yaxis.set_major_formatter(PercentFormatter(1))
    _legend(axes)
    return bool(axes.lines)


def _curve(axes: Axes, group: Group) -> bool:
    if not (curve := next((row.verify_ms for row in group.rows if row.verify_ms), None)):
        return False
    tokens, ms = zip(*curve, strict=True)
    axes.plot(tokens, ms, "o-", color=COLOURS[OURS])
    axes.set(title="Cost of a verify pass", xlabel="tokens (depth + 1)", ylabel="ms", xticks=tokens)
    axes.set_ylim(0, max(ms) * 1.1 or 1)
    return True


def _memory(axes: Axes, group: Group) -> bool:
    _bars(axes, group, lambda arm: max(row.peak_mb for row in arm), "{:,.0f}")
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


def draw(name: str, group: Group, form: str = "svg") -> bytes | None:
    """The plot as an SVG or PNG file's content, or None if the rows have nothing for it."""
    with _styled():
        figure = Figure((5.6, 3.1), layout="constrained")
        if not group.arms or not PLOTS[name](figure.add_subplot(), group):
            return None
        # Without the metadata, an SVG names no address and the same rows give the same bytes.
        blank = dict.fromkeys(("Creator", "Date", "Format", "Type") if form == "svg" else ())
        figure.savefig(content := BytesIO(), format=form, dpi=144, metadata=blank)
        return content.getvalue()


@contextmanager
def _styled() -> Iterator[None]:
    with mpl.rc_context(STYLE), warnings.catch_warnings():
        warnings.simplefilter("ignore", UserWarning)  # a long name, or a letter that the font lacks
        yield
