"""Learns that characters beyond ASCII are spelt by their numbers, as in `\\u00e9` or `&#233;`."""

import re

from .form import Rule

_WIDE = re.compile(rb"[\xc2-\xdf][\x80-\xbf]|[\xe0-\xef][\x80-\xbf]{2}")  # up to U+FFFF
_OPENING = re.compile(rb"[!-/:-@\\]+[A-Za-z]?\{?")
_HEX, _DECIMAL = rb"([\da-fA-F]{4})", rb"(\d{1,5})"
_NOTATIONS = (b"%04x", 16, _HEX), (b"%04X", 16, _HEX), (b"%d", 10, _DECIMAL)


def by_code_point(source: bytes, copy: bytes) -> Rule | None:
    """One rule for all of them, if one side begins with a character and the other with its code."""
    if not (wide := _WIDE.match(source) or _WIDE.match(copy)):
        return None
    spelt = copy if wide.string is source else source
    for digits, base, pattern in _NOTATIONS:
        before, _, rest = spelt.partition(digits % _code(wide))
        if rest and _OPENING.fullmatch(before):
            after = rest[:1] if rest[0] in b";}" else b""
            if spelt is copy:
                return _spelling(before.replace(b"%", b"%%") + digits + after)
            return _reading(before, pattern + re.escape(after), base)
    return None


def _code(wide: re.Match[bytes]) -> int:
    return ord(wide[0].decode(errors="replace")[0])


def _spelling(template: bytes) -> Rule:
    return Rule(bytes(range(0xC2, 0xF0)), _WIDE, lambda wide, _: template % _code(wide))


def _reading(before: bytes, number: bytes, base: int) -> Rule:
    old = re.compile(re.escape(before) + number)
    return Rule(before[:1], old, lambda code, _: chr(int(code[1], base)).encode(errors="replace"))
