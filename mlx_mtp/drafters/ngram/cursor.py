"""Follows a copy through its source, and finds its place again where the two part."""

import re
from bisect import bisect_left

from .code_points import by_code_point
from .form import BREAK, Form, shared
from .learning import Edit, learn
from .spelling import NO_TEXT

# In bytes. These bound the work for a token, however long the text is.
BEHIND, AHEAD, AHEAD_PER_CREDIT = 600, 96, 8  # what the cursor holds of the source
PATIENCE = 128  # that may be written while the place is lost
LONGEST_SEARCH = 32

# A cursor's credit is the ink that it has foreseen. Each wrong token takes a share of it away.
MOST_CREDIT, CREDIT_KEPT, CREDIT_PER_TOKEN = 64, 0.85, 10

_WORD = re.compile(rb" ?\w+|.|", re.DOTALL)


def ink(text: bytes | bytearray) -> int:
    """The bytes that are not white space, which alone say much about a place in a text."""
    return len(text.translate(None, b" \t\r\n" + NO_TEXT))


class Cursor:
    """`text` holds the source and ends with the copy, which grows.

    `_expected` is the copy from `text[_start]` on: first as it was written, and then as the source
    and the form say that it will be. `_origins` has the source of each of its bytes.
    """

    def __init__(self, text: bytearray) -> None:
        self._text, self._form = text, Form()
        self.credit = 0.0  # 0 while it follows nothing
        self.run = 0  # tokens since the last wrong one
        self._start, self._expected, self._origins = 0, b"", [0]
        self._at: int | None = None  # where in `_expected` the copy stands
        # After a wrong token: where the two parted, and the bytes by which `_at` is guessed.
        self._parted: int | None = None
        self._agreed = b""

    @property
    def length(self) -> int:
        """The length of an exact match, in tokens, that would be trusted as much."""
        if not self.credit or self._at in (None, len(self._expected)):
            return 0
        return self.run + int(self.credit / CREDIT_PER_TOKEN / (1 if self.run else 3))

    @property
    def source(self) -> int | None:
        return self._origins[self._at] if self.credit and self._at is not None else None

    @property
    def ahead(self) -> bytes:
        return self._expected[self._at :]

    def expects(self, piece: bytes) -> bool:
        return self.source is not None and self._expected.startswith(piece, self._at)

    def move(self, source: int, matched: int, run: int, credit: float) -> None:
        """Go on from `source`, where the text's last `matched` bytes end too."""
        self._start, self.run = len(self._text) - matched, run
        self.credit = min(credit, MOST_CREDIT)
        if any(rule.of_a_word for rule in self._form.rules):  # renames are local
            self._form = Form(rule for rule in self._form.rules if not rule.of_a_word)
        self._origins = [*range(source - matched, source + 1)]
        self._read_on(matched)

    def follow(self, piece: bytes) -> None:
        """The text has grown by this token."""
        if self._at is not None and self.expects(piece):
            self._at, self.run = self._at + len(piece), self.run + 1
            self.credit = min(self.credit + ink(piece), MOST_CREDIT)
            self._agreed = (self._agreed + piece)[-PATIENCE:]
        else:
            if self._parted is None:
                self._parted = (self._at or 0) + shared(piece, self.ahead)
            self.credit *= CREDIT_KEPT
            if not self._learn_code_points(self._step_at(self._parted)):
                self._search(self._parted)
        if self._at is None:
            return
        if self._parted is None:
            if len(self._expected) - self._at < self._reach // 2:
                self._read_on(self._at)
        elif self.run:
            self._settle(self._parted, self._at)

    @property
    def _reach(self) -> int:
        return AHEAD + int(AHEAD_PER_CREDIT * self.credit)

    def _read_on(self, at: int) -> None:
        """Rewrite the source that lies ahead, and forget what lies far behind."""
        at, text = self._step_at(at), self._text
        kept, source = max(0, at - BEHIND), self._origins[at]
        ahead, origins = self._form.rewrite(text, source, source + self._reach, self._start + at)
        self._expected = bytes(text[self._start + kept : self._start + at]) + ahead
        self._origins = self._origins[kept:at] + origins
        self._start += kept
        self._at, self._parted = min(len(text) - self._start, len(self._expected)), None

    def _step_at(self, at: int) -> int:
        """The first of the bytes that have the same origin, as those of one rule do."""
        return bisect_left(self._origins, self._origins[at])

    def _learn_code_points(self, low: int) -> bool:
        """This cannot wait until the place is found, since a run of them may fill a paragraph."""
        starts = self._origins[low], self._start + low
        if len(self._text) - starts[1] > LONGEST_SEARCH // 2:
            return False
        if rule := by_code_point(*(bytes(self._text[at : at + LONGEST_SEARCH]) for at in starts)):
            self._form = self._form.adding(rule)
            self._read_on(low)
        return bool(rule)

    def _search(self, parted: int) -> None:
        """Guess the place by the text's last bytes: the more of them and the nearer, the better."""
        written, low = len(self._text) - self._start - parted, self._step_at(parted)
        self._at, self.run, self._agreed, best = None, 0, b"", -1
        if written > PATIENCE:
            self.credit = 0
            return
        for size in range(1, min(LONGEST_SEARCH, written + parted - low) + 1):
            end = bytes(self._text[-size:])
            if (found := self._expected.find(end, max(low, parted - size))) < 0:
                break
            if (score := 2 * size - max(0, found - parted).bit_length()) > best:
                self._at, self.run, self._agreed, best = found + size, 1, end, score
        if self._at is None and written < LONGEST_SEARCH // 2:  # one word may stand for another
            self._at = _WORD.match(self._expected, parted).end()  # type: ignore[union-attr]

    def _settle(self, parted: int, at: int) -> None:
        """If enough bytes bear out the guessed place, keep it, and learn from the difference."""
        origins, low, since = self._origins, self._step_at(parted), at - len(self._agreed)
        # What a rule writes, such as a margin, says nothing about the place in the source.
        pairs = zip(self._agreed, origins[since:at], strict=True)
        agreed = ink(bytes(byte for byte, origin in pairs if self._text[origin] == byte))
        needed = 2 + ink(self._expected[parted:since]) // 5  # the further on, the more
        if agreed < needed or self._step_at(at) != at:
            return
        written = len(self._text) - self._start
        if max(origins[at] - origins[low], written - low) < PATIENCE:
            self._learn(low, origins[at])
        self._origins = origins[:low] + [origins[low]] * (written - low) + [origins[at]]
        self._read_on(written)

    def _learn(self, low: int, source: int) -> None:
        """From `_expected[low]` on, the text has not been what the source up to here gave."""
        text, origins, start = self._text, self._origins, self._start
        # A line break's rule may only have met an exception, such as a blank line.
        if (failed := self._form.rule_at(text, origins[low])) and not BREAK.search(failed[1][0]):
            self._form = Form(rule for rule in self._form.rules if rule is not failed[0])
        # Begin at the line's break if that is near, or else with the word.
        near = max(0, low - PATIENCE)
        breaks = (found.start() - start for found in BREAK.finditer(text, start + near))
        word = max(near, self._expected.rfind(b" ", near, low))
        begin = self._step_at(max((at for at in breaks if at <= low), default=word))
        stretch = Edit(text, origins[begin], source, start + begin, len(text))
        copied = {origins[at]: start + at for at in reversed(range(low)) if at != begin}
        self._form = learn(self._form, stretch, copied)
