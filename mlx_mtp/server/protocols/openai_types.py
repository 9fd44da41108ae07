"""The content parts and the tools that Chat Completions and Responses have in common."""

import json
import re
from typing import Annotated, Any, Literal

from pydantic import BeforeValidator

from ...chat import Arguments, CallEnd, Tool
from ..fields import Fields, Name, ToolSchema
from ..request import Part, Unreadable, function_tool, image_at

_OPENING = re.compile(r'\{\s*"input"\s*:\s*"')
# Whole characters only: an escape, or a surrogate pair, may be split between two parts.
_CHARACTERS = re.compile(
    r'(?i)(?:[^"\\]+|\\["\\/bfnrt]|\\u(?!d[89a-f])[0-9a-f]{4}|(?:\\ud[0-9a-f]{3}){2})*+'
)


class _ImageUrl(Fields):
    url: str = ""


class ContentPart(Fields):
    type: str
    text: str | None = None
    refusal: str | None = None
    image_url: _ImageUrl | str = ""  # Chat Completions has the first, and Responses the second

    @property
    def part(self) -> Part:
        if self.type in ("image_url", "input_image"):
            given = self.image_url
            return image_at(given if isinstance(given, str) else given.url, self.type)
        text = self.refusal if self.text is None else self.text
        return Unreadable(self.type) if text is None else text


def _as_parts(given: Any) -> Any:
    return [{"type": "text", "text": given}] if isinstance(given, str) else given


Parts = Annotated[list[ContentPart], BeforeValidator(_as_parts)]


def read_parts(parts: list[ContentPart]) -> list[Part]:
    return [each.part for each in parts]


class FunctionTool(Fields):
    name: Name
    description: str = ""
    parameters: ToolSchema
    strict: bool | None = None

    def as_function(self, name: str) -> Tool:
        return function_tool(name, self.description, self.parameters, self.strict)


class _Grammar(Fields):
    syntax: str = "lark"
    definition: str = ""


class _Format(_Grammar):
    type: Literal["text", "grammar"] = "text"
    grammar: _Grammar | None = None  # where Chat Completions has it


class CustomTool(Fields):
    """A tool that takes free text. To a model, it is a function of one string."""

    name: Name
    description: str = ""
    format: _Format = _Format()

    def as_function(self, name: str) -> Tool:
        about, grammar = (
            "The tool's whole input, as plain text.",
            self.format.grammar or self.format,
        )
        if grammar.definition:
            about += f" It must match this {grammar.syntax} grammar:\n{grammar.definition}"
        parameters = {
            "type": "object",
            "properties": {"input": {"type": "string", "description": about}},
            "required": ["input"],
            "additionalProperties": False,
        }
        return function_tool(name, self.description, parameters, None)


class CustomInput:
    """Finds a custom call's text in its arguments, as they arrive."""

    def __init__(self) -> None:
        self._arguments = ""
        self._position: int | None = None  # inside the string, once that has opened

    def add(self, text: str) -> str:
        self._arguments += text
        if self._position is None and (opening := _OPENING.match(self._arguments)):
            self._position = opening.end()
        if self._position is None or not (
            new := _CHARACTERS.match(self._arguments, self._position)
        ):
            return ""
        self._position = new.end()
        return str(json.loads(f'"{new[0]}"', strict=False))

    def finish(self) -> str:
        """If the model wrote other arguments, the tool gets them as they are, and can object."""
        return self._arguments if self._position is None else ""


def call_text(event: Arguments | CallEnd, custom: CustomInput | None) -> str:
    """What an event adds to a function's arguments, or to a custom tool's input."""
    if isinstance(event, Arguments):
        return custom.add(event.text) if custom else event.text
    return custom.finish() if custom else ""
