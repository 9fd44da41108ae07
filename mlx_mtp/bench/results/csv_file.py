"""The results file. A row is appended as soon as it is measured."""

import csv
import io
import logging
import os
import re
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import fields
from pathlib import Path

from ...errors import MTPError
from ...files import atomic_path, locked_folder, read_small_text
from .cells import from_cell, to_cell
from .row import FORMAT, PAST_END_FORMAT, Row

log = logging.getLogger("mlx_mtp")

MAX_BYTES = 200_000_000
TYPES = {field.name: field.type for field in fields(Row)}


class _Sheet:
    """A results file, in whichever layout a spreadsheet last saved it."""

    def __init__(self, path: Path) -> None:
        self.path = path
        self.lines = io.StringIO(read_small_text(path, MAX_BYTES), newline="").readlines()
        self.header_line, self.delimiter, self.columns = self._header()

    def _header(self) -> tuple[int, str, list[str]]:
        for number, line in enumerate(self.lines[:50], 1):
            for delimiter in ",;\t|":
                with suppress(csv.Error):
                    names = next(csv.reader([line], delimiter=delimiter, skipinitialspace=True))
                    columns = [re.sub(r"[\s-]+", "_", name.strip().lower()) for name in names]
                    if "engine" in columns and "decode_tps" in columns:
                        self._require(columns)
                        return number, delimiter, columns
        raise MTPError(
            f"{self.path} is not a results file; name a CSV from 'mlx_mtp compare' or 'bench', "
            "or give --out another folder"
        )

    def _require(self, columns: list[str]) -> None:
        if missing := [name for name in TYPES if name not in columns]:
            raise MTPError(
                f"{self.path} lacks the columns {', '.join(missing)}; use the file as it was"
            )

    def records(self) -> Iterator[tuple[int, list[str]]]:
        """Each record under the header, after the number of its first line."""
        lines = self.lines[self.header_line :]
        reader = csv.reader(lines, delimiter=self.delimiter, skipinitialspace=True, strict=True)
        number = self.header_line + 1
        try:
            for cells in reader:
                yield number, [cell.strip() for cell in cells]
                number = self.header_line + reader.line_num + 1
        except csv.Error as error:
            raise MTPError(
                f"{self.path}, line {number} is not CSV ({error}); mend its quotes, or delete it"
            ) from None


def read_rows(path: Path) -> list[Row]:
    """Where a run was made again, after a failure or a change, its last row counts."""
    sheet, rows = _Sheet(path), {}
    for number, record in sheet.records():
        cells = dict(zip(sheet.columns, record, strict=False))
        version = cells.get("format", "").lower()
        if version in (FORMAT, PAST_END_FORMAT):
            row = _row(f"{path}, line {number}", cells | {"format": version})
            rows[row.batch, row.preset, row.options, row.label, row.prompt, row.run] = row
        elif re.fullmatch(r"v\d+", version):
            raise MTPError(f"{path} has format {version}, not {FORMAT}; update mlx_mtp")
        elif any(record) and version != "format":
            log.warning("%s, line %d is not a whole row, and is left out", path, number)
    return list(rows.values())


@contextmanager
def appending(path: Path) -> Iterator[Callable[[Row], None]]:
    """Yields a function that adds a row. The bytes that the file already has stay as they are."""
    with locked_folder(path.parent):
        if not path.exists() or not path.stat().st_size:
            with atomic_path(path.resolve()) as partial:
                # Excel takes a file without the byte order mark for a legacy encoding.
                partial.write_text(",".join(TYPES) + "\n", "utf-8-sig")
        read_rows(path)  # a file that cannot be read back is refused before any run is made
        sheet = _Sheet(path)
        if not sheet.lines[-1].endswith(("\n", "\r")):
            _append(path, "\n")

        def append(row: Row) -> None:
            cells = {name: to_cell(value) for name, value in vars(row).items()}
            writer = csv.writer(
                line := io.StringIO(), delimiter=sheet.delimiter, lineterminator="\n"
            )
            writer.writerow(cells.get(column, "") for column in sheet.columns)
            _append(path, line.getvalue())

        yield append


def _append(path: Path, text: str) -> None:
    """All of the text or none, so that a full disk leaves no row cut short."""
    size = path.stat().st_size
    try:
        with path.open("ab") as file:
            file.write(text.encode(errors="backslashreplace"))  # a path need not be Unicode
    except OSError:
        os.truncate(path, size)
        raise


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
