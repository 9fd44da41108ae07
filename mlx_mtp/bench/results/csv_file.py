"""The results file. A row is appended as soon as it is measured, and ends with the format."""

import csv
import logging
import re
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import fields
from pathlib import Path
from typing import NamedTuple

from ...errors import MTPError
from ...files import atomic_path, locked_folder, read_small_text
from .cells import from_cell, to_cell
from .row import Row

log = logging.getLogger("mlx_mtp")

FORMAT = "v1"  # in the last column, so a row that was cut short lacks it
MAX_BYTES = 200_000_000
TYPES = {field.name: field.type for field in fields(Row)}
COLUMNS = [*TYPES, "format"]


class _Header(NamedTuple):
    line: int
    delimiter: str
    columns: list[str]


def read_rows(path: Path) -> list[Row]:
    """Where a run was made again, after a failure or a change, its last row counts."""
    lines = _lines(path)
    header = _header(path, lines)
    rows = {}
    for number, cells in _records(lines, header):
        version = cells.get("format", "").lower()
        if version == FORMAT:
            row = _row(f"{path}, line {number}", cells)
            rows[row.batch, row.preset, row.options, row.label, row.prompt, row.run] = row
        elif re.fullmatch(r"v\d+", version):
            raise MTPError(f"{path} has format {version}, not {FORMAT}; update mlx_mtp")
        elif any(cells.values()) and version != "format":
            log.warning("%s, line %d is not a whole row, and is left out", path, number)
    return list(rows.values())


def _records(lines: list[str], header: _Header) -> Iterator[tuple[int, dict[str, str]]]:
    """An open quote is a line break that someone typed into a cell, or else a torn row."""

    def cells(line: str) -> dict[str, str]:
        return dict(zip(header.columns, _split(line, header.delimiter), strict=False))

    start, held = 0, ""
    for number, line in enumerate(lines[header.line :], header.line + 1):
        if held.count('"') % 2 and (line.count('"') % 2 or cells(line).get("format") != FORMAT):
            held = f"{held} {line}"[: csv.field_size_limit()]
        else:
            yield start, cells(held)
            start, held = number, line
    yield start, cells(held)


@contextmanager
def appending(path: Path) -> Iterator[Callable[[Row], None]]:
    """Yields a function that adds a row, in the layout that the file was last saved in."""
    with locked_folder(path.parent):
        lines = _lines(path) if path.exists() and path.stat().st_size else [",".join(COLUMNS)]
        header = _header(path, lines)
        # This ends a torn last line. Excel takes a file without the mark for a legacy encoding.
        with atomic_path(path) as partial:
            partial.write_text("".join(f"{line}\n" for line in lines), "utf-8-sig")

        def append(row: Row) -> None:
            cells = {name: to_cell(value) for name, value in vars(row).items()} | {"format": FORMAT}
            with path.open("a", encoding="utf-8", errors="replace") as file:
                writer = csv.writer(file, delimiter=header.delimiter, lineterminator="\n")
                writer.writerow(cells.get(column, "") for column in header.columns)

        yield append


def _lines(path: Path) -> list[str]:
    return read_small_text(path, MAX_BYTES).splitlines()


def _split(line: str, delimiter: str) -> list[str]:
    with suppress(csv.Error):
        cells = next(csv.reader([line], delimiter=delimiter, skipinitialspace=True))
        return [cell.strip() for cell in cells]
    return []


def _header(path: Path, lines: list[str]) -> _Header:
    for number, line in enumerate(lines[:50], 1):
        for delimiter in ",;\t|":
            columns = [re.sub(r"[\s-]+", "_", name.lower()) for name in _split(line, delimiter)]
            if "engine" in columns and "decode_tps" in columns:
                if missing := [name for name in COLUMNS if name not in columns]:
                    raise MTPError(
                        f"{path} lacks the columns {', '.join(missing)}; use the file as it was"
                    )
                return _Header(number, delimiter, columns)
    raise MTPError(f"{path} is not a results file; name a CSV from 'mlx_mtp compare' or 'bench'")


def _row(place: str, cells: dict[str, str]) -> Row:
    values = {}
    for name, kind in TYPES.items():
        cell = cells.get(name, "")
        try:
            values[name] = from_cell(kind, cell)
        except ValueError as wanted:
            raise MTPError(f"{place}: {name} is {cell[:40]!r}; use {wanted}") from None
    row = Row(**values)
    if not row.error and not (row.decode_tps and row.prefill_tps):
        raise MTPError(f"{place} has neither speeds nor an error; restore or delete the row")
    return row
