"""The table at the start of a safetensors file, which says where each tensor's bytes are."""

import json
from collections.abc import Callable, Mapping
from itertools import pairwise
from typing import Any, NamedTuple

MAX_HEADER_BYTES = 25_000_000


class Entry(NamedTuple):
    dtype: str
    shape: tuple[int, ...]
    start: int  # counted from the start of the file
    end: int

    @property
    def size(self) -> int:
        return self.end - self.start


class Header(NamedTuple):
    entries: dict[str, Entry]
    metadata: dict[str, str]
    size: int


def parse_header(read: Callable[[int, int], bytes], file_size: int | None) -> Header:
    """`read(start, end)` gives the file's bytes. Raises ValueError if they are no sound header."""
    length = int.from_bytes(read(0, 8), "little")
    if not 0 < length <= MAX_HEADER_BYTES:
        raise ValueError(f"its header claims {length:,} bytes, not 1 to {MAX_HEADER_BYTES:,}")
    size = 8 + length
    text = read(8, size)
    try:
        table = json.loads(text)
        metadata = {key: str(value) for key, value in (table.pop("__metadata__", 0) or {}).items()}
        entries = {name: _entry(fields, size) for name, fields in table.items()}
    except (ValueError, TypeError, KeyError, AttributeError, RecursionError):
        raise ValueError("its header is not a table of tensors") from None
    edges = [size, *(edge for span in sorted(e[2:] for e in entries.values()) for edge in span)]
    if any(a > b for a, b in pairwise([*edges, file_size or edges[-1]])):
        raise ValueError("its tensors overlap or run past its end")
    return Header(entries, metadata, size)


def encode_header(entries: Mapping[str, Entry], metadata: Mapping[str, str]) -> bytes:
    """For a file that holds these tensors back to back, in this order."""
    table: dict[str, Any] = {"__metadata__": metadata}
    at = 0
    for name, entry in entries.items():
        offsets = [at, at := at + entry.size]
        table[name] = {"dtype": entry.dtype, "shape": entry.shape, "data_offsets": offsets}
    text = json.dumps(table).encode()
    text += b" " * (-len(text) % 8)
    return len(text).to_bytes(8, "little") + text


def _entry(fields: dict[str, Any], base: int) -> Entry:
    start, end = fields["data_offsets"]
    if not all(type(n) is int and n >= 0 for n in (start, end, *fields["shape"])):
        raise ValueError
    return Entry(str(fields["dtype"]), tuple(fields["shape"]), base + start, base + end)
