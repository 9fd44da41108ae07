"""Learns a copy's form from a stretch that was not written as expected.

The stretch is compared with its source. Each difference suggests a few rules, of which we keep the
most general one that the text before bears out. So a single edit seldom becomes a rule.
"""

import re
from collections.abc import Iterator, Mapping
from difflib import SequenceMatcher
from itertools import pairwise
from typing import NamedTuple

from .form import BREAK, LONGEST_LINE, Form, Rule, shared

LONGEST_SPELLING = 24  # bytes
SITES, FADING = 5, 0.7  # earlier places at which a rule is tried, and how their weight falls
LEVELS = (*(b" " * width for width in (4, 2, 3, 8)), b"\t")  # of indentation, besides escaped tabs

# What two texts are compared by: a line break, an escape, a word, a number or another character.
_ATOM = re.compile(rb"(%s)|\\+[a-z]|[A-Za-z]+|\d+|\S[\x80-\xbf]*" % BREAK.pattern)
_WORD = re.compile(rb"(?<![\\&<A-Za-z])[A-Za-z]{2}")  # and not an escape
_INDENT = re.compile(rb"(?:[ \t]|\\+t){0,99}")
_NUMBER = re.compile(rb" *(\d{1,9})")


class Edit(NamedTuple):
    """`text[old:old_end]` was written as `text[new:new_end]`."""

    text: bytearray
    old: int
    old_end: int
    new: int
    new_end: int

    @property
    def sides(self) -> tuple[bytes, bytes]:
        text = self.text
        return bytes(text[self.old : self.old_end]), bytes(text[self.new : self.new_end])

    def widened(self, left: int, right: int) -> "Edit":
        text, old, old_end, new, new_end = self
        return Edit(text, old - left, old_end + right, new - left, new_end + right)

    def follows(self, form: Form) -> bool:
        written, origins = form.rewrite(self.text, self.old, self.old_end, self.new)
        if origins[-1] == self.old_end:
            return written == self.sides[1]
        # A rule reaches beyond the edit, so the byte after that shows whether it was right.
        written, _ = form.rewrite(self.text, self.old, origins[-1] + 1, self.new)
        return written.startswith(self.text[self.new : self.new + len(written)])


def learn(form: Form, stretch: Edit, copied: Mapping[int, int]) -> Form:
    """`copied` says where each of the source's bytes before the stretch was written."""
    line = None  # from the last line break to the end of the present gap
    for last, gap in pairwise([stretch._replace(old_end=0), *_gaps(stretch)]):
        old, new = gap.sides
        if at_break := BREAK.match(old) and BREAK.match(new):
            if _ends_lines(form, last):
                gap = gap._replace(old=last.old, new=last.new)
            line = gap
        elif old == new:
            continue
        line = line and line._replace(old_end=gap.old_end, new_end=gap.new_end)
        if gap.follows(form) or (line and line.follows(form)):
            continue
        choices = [] if at_break else [[rule] for rule in _spellings(gap)]
        for rules in [*choices, *(_margins(line) if line else ())]:
            support = {rule: _support(rule, form, gap.text, copied) for rule in rules}
            if support[best := max(rules, key=support.__getitem__)] > 0:
                form = form.adding(best)
                break
    return form


def _gaps(stretch: Edit) -> Iterator[Edit]:
    """What lies between the atoms that both sides have. A line break is the start of its gap."""
    text, old, old_end, new, new_end = stretch
    olds, news = [*_ATOM.finditer(text, old, old_end)], [*_ATOM.finditer(text, new, new_end)]
    first, second = ([b"\n" if atom[1] else atom[0] for atom in atoms] for atoms in (olds, news))
    after_break = False
    for i, j, size in SequenceMatcher(None, first, second, autojunk=False).get_matching_blocks():
        for a, b in zip(olds[i : i + size], news[j : j + size], strict=True):
            if not (after_break and a[0].isdigit()):  # which may be the line's number
                yield Edit(text, old, a.start(), new, b.start())
                after_break = bool(a[1])
                old, new = (a.start(), b.start()) if after_break else (a.end(), b.end())
    yield Edit(text, old, old_end, new, new_end)


def _ends_lines(form: Form, gap: Edit) -> bool:
    """Whether one rule takes the gap and the line break after it, as for `<br>`."""
    found = form.rule_at(gap.text, gap.old)
    return bool(found and found[1].end() > gap.old_end > 0 and not BREAK.search(gap.sides[0]))


