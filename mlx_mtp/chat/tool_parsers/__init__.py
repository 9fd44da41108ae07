"""Reads tool calls in each model's own style, and streams their arguments as JSON."""

from collections.abc import Callable, Sequence

from ..events import Event
from ..scanner import Scanner
from ..tools import Tool, ToolStyle
from .base import Check, IncompleteCall, ToolParser
from .gemma import QUOTE, GemmaParser
from .json_style import JsonParser
from .stock import StockParser
from .tagged import GlmParser, QwenParser

# By the name of mlx-lm's parser for the style. Those parsers change some values and cut others.
_LOSSLESS: dict[str, type[ToolParser]] = {
    "json_tools": JsonParser,
    "qwen3_coder": QwenParser,
    "glm47": GlmParser,
    "gemma4": GemmaParser,
}


def make_parser(
    scanner: Scanner, style: ToolStyle, tools: Sequence[Tool], emit: Callable[[Event], None]
) -> ToolParser:
    return _LOSSLESS.get(style.name, StockParser)(scanner, style, tools, emit)


__all__ = ["QUOTE", "Check", "IncompleteCall", "ToolParser", "make_parser"]
