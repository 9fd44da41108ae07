"""A row's values as CSV cells, in forms that a spreadsheet neither runs nor reinterprets."""

import json
import re
from typing import Any, get_args, get_origin

_MONTH = r"(jan|feb|mar|apr|may|jun|jul|aug|sep|oct|nov|dec)[a-z]*[\W\d]*\d"
_REINTERPRETED = re.compile(rf"[^a-z{{]|(true|false)$|{_MONTH}", re.IGNORECASE)
# Nothing is written with three decimals, so "1,234" and "1.234" alone are in doubt.
_NUMBER = re.compile(r"(\d+|\d{1,3}(?:[.,\s']\d{3})+)(?:[.,](\d{1,2}|\d{4,}))?")
_SCIENTIFIC = re.compile(r"\d([.,]\d+)?[eE][+-]?\d\d?")


def to_cell(value: Any) -> str:
    if isinstance(value, str):
        line = " ".join(value.split())  # a row is one line, for tools such as grep
        return "'" * bool(_REINTERPRETED.match(line)) + line
    if isinstance(value, list):
        return json.dumps(value, ensure_ascii=False)
    return f"{value:.2f}" if isinstance(value, float) else str(value)


def from_cell(kind: Any, cell: str) -> Any:
    """Raises ValueError, with what the cell should have been."""
    if kind is str:
        return cell.removeprefix("'")
    if kind in (int, float):
        if _SCIENTIFIC.fullmatch(cell):
            return kind(float(cell.replace(",", ".")))
        found = _NUMBER.fullmatch(cell or "0")
        if not found or len(cell) > 24 or re.fullmatch(r"\d{1,3}[.,]\d{3}", cell):
            raise ValueError("a plain number, with at most two decimals and no thousands mark")
        return kind(float(re.sub(r"\D", "", found[1]) + "." + (found[2] or "0")))
    try:
        return _typed(kind, json.loads(cell or "[]"))
    except (ValueError, TypeError, OverflowError, RecursionError):
        raise ValueError("the list that was written there") from None


def _typed(kind: Any, value: Any) -> Any:
    parts = get_args(kind)
    if get_origin(kind) is list:
        return [_typed(parts[0], item) for item in value]
    if get_origin(kind) is tuple:
        return tuple(part(item) for part, item in zip(parts, value, strict=True))
    return kind(value)
