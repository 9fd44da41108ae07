"""The parts of a report, in Markdown. Whatever they are given stays text."""

import re
from collections.abc import Iterable
from os.path import expanduser, isdir
from pathlib import Path

from ...errors import require_extra

NONE = "-"
# An underscore inside a word is no mark-up, and neither is a colon that starts no link.
_MARKUP = re.compile(r"[\\`*\[\]<>|~&$@]|(?<![^\W_])_|_(?![^\W_])|^[#+-](?=.)|:(?=//)")
_SLASH = re.compile(r"""/(?=[^\s/'"])""")  # one that a name follows
_PATH = re.compile(rf"""(?<![^\s'"=(\[])(?:~\w*|\.\.?)?{_SLASH.pattern}""")


def literal(text: str) -> str:
    return _MARKUP.sub(r"\\\g<0>", printable(text))


def printable(text: str) -> str:
    return "".join(letter if letter.isprintable() else " " for letter in text)


def code(lines: Iterable[str]) -> str:
    return "\n".join(f"    {printable(line)}" for line in lines)


def table(header: list[str], rows: list[list[str]]) -> str:
    """Without the columns that say nothing, and padded to read as a table in a terminal too."""
    columns = [list(map(literal, column)) for column in zip(header, *rows, strict=True)]
    columns = [column for column in columns if set(column[1:]) != {NONE}]
    widths = [max(map(len, column)) for column in columns]
    lines = list(zip(*columns, strict=True))
    lines.insert(1, tuple("-" * width for width in widths))
    return "\n".join(f"| {' | '.join(map(str.ljust, line, widths))} |" for line in lines)


def joined(parts: Iterable[str]) -> str:
    return "\n\n".join(filter(None, parts))


def as_html(markdown: str) -> str:
    require_extra("bench", "markdown_it")
    from markdown_it import MarkdownIt

    return MarkdownIt("commonmark", {"html": False}).enable("table").render(markdown)


def impersonal(text: str) -> str:
    """With each path cut down to its last name, since reports are for posting in public."""
    if (home := str(Path.home())) != "/":
        text = re.sub(rf"""(?<![\w.-]){re.escape(home)}(?![\w.-])""", "~", text)
    kept = ""
    while found := _PATH.search(text):
        kept, path = kept + text[: found.start()], text[found.start() :]
        # A folder's name may have spaces, so only the disk can tell where such a path goes on.
        ends = [slash.end() for slash in _SLASH.finditer(path)]
        known = max((end for end in ends if isdir(expanduser(path[:end]))), default=0)  # noqa: PTH111, PTH112
        word = re.split(r"""[\s'"]""", path[known:], maxsplit=1)[0]
        text = path[known + word.rstrip("/").rfind("/") + 1 :]
    return kept + text