def _spellings(gap: Edit) -> Iterator[Rule]:
    """Rules for a character or a word, wherever it stands."""
    old, new = gap.sides
    gap = gap.widened(-min(len(side) - len(side.lstrip(b" ")) for side in (old, new)), 0)
    old, new = gap.sides
    ending = re.search(rb"((?<=\\)[a-z])? *\Z", old[len(old) - shared(old[::-1], new[::-1]) :])
    gap = gap.widened(0, -len(ending[0]) if ending else 0)
    old, new = gap.sides
    if max(len(old), len(new)) > LONGEST_SPELLING or b" " in old or old.isdigit():
        return
    if _line_number(gap.text, gap.old, old) or _line_number(gap.text, gap.new, new):
        return
    # What is only added or only dropped belongs to a neighbour, as a backslash does to a quote.
    for edit in [gap] if old and new else [gap.widened(0, 1), gap.widened(1, 0)]:
        a, b = edit.sides
        if a and b and b" " not in a and (edit is gap or not min(a, b, key=len).isalnum()):
            times = max(n for n in (1, 2, 3, 4) if _repeats(a, n) and _repeats(b, n))
            yield _replacing(a[: len(a) // times], b[: len(b) // times])


def _replacing(old: bytes, new: bytes) -> Rule:
    pattern = rb"(?<![A-Za-z])%s(?![A-Za-z])" % old if old.isalpha() else re.escape(old)
    return Rule(old[:1], re.compile(pattern), lambda *_: new)


def _repeats(text: bytes, times: int) -> bool:
    return text == text[: len(text) // times] * times


def _margins(line: Edit) -> Iterator[list[Rule]]:
    """Rules for a line break and the margin after it: first for all lines, then for some."""
    text, (old, new) = line.text, line.sides
    if not (_is_margin(text, line.old, old) and _is_margin(text, line.new, new)):
        return
    rules = [_margin(line.widened(0, -shared(BREAK.split(old)[-1][::-1], new[:0:-1])))]
    for level in (levels := dict.fromkeys([*LEVELS, *re.findall(rb"\\+t", old + b" " + new)])):
        count = max(n for n in range(len(old)) if old.endswith(n * level))
        for other in levels:
            if count and other != level and new.endswith(count * other):
                ends = line.old_end - count * len(level), line.new_end - count * len(other)
                bare = line._replace(old_end=ends[0], new_end=ends[1])
                rules.append(_margin(bare, level=level, new_level=other))
    yield rules
    # Only blank lines, or only those with this very indentation.
    blank = BREAK.match(text, line.old_end)
    yield [_margin(line, b"(?=%s)" % re.escape(blank[0]) if blank else rb"(?!\s|\\+[trn])")]


def _is_margin(text: bytearray, start: int, side: bytes) -> bool:
    """Words are part of the line itself, unless they have a line number or have come before."""
    words = [*_WORD.finditer(side)]
    before = text[max(0, start - LONGEST_LINE) : start]
    return not words or side[: words[-1].end()] in before or bool(_line_number(text, start, side))


def _margin(line: Edit, ahead: bytes = b"", level: bytes = b"", new_level: bytes = b"") -> Rule:
    """It counts any line numbers, and writes each `level` of indentation as `new_level`."""
    old, new = line.sides
    pattern = re.escape(old)
    if number := _line_number(line.text, line.old, old):
        # What follows the number, such as a checksum, may vary with it.
        after = re.sub(rb"(?<!\\)\w", rb"\\w", re.escape(old[number.end() :]))
        pattern = re.escape(old[: number.start()]) + rb" *\d+" + after
    pattern += b"((?:%s)*)" % re.escape(level) if level else ahead
    own = _line_number(line.text, line.new, new)

    def write(match: re.Match[bytes], written: bytearray) -> bytes:
        indent = len(match[1]) // len(level) * new_level if level else b""
        return (_renumbered(own, written) if own else new) + indent

    return Rule(old[:1], re.compile(pattern), write)


def _renumbered(number: re.Match[bytes], written: bytearray) -> bytes:
    """The margin that `number` was found in, for the line after the last one written."""
    margin, digits = number.string, number[0]
    before, after = margin[: number.start()], margin[number.end() :]
    if found := re.findall(re.escape(before) + _NUMBER.pattern, written[-LONGEST_LINE:]):
        width, padding = (len(digits), digits[:1]) if digits[:1] in b"0 " else (0, b" ")
        digits = (b"%d" % (int(found[-1]) + 1)).rjust(width, padding)
    return before + digits + after


def _line_number(text: bytearray, start: int, margin: bytes) -> re.Match[bytes] | None:
    """The number in the margin at `start` that is one more than a number shortly before."""
    for number in _NUMBER.finditer(margin):
        last = b"%d%s" % (int(number[1]) - 1, margin[number.end() :][:1])
        if last in text[max(0, start - LONGEST_LINE) : start]:
            return number
    return None


def _support(rule: Rule, form: Form, text: bytearray, copied: Mapping[int, int]) -> float:
    """A vote of the places where the rule applies. The present one is for it."""
    form, support = form.adding(rule), 1.0
    sites = (rule.old.match(text, place) for place in copied if text[place] in rule.firsts)
    for age, site in zip(range(SITES), filter(None, sites), strict=False):
        stop = _INDENT.match(text, site.end()).end() + 1  # type: ignore[union-attr]
        at = copied[site.start()]
        right = text.startswith(form.rewrite(text, site.start(), stop, at)[0], at)
        support += FADING**age * (1 if right else -1)
    return support
