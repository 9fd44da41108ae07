"""llama.cpp's dialect of INI: keys before any section, and comments that need no space before."""

import csv
import re
from pathlib import Path
from typing import NamedTuple

from ..errors import MTPError
from ..files import read_small_text

UNNAMED = "default"  # llama.cpp's name for the keys before the first section

_SECTION = re.compile(r"\[\s*([^]]*?)\s*\]\s*(?:[;#].*)?")
_ENTRY = re.compile(r"-{0,2}([A-Za-z_][\w.-]*)\s*=\s*(.*)")
_QUOTED_CELL = re.compile(r'"(?:[^"]|"")*"([,;\t]?)')
# Up to a comment, which cannot start inside quotes: JSON values have "#" and ";" there.
_VALUE = re.compile(r'(?:"(?:[^"\\]|\\.)*"|[^;#])*')


class Entry(NamedTuple):
    key: str
    value: str
    line: int


def read_sections(path: Path) -> dict[str, list[Entry]]:
    sections = dict[str, list[Entry]]()
    name = UNNAMED
    for number, saved in enumerate(read_small_text(path).splitlines(), 1):
        line = _as_typed(saved)
        if header := _SECTION.fullmatch(line):
            name = header[1] or UNNAMED
            if sections.setdefault(name, []) and name != UNNAMED:
                raise MTPError(f"{path}, line {number}: [{name}] comes twice; rename or join them")
        elif entry := _ENTRY.fullmatch(line):
            if entry[1].lower() != "version":
                sections.setdefault(name, []).append(Entry(entry[1], _bare(entry[2]), number))
        elif line and line[0] not in ";#":
            raise MTPError(
                f"{path}, line {number}: {line[:40]!r} is not a setting; "
                "write [name] or key = value, or start a comment with ;"
            )
    return sections


def _as_typed(line: str) -> str:
    """A spreadsheet pads rows with empty cells, and quotes the cells that hold quotes."""
    line = line.strip().rstrip(",;\t \N{NO-BREAK SPACE}")
    if len(line) < csv.field_size_limit() and (cell := _QUOTED_CELL.match(line)):
        delimiter = cell[1] or ","
        return delimiter.join(next(csv.reader([line], delimiter=delimiter))).strip()
    return line


def _bare(value: str) -> str:
    value = _VALUE.findall(value)[0].strip()
    quoted = len(value) > 1 and value[0] == value[-1] and value[0] in "\"'"
    return value[1:-1] if quoted else value
