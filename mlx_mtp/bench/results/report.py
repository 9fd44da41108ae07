"""A list of rows that shows itself: in a terminal, in Jupyter, as Markdown and as a web page."""

import hashlib
import os
from base64 import b64encode
from collections.abc import Iterable
from dataclasses import dataclass, replace
from itertools import count
from pathlib import Path
from string import Template

from ...errors import MTPError, require_extra
from ...files import atomic_path
from . import tables
from .csv_file import read_rows
from .groups import Group, groups_of
from .markdown import as_html, code, impersonal, joined, literal
from .row import BASELINE, OURS, Row
from .verdict import verdict, warnings

LEGEND = (
    "Speeds are geometric means, with the slowest and fastest run. Ratios are over the runs that "
    "both sides made, with a 95% interval from six pairs on. Peak memory is the whole process's."
)


@dataclass
class Plot:
    svg: str

    def _repr_svg_(self) -> str:
        return self.svg


class Results(list[Row]):
    """The rows of a comparison. `str` gives its tables and verdicts as Markdown."""

    command = ""  # as it was typed, for the top of the report
    interrupted = False  # whether Ctrl-C ended the comparison before all its runs were made
    notes: tuple[str, ...] = ()  # on the runs that were not made
    saved_as: tuple[Path, ...] = ()  # the files of the last `save`

    def __str__(self) -> str:
        return joined([*map(_summary, groups_of(self)), self.overview(), _list(self.notes)])

    def _repr_html_(self) -> str:
        return as_html(str(self))

    def plot(self, name: str = "speed", path: str | Path | None = None) -> Plot:
        """A panel for each preset and file. With `path`, it is saved too, as .svg or .png."""
        require_extra("bench", "matplotlib")
        from .plots import PLOTS, draw

        if name not in PLOTS:
            raise MTPError(f"there is no plot {name!r}; use one of {', '.join(PLOTS)}")
        groups = groups_of(self)
        if (svg := draw(name, groups)) is None:
            raise MTPError(f"the rows have nothing for the {name} plot; run more depths or engines")
        if path is not None:
            _write(Path(path), draw(name, groups, image_format(path)) or svg)
        return Plot(svg.decode())

    def save(self, folder: str | Path) -> None:
        """Write report.md and report.html, or report-2.* if either is the user's own work."""
        require_extra("bench", "matplotlib")
        command = code([impersonal(self.command)]) if self.command else ""
        by_chip = self.by_chip() if len({row.batch for row in self}) > 1 else ""
        parts = [joined([command, _list(self.notes)])]
        body = as_html(parts[0])
        for group in groups_of(self):
            parts += [summary := _summary(group), details := _details(group)]
            body += as_html(summary) + _figures(group) + as_html(details)
        ending = joined([self.overview(), by_chip, LEGEND])
        page = Template(Path(__file__).with_name("page.html").read_text("utf-8"))
        texts = f"{joined([*parts, ending])}\n\n", page.substitute(body=body + as_html(ending))
        self.saved_as = _report_paths(Path(folder))
        for path, text in zip(self.saved_as, texts, strict=True):
            _write(path, _signed(text.encode()))

    def by_chip(self) -> str:
        """A Markdown table: on each machine, whether drafting pays, at what depth and how much."""
        groups = [group for group in groups_of(self) if group.lead]
        return tables.by_chip(groups) if groups else "No file has a run of mlx_mtp."

    def overview(self) -> str:
        """A Markdown table with a line for each race."""
        races = [group for group in groups_of(self) if group.lead]
        return joined(["## In short", tables.overview(races)]) if races else ""


def read_results(*paths: str | Path) -> Results:
    """The rows of CSV files from `compare` and `bench`. A row in several of them counts once."""
    rows = dict[tuple[str, str], Row]()
    for index, path in enumerate(paths):
        if not (found := read_rows(Path(path))):
            raise MTPError(f"{path} has no results yet; let 'mlx_mtp compare' or 'bench' run")
        for row in found:  # two like machines give one batch name, but were not measured together
            rows.setdefault((row.cell, row.time), replace(row, batch=f"{row.batch}-{index}"))
    return Results(rows.values())


def image_format(path: str | Path) -> str:
    if (suffix := Path(path).suffix.lower()) not in (".svg", ".png"):
        raise MTPError(f"a plot cannot be saved as {path}; end its name in .svg or .png")
    return suffix[1:]


def _list(notes: Iterable[str]) -> str:
    return "\n".join(f"- {literal(impersonal(note))}" for note in notes)


def _summary(group: Group) -> str:
    first = group.first
    threads = f"; threads: {first.threads}" * bool(first.threads)
    prompts, runs = {row.prompt for row in group.rows}, {row.run for row in group.rows}
    versions = dict.fromkeys(row.version for row in sorted(group.rows, key=lambda row: row.engine))
    days = sorted({row.time.removeprefix("UTC ")[:10] for row in group.rows if row.time})
    date = f"{' to '.join(dict.fromkeys([days[0], days[-1]]))}; " if days else ""
    longest = max(row.tokens for row in group.rows)
    options = "Greedy" * (not first.option("temp")), first.options
    about = (
        f"{' '.join(filter(None, options))}; most tokens in a run: {longest}; "
        f"prompts: {len(prompts)}; runs: {len(runs)}{threads}. "
        f"{'; '.join(versions)}."
    )
    return joined(
        [
            "## " + literal(f"{group.title}, on {first.chip}"),
            literal(f"{date}{first.system}. {first.model}. {about}"),
            tables.by_engine(group) if group.arms else "",
            tables.by_baseline(group) if group.lead and group.of(BASELINE) else "",
            _list(warnings(group)),
            literal(verdict(group)),
        ]
    )


def _details(group: Group) -> str:
    return joined(
        [
            tables.by_task(group) if group.lead and len(group.arms) > 1 else "",
            tables.by_depth(group) if len(group.of(OURS)) > 1 else "",
            tables.by_position(group) if group.acceptance else "",
            code(impersonal(arm[0].command) for arm in group.arms.values()),
        ]
    )


def _figures(group: Group) -> str:
    from .plots import PLOTS, draw

    drawn = {name: svg for name in PLOTS if (svg := draw(name, [group]))}
    images = (
        f'<img alt="{name} plot" src="data:image/svg+xml;base64,{b64encode(svg).decode()}">'
        for name, svg in drawn.items()
    )
    return f'<div class="plots">{"".join(images)}</div>'


def _report_paths(folder: Path) -> tuple[Path, ...]:
    stems = ("report" if number == 1 else f"report-{number}" for number in count(1))
    pairs = ((folder / f"{stem}.md", folder / f"{stem}.html") for stem in stems)
    return next(pair for pair in pairs if all(map(_replaceable, pair)))


def _signed(content: bytes) -> bytes:
    """With a last line that tells a report as we wrote it from one that was edited since."""
    return content + f"<!-- mlx_mtp {hashlib.sha256(content).hexdigest()[:12]} -->\n".encode()


def _replaceable(path: Path) -> bool:
    if path.is_symlink() or not path.is_file():
        return not os.path.lexists(path)
    content = path.read_bytes()
    return content == _signed(content[: -len(_signed(b""))])


def _write(path: Path, content: bytes) -> None:
    path.parent.mkdir(parents=True, exist_ok=True)
    with atomic_path(path) as partial:
        partial.write_bytes(content)
