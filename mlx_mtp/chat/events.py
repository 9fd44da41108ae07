"""What a reply consists of, in the order that the model writes it."""

from dataclasses import dataclass


@dataclass(frozen=True)
class Reasoning:
    text: str


@dataclass(frozen=True)
class Text:
    text: str


@dataclass(frozen=True)
class CallStart:
    name: str


@dataclass(frozen=True)
class Arguments:
    """The next part of a JSON object. The parts are valid JSON only if a `CallEnd` follows."""

    text: str


@dataclass(frozen=True)
class CallEnd:
    pass


Event = Reasoning | Text | CallStart | Arguments | CallEnd
