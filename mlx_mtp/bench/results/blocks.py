"""The parts of a report, each as Markdown and as HTML. Whatever they are given stays text."""

import re
from collections.abc import Iterable
from dataclasses import dataclass
from html import escape

# An underscore inside a word is no mark-up, and neither is a colon that starts no link.
_MARKUP = re.compile(r"[\\`*\[\]<>|~&$@]|(?<![^\W_])_|_(?![^\W_])|^[#+-](?=.)|:(?=//)")


def _literal(text: str) -> str:
    return _MARKUP.sub(r"\\\g<0>", printable(text))


def printable(text: str) -> str:
    return "".join(letter if letter.isprintable() else " " for letter in text)


@dataclass
class Heading:
    text: str
    level: int

    def markdown(self) -> str:
        return f"{'#' * self.level} {_literal(self.text)}"

    def html(self) -> str:
        return f"<h{self.level}>{escape(self.text)}</h{self.level}>"


@dataclass
class Paragraph:
    text: str
    kind: str = "text"  # its class in HTML

    def markdown(self) -> str:
        return _literal(self.text)

    def html(self) -> str:
        return f'<p class="{self.kind}">{escape(self.text)}</p>'


@dataclass
class Command:
    line: str

    def markdown(self) -> str:
        return f"    {printable(self.line)}"

    def html(self) -> str:
        return f"<pre>{escape(self.line)}</pre>"


@dataclass
class Commands:
    lines: list[str]

    def markdown(self) -> str:
        return "\n".join(Command(line).markdown() for line in self.lines)

    def html(self) -> str:
        text = escape("\n".join(self.lines))
        return f"<details><summary>Commands</summary><pre>{text}</pre></details>"


@dataclass
class Table:
    header: list[str]
    rows: list[list[str]]

    def markdown(self) -> str:
        """Padded, so that it also reads as a table in a terminal."""
        cells = [list(map(_literal, row)) for row in (self.header, *self.rows)]
        widths = [max(map(len, column)) for column in zip(*cells, strict=True)]
        cells.insert(1, ["-" * width for width in widths])
        return "\n".join(f"| {' | '.join(map(str.ljust, row, widths))} |" for row in cells)

    def html(self) -> str:
        def line(tag: str, cells: list[str]) -> str:
            return f"<tr>{''.join(f'<{tag}>{escape(cell)}</{tag}>' for cell in cells)}</tr>"

        body = "\n".join(line("td", row) for row in self.rows)
        table = f"<table><thead>{line('th', self.header)}</thead><tbody>{body}</tbody></table>"
        return f'<div class="wide">{table}</div>'


Block = Heading | Paragraph | Command | Commands | Table


def as_markdown(blocks: Iterable[Block]) -> str:
    return "\n\n".join(block.markdown() for block in blocks)


def as_html(blocks: Iterable[Block]) -> str:
    return "\n".join(block.html() for block in blocks)
